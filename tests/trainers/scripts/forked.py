"""Run many commands for the price of one import of the trainer."""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401 (every optimizer imports it)


def answer_each(outcome):
    """The script's arguments are ANSWER STEPS. A step is [name, folder, "stock" or "ours", *arguments].

    `outcome(side, arguments)` runs in a new process. Its dict gets the step's output as "log".
    """
    answers = {}
    for name, folder, side, *arguments in json.loads(Path(sys.argv[2]).read_text()):
        with tempfile.TemporaryDirectory() as scratch:
            result, log = Path(scratch, "result"), Path(scratch, "log")
            if not (pid := os.fork()):
                output = os.open(log, os.O_WRONLY | os.O_CREAT)
                os.dup2(output, 1)
                os.dup2(output, 2)
                try:
                    os.makedirs(folder, exist_ok=True)
                    os.chdir(folder)
                    sys.argv[1:] = arguments
                    result.write_text(
                        json.dumps(outcome(side, arguments), default=lambda array: array.tolist())
                    )
                except BaseException:
                    traceback.print_exc()
                sys.stdout.flush()
                os._exit(0)
            os.waitpid(pid, 0)
            found = (result.exists() and json.loads(result.read_text())) or {"failed": True}
            answers[name] = {**found, "log": log.read_text()}
    Path(sys.argv[1]).write_text(json.dumps(answers))
