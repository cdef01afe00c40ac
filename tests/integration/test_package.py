"""The package as a user gets it: built, and installed with no extras into a new environment."""

import importlib.metadata
import json
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.atoms.samples import structures, write_xyz
from tests.launch import ROOT, run_commands, torchrun
from tests.observe.native import SOURCES

pytestmark = pytest.mark.timeout(1200)
TORCH = "torch==" + importlib.metadata.version("torch").partition("+")[0]
OBSERVED = """
import subprocess, rank0util
print(rank0util.on_rank0(lambda: subprocess.check_output("cat n", shell=True, text=True))())
"""


def run(*words, cwd):
    # Without PYTHONPATH, the checkout cannot stand in for what was installed.
    # The test launcher turns name look-ups off, but installers need them.
    resolver = {"RES_OPTIONS": os.environ.get("RES_OPTIONS")} if {"pip", "build"} & set(words) else {}
    return run_commands([(words, {"PYTHONPATH": None, **resolver})], cwd=cwd, deadline=900)[0].output


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with the tracked files in a repository of their own, and the archives built from them."""
    folder = tmp_path_factory.mktemp("package")
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All files"]):
        run("git", *words, cwd=folder / "source")
    log = run(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=folder)
    (folder / "build.log").write_text(log)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    return folder


def test_the_archives_build_cleanly_and_hold_every_module(work):
    sources = {str(path.relative_to(work / "source")) for path in (work / "source/rank0util").rglob("*.*")}
    assert "rank0util/py.typed" in sources
    with zipfile.ZipFile(next(work.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
        assert packed == {name for name in sources if "/native/" not in name} | {
            "rank0util/observe/libobserver.so"
        }
    with tarfile.open(next(work.glob("dist/*.tar.gz"))) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} >= {*sources, "LICENSE", "README.md"}
    assert "Warning:" not in (work / "build.log").read_text()


@pytest.mark.parametrize("origin", ["wheel", "git", "sdist without a compiler"])
def test_a_plain_install_runs_the_main_job(work, origin, tmp_path):
    python, command = work / "env/bin/python", work / "env/bin/rank0util"
    archive = work.glob("dist/*.whl" if origin == "wheel" else "dist/*.tar.gz")
    package = f"git+file://{work}/source" if origin == "git" else next(archive)
    setting = ["env", "CC=none"] if "compiler" in origin else []
    run(python, "-m", "pip", "uninstall", "--yes", "rank0util", cwd=tmp_path)
    run(*setting, python, "-m", "pip", "install", "--no-compile", TORCH, package, cwd=tmp_path)
    for number in "112":
        (tmp_path / "n").write_text(number)
        output = run(python, "-c", OBSERVED, cwd=tmp_path)
        assert output.splitlines()[-1] == number and "not cached" not in output
    write_xyz(tmp_path / "a.xyz", structures(3))
    if origin != "wheel":
        assert "(computed)" in run(command, "stats", "a.xyz", "--cutoff", 4, cwd=tmp_path)
        return

    run(python, work / "source/examples/make_dataset.py", "data", cwd=tmp_path)
    assert "stored" in run(
        command, "precompute", "--", work / "source/examples/train_ddp.py", "data", cwd=tmp_path
    )
    job = run(python, *torchrun(2)[1:], work / "source/examples/train_ddp.py", "data", cwd=tmp_path)
    assert job.count("statistics found in the cache") == 2
    job = run(python, *torchrun(2)[1:], work / "source/examples/channel_stats.py", cwd=tmp_path)
    assert job.count("channel_stats: computing") == 1

    run(command, "stats", "a.xyz", "--cutoff", 4, "--output", "a.json", cwd=tmp_path)
    assert json.loads((tmp_path / "a.json").read_text())["frames"] == 3
    words = [command, "stats", "a.xyz", "--cutoff", 4, "--plot", "a.png"]
    (refused,) = run_commands([(words, {"PYTHONPATH": None})], cwd=tmp_path, check=False)
    assert (refused.code, "[plot]" in refused.output) == (1, True)


def test_the_observer_builds_for_aarch64_without_a_warning(tmp_path):
    flags = ["-target", "aarch64-linux-gnu.2.17", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    run(sys.executable, "-m", "ziglang", "cc", *flags, *SOURCES, "-o", "observer.so", cwd=tmp_path)
    assert (tmp_path / "observer.so").read_bytes()[18] == 183  # The ELF header's number for that machine.


def test_a_python_that_is_not_position_independent_is_observed(tmp_path):
    python = Path(f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}")
    if not python.exists() or python.read_bytes()[16] != 2:  # Debian's is built with -no-pie.
        pytest.skip("there is no such Python here")
    environment = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(lambda path: "-packages" in path, sys.path)])
    }
    outputs = []
    for number in "112":
        (tmp_path / "n").write_text(number)
        outputs.append(run_commands([([python, "-c", OBSERVED], environment)], cwd=tmp_path)[0].output)
    assert [(output[-2], "cache hit" in output) for output in outputs] == [
        ("1", False),
        ("1", True),
        ("2", False),
    ]
