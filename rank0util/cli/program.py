"""The command after `--`: a script, `-m MODULE` or a console script, perhaps behind python or torchrun."""

import argparse
import importlib.machinery
import os
import re
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rank0util.base.errors import Rank0Error

_TORCHRUN = "torch.distributed.run"


class Program(NamedTuple):
    name: str
    """A module's name, or a script's path."""
    is_module: bool
    arguments: list[str]

    @classmethod
    def of(cls, command: Sequence[str]) -> "Program":
        words = list(command[1:] if command and command[0] == "--" else command)
        if words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):
            del words[0]
        if words[:1] == ["-u"]:
            os.environ["PYTHONUNBUFFERED"] = "1"
            del words[0]
        if words in ([], ["-m"]):
            raise Rank0Error("name the training script, -m MODULE or an installed command after --")
        if os.path.basename(words[0]) == "torchrun":
            return cls(_TORCHRUN, True, words[1:])
        if words[0] != "-m":
            return cls(_script(words[0]), False, words[1:])
        program = cls(words[1], True, words[2:])
        if not program.finds(program.name):
            raise Rank0Error(f"there is no module {program.name} here or on the Python path")
        return program

    @property
    def words(self) -> list[str]:
        """What follows `python`."""
        return [*["-m"] * self.is_module, self.name, *self.arguments]

    @property
    def module(self) -> str:
        """The name by which `--wrap` knows the script."""
        return self.name if self.is_module else Path(self.name).stem

    @property
    def folder(self) -> str:
        """What Python puts first on its path."""
        return os.getcwd() if self.is_module else str(Path(self.name).resolve().parent)

    def of_each_rank(self) -> "Program":
        """What torchrun would start, if this is torchrun."""
        if self.name != _TORCHRUN:
            return self
        from torch.distributed.run import get_args_parser

        parser: argparse.ArgumentParser = get_args_parser()
        given = parser.parse_args(self.arguments)
        return Program.of([*["-m"] * given.module, given.training_script, *given.training_script_args])

    def finds(self, module: str) -> bool:
        """Whether the program could import a module. Neither it nor its packages are imported here."""
        top, *inner = module.split(".")
        search = importlib.machinery.PathFinder
        path = [self.folder, *sys.path[1:]]
        specs = (finder.find_spec(top, path if finder is search else None) for finder in sys.meta_path)
        if not top or not (spec := next(filter(None, specs), None)):
            return False
        places = [Path(place, *inner) for place in spec.submodule_search_locations or ()]
        return not (inner and places) or any(
            place.is_dir() or any(place.parent.glob(f"{place.name}.*")) for place in places
        )

    def run_here(self) -> None:
        sys.argv, sys.path[0] = [self.name, *self.arguments], self.folder
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(self.name), run_name="__main__")


def _script(word: str) -> str:
    commands = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (path := word if os.path.isfile(word) else shutil.which(word, path=commands)):
        raise Rank0Error(f"there is no script or installed command {word}")
    with open(path, "rb") as file:
        start = file.read(4096)
    # Where the interpreter's path is long, pip has a shell start it.
    if b"\0" in start or (start.startswith(b"#!") and not re.match(rb".*(python|\n'''exec')", start)):
        raise Rank0Error(
            f"{word} is not a Python program. Put rank0util just before the Python program that it starts, "
            "as in: srun rank0util launch -- train.py"
        )
    return path
