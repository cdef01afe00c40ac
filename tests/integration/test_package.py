"""The package as a user gets it: built, and installed with no extras into a new environment."""

import importlib.metadata
import json
import os
import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.atoms.samples import structures, write_xyz
from tests.launch import ROOT, run_commands, torchrun

pytestmark = pytest.mark.timeout(1200)
TORCH = "torch==" + importlib.metadata.version("torch").partition("+")[0]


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
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
    with tarfile.open(next(work.glob("dist/*.tar.gz"))) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} >= {*sources, "LICENSE", "README.md"}
    assert "Warning:" not in (work / "build.log").read_text()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_plain_install_runs_the_main_job(work, origin, tmp_path):
    python, command = work / "env/bin/python", work / "env/bin/rank0util"
    package = next(work.glob("dist/*.whl")) if origin == "wheel" else f"git+file://{work}/source"
    run(python, "-m", "pip", "uninstall", "--yes", "rank0util", cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-compile", TORCH, package, cwd=tmp_path)

    run(python, work / "source/examples/make_dataset.py", "data", cwd=tmp_path)
    assert "(computed)" in run(command, "stats", "data", "--cutoff", 6, cwd=tmp_path)
    job = run(python, *torchrun(2)[1:], work / "source/examples/train_ddp.py", "data", cwd=tmp_path)
    assert job.count("statistics found in the cache") == 2
    job = run(python, *torchrun(2)[1:], work / "source/examples/channel_stats.py", cwd=tmp_path)
    assert job.count("channel_stats: computing") == 1

    write_xyz(tmp_path / "a.xyz", structures(3))
    run(command, "stats", "a.xyz", "--cutoff", 4, "--output", "a.json", cwd=tmp_path)
    assert json.loads((tmp_path / "a.json").read_text())["frames"] == 3
    words = [command, "stats", "a.xyz", "--cutoff", 4, "--plot", "a.png"]
    (refused,) = run_commands([(words, {"PYTHONPATH": None})], cwd=tmp_path, check=False)
    assert (refused.code, "[plot]" in refused.output) == (1, True)
