"""ANSWER stock|ours INPUT...: what `dp --pt train` makes of each input, up to where it would train."""

import contextlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import deepmd.main
import deepmd.pt.entrypoints.main

import rank0util.integrations.deepmd


def outcome(main, input_file):
    tasks = json.loads(Path(input_file).read_text())["model"].get("model_dict")
    models = {task: mock.Mock() for task in tasks or ["only"]}
    trainer, log = mock.Mock(model=models if tasks else models["only"]), io.StringIO()
    with (
        mock.patch.object(deepmd.pt.entrypoints.main, "get_trainer", return_value=trainer),
        contextlib.redirect_stderr(log),
    ):
        try:
            status = main(["--pt", "train", input_file])
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
    assert not status, log.getvalue()
    return {
        "model": json.loads(Path("out.json").read_text())["model"],
        "min_nbor_dist": [float(model.min_nbor_dist) for model in models.values()],
        "log": log.getvalue(),
    }


main = {"stock": deepmd.main.main, "ours": rank0util.integrations.deepmd.main}[sys.argv[2]]
Path(sys.argv[1]).write_text(json.dumps({Path(file).stem: outcome(main, file) for file in sys.argv[3:]}))
