"""Random programs that read, write, rename and list files: no hit differs from the plain run."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rank0util import on_rank0
from tests.observe.native import build_library

C = """
#include <dirent.h>
#include <stdio.h>
#include <unistd.h>
int c_read(char *a, char *b) { FILE *f = fopen(a, "r"); if (!f) return -1;
    int c = fgetc(f); fclose(f); return c; }
int c_write(char *a, char *b) { FILE *f = fopen(a, "w"); if (!f) return -1; fputs(b, f); return fclose(f); }
int c_rename(char *a, char *b) { return rename(a, b); }
int c_exists(char *a, char *b) { return access(a, F_OK); }
int c_list(char *a, char *b) { DIR *d = opendir("d"); int n = 0;
    while (d && readdir(d)) n++; if (d) closedir(d); return n; }
"""
SHELL = {
    "sh_read": "cat $0",
    "sh_copy": "cp $0 $1",
    "sh_rename": "mv $0 $1",
    "sh_list": "ls . d",
    "sh_exists": "test -e $0 && echo 1",
}
PYTHON = {
    "read": lambda a, b: Path(a).read_text(),
    "write": lambda a, b: Path(a).write_text(b),
    "copy": lambda a, b: shutil.copy(a, b),
    "rename": os.replace,
    "remove": lambda a, b: os.remove(a),
    "exists": lambda a, b: os.path.exists(a),
    "size": lambda a, b: os.path.getsize(a),
    "list": lambda a, b: sorted(os.listdir(os.path.dirname(a) or ".")),
    "glob": lambda a, b: sorted(map(str, Path().rglob("a"))),
    "mkdir": lambda a, b: os.makedirs("d", exist_ok=True),
}
names = st.sampled_from(["a", "b", "d/a", "d/c"])
steps = st.tuples(
    st.sampled_from([*PYTHON, *SHELL, "c_read", "c_write", "c_rename", "c_exists", "c_list"]), names, names
)
edits = st.lists(st.tuples(names, st.sampled_from([None, "1", "22"])), max_size=2)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return bytes(build_library(C, tmp_path_factory.mktemp("c") / "steps.so"))


def run(program, library):
    results = []
    for name, a, b in program:
        try:
            if name in SHELL:
                results.append(subprocess.run(["sh", "-c", SHELL[name], a, b], capture_output=True).stdout)
            elif name in PYTHON:
                results.append(PYTHON[name](a, b))
            else:
                results.append(getattr(ctypes.CDLL(library.decode()), name)(a.encode(), b.encode()))
        except OSError as error:
            results.append(type(error).__name__)
    return results


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@settings(max_examples=int(os.environ.get("EXAMPLES", 25)))
@given(st.lists(steps, min_size=1, max_size=4), st.lists(edits, min_size=2, max_size=3))
def test_results_and_files_are_those_of_the_plain_run(library, program, rounds):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        plain, cached = Path(root, "plain"), Path(root, "cached")
        plain.mkdir(), cached.mkdir()
        decorated = on_rank0(cache=Path(root, "cache"))(run)
        for changes in [*rounds, []]:
            results = []
            for folder, function in (plain, run), (cached, decorated):
                patch.chdir(folder)
                for name, text in changes:
                    with contextlib.suppress(FileNotFoundError):
                        Path(name).parent.mkdir(exist_ok=True)
                        Path(name).write_text(text) if text else os.remove(name)
                results.append((function([(step, a, b) for step, a, b in program], library), tree(folder)))
            assert results[0] == results[1]
