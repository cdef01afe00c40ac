"""`launch --wrap` on programs that know nothing of rank0util. `tests/trainers` has real ones."""

import os
import sys
import textwrap

import pytest

from tests.launch import launch, run_commands

SCAN = """
import functools

def worked(name):
    print("worked:", name, flush=True)

def mean(numbers):
    worked("mean")
    return sum(numbers) / len(numbers)

BY_NAME = {"mean": mean}
SIZE = 3

class Base:
    def fit(self, numbers):
        worked("fit")
        self.top = max(numbers)
        return self

class Scaler(Base):
    @staticmethod
    def static(number):
        worked("static")
        return number

    @classmethod
    def made(cls, number):
        worked("made")
        return number

    @property
    def twice(self):
        worked("twice")
        return 2 * self.top

    @functools.cached_property
    def thrice(self):
        worked("thrice")
        return 3 * self.top
"""
TRAIN = """
import sys
from trainer import Scaler, mean
from trainer.scan import BY_NAME, worked

def own(number):
    worked("own")
    return number

scaler = Scaler()
assert scaler.fit([1, 5]) is scaler
values = mean([1, 5]), BY_NAME["mean"]([1, 5]), scaler.twice, scaler.thrice
print("got", *values, scaler.static(1), Scaler.made(2), own(7))
print("as", __name__, sys.argv[1:], sys.gettrace())
"""
NAMES = [
    "trainer:mean",
    *(f"trainer.scan:Scaler.{name}" for name in ["fit", "static", "made", "twice", "thrice"]),
]
GOT = "got 3.0 3.0 10 15 1 2 7"


def wraps(*names):
    return [word for name in names for word in ("--wrap", name)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/__init__.py").write_text("from trainer.scan import Base, Scaler, mean")
    (tmp_path / "trainer/scan.py").write_text(SCAN)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/train").write_text(f"#!{sys.executable}\n{TRAIN}")
    (tmp_path / "bin/train").chmod(0o755)
    return tmp_path


def command(folder, *words, script=None, env=None):
    if script:
        (folder / "train.py").write_text(textwrap.dedent(script))
    env = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": folder, **(env or {})}
    words = [sys.executable, "-m", "rank0util", "launch", *words]
    return run_commands([(words, env)], cwd=folder, check=False)[0]


@pytest.mark.parametrize("program", ["train.py", "-m train", "train"])
def test_functions_and_methods_work_once(folder, program):
    if program == "train":
        (folder / "train.py").unlink()
    words = [*wraps(*NAMES, "train:own"), "--", *program.split(), "--wrap", "--", "x"]
    miss, hit = command(folder, *words), command(folder, *words)
    for run in miss, hit:
        assert run.code == 0 and GOT in run.output and "warning" not in run.output, run.output
        assert "as __main__ ['--wrap', '--', 'x'] None" in run.output
    assert (miss.output.count("worked:"), hit.output.count("worked:")) == (7, 0)


def test_a_command_may_have_the_name_of_its_package(folder):
    (folder / "bin/train").rename(folder / "bin/trainer")
    run = command(folder, "--wrap", "trainer:Base.fit", "--", "trainer")
    assert run.code == 0 and "Base.fit: computing" in run.output, run.output


def test_one_rank_works_for_all_and_a_local_function_waits_for_no_other(folder):
    alone = "import os\ndef alone(): worked('alone')\nif os.environ['RANK'] == '1': alone()"
    (folder / "train.py").write_text(TRAIN + alone)
    flags = [*wraps(*NAMES, "train.py:own"), "--wrap-local", "train:alone"]
    first, second = launch(["-m", "rank0util", "launch", *flags, "--", "train.py"], 2, cwd=folder)
    assert GOT in first.output and GOT in second.output and "alone: computing" in second.output
    assert (first.output.count("worked:"), second.output.count("worked:")) == (7, 1)
    assert "never called" not in first.output


def test_processes_that_the_program_starts_are_wrapped_and_their_calls_count(folder):
    script = """
        import multiprocessing, subprocess, sys

        def own():
            print("worked: own", flush=True)

        def rank():
            own()

        if __name__ == "__main__" and sys.argv[1:]:
            own()
        elif __name__ == "__main__":
            subprocess.run([sys.executable, __file__, "again"], check=True)
            (spawned := multiprocessing.get_context("spawn").Process(target=rank)).start()
            spawned.join()
    """
    run = command(folder, "--wrap", "__main__:own", "--", "train.py", script=script)
    assert (run.output.count("worked:"), run.output.count("cache hit")) == (1, 1), run.output
    assert "never called" not in run.output


def test_the_program_keeps_its_status_files_and_sitecustomize(folder):
    (folder / "sitecustomize.py").write_text("MINE = 'mine'")
    script = """
        import sitecustomize, sys
        log = open("log", "w")
        def unused(): pass
        log.write(f"{sitecustomize.MINE} {sorted({'numpy', 'torch', 'trainer'} & set(sys.modules))}")
        sys.exit(7)
    """
    run = command(folder, *wraps(NAMES[0]), "--", "train.py", script=script)
    assert run.code == 7 and (folder / "log").read_text() == "mine []"
    assert run.output.count("--wrap trainer:mean was never called") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--wrap mean -- train.py", "write MODULE:FUNCTION"),
        ("--wrap absent.scan:mean -- train.py", "there is no module absent.scan"),
        ("--wrap trainer.absent:mean -- train.py", "there is no module trainer.absent"),
        ("--wrap trainer:Scaler.fot -- train.py", "trainer has no Scaler.fot"),
        ("--wrap train:absent -- train.py", "train has no absent"),
        ("--wrap trainer:Scaler -- train.py", "such as Scaler.__init__"),
        ("--wrap trainer.scan:SIZE -- train.py", "not a function"),
        ("-- sh train.sh", "sh is not a Python program"),
    ],
)
def test_a_mistake_is_reported_before_the_work(folder, words, message):
    run = command(folder, *words.split())
    assert (run.code, run.output.count("\n")) == (1, 1) and message in run.output, run.output
