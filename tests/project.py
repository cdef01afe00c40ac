"""A user's project in a folder, run in new interpreters."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

DEADLINE = 120
HEADER = "import functools, os, sys\nfrom pathlib import Path\nfrom rank0util import by_content, on_rank0\n"


@dataclass(frozen=True)
class Run:
    code: int
    out: str
    log: str

    @property
    def hit(self):
        assert ("cache hit" in self.log) != ("computing" in self.log), self.log
        return "cache hit" in self.log

    @property
    def changed(self):
        """The parts that the log blames for a miss."""
        match = re.search(r"changed: (.*)\)$", self.log, re.MULTILINE)
        assert match, self.log
        return set(match[1].split(", "))


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((HEADER if name.endswith(".py") else "") + textwrap.dedent(text))
        return path

    def start(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder, **options}
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)], env=_environment(env), text=True, **options
        )

    def run(self, *arguments, check=True, **options):
        return finish(self.start(*arguments, **options), check)

    def fork(self, script, *, hash_seed):
        """Like `run`, and quicker. Runs with different seeds come from different interpreters."""
        server = _script_server(hash_seed)
        with tempfile.TemporaryDirectory() as scratch:
            out, log = Path(scratch, "out"), Path(scratch, "log")
            request = [self.folder, script, _environment({}), out, log, DEADLINE]
            print(json.dumps(request, default=str), file=server.stdin, flush=True)
            run = Run(int(server.stdout.readline()), out.read_text().strip(), log.read_text())
        assert run.code == 0, run.log
        return run


def _environment(own):
    # Python would take cached bytecode for a file that is edited within a second and keeps its size.
    return {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "RANK0UTIL_LOG": "info", **(own or {})}


@functools.cache
def _script_server(hash_seed):
    """It ends with its input, and so with this process."""
    command = [sys.executable, Path(__file__).with_name("script_server.py")]
    environment = _environment({"PYTHONHASHSEED": str(hash_seed)})
    return subprocess.Popen(
        command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def finish(process, check=True):
    try:
        out, log = process.communicate(timeout=DEADLINE)
    finally:
        process.kill()
        process.wait()
    assert not check or process.returncode == 0, log
    return Run(process.returncode, out.strip(), log)
