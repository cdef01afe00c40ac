"""The examples run as their headers say. Those that need a launcher of their own are in tests/integration."""

import re
import sys

import pytest

from rank0util.cli import main
from tests.launch import ROOT, fork_python, launch, run_commands

EXAMPLES = ROOT / "examples"

# One that frees a finished collective while the interpreter exits would abort the rank.
NO_GLOO_THREAD_IS_LEFT = """
import os
from tests.launch import wait_for
wait_for(lambda: "pt_gloo_runloop" not in os.popen(f"cat /proc/{os.getpid()}/task/*/comm").read(), 10)
"""


def run_alone(script, *words, cwd):
    return run_commands([([sys.executable, EXAMPLES / script, *words], {})], cwd=cwd)[0].output


def test_ddp_training_finds_the_precomputed_statistics_and_learns(tmp_path):
    run_alone("make_dataset.py", "data", cwd=tmp_path)
    assert main(["stats", str(tmp_path / "data"), "--cutoff", "6"]) == 0
    (tmp_path / "job.py").write_text((EXAMPLES / "train_ddp.py").read_text() + NO_GLOO_THREAD_IS_LEFT)
    (job,) = launch(["job.py", "data"], 2, use_torchrun=True, cwd=tmp_path)
    assert job.output.count("statistics found in the cache") == 2
    errors = [float(error) for error in re.findall(r"force error ([\d.]+)", job.output)]
    assert errors[-1] < errors[0] / 2


def test_channel_statistics_normalise_a_sample_and_are_cached(tmp_path):
    first = run_alone("channel_stats.py", cwd=tmp_path)
    second = fork_python([EXAMPLES / "channel_stats.py"], [{}], cwd=tmp_path)[0].output
    std = float(re.search(r"a normalised sample has mean \S+ and std (\S+)", first)[1])
    assert std == pytest.approx(1, abs=0.05)
    assert ("cache hit" in first, "cache hit" in second) == (False, True)


def test_a_rank_that_is_short_of_memory_trains_in_step_with_the_other(tmp_path):
    free, short = fork_python([EXAMPLES / "accumulate_ddp.py"], 2, cwd=tmp_path)
    assert ("ran out of memory" in free.output, "ran out of memory" in short.output) == (False, True)
    assert len({re.search(r"sum of weights (\S+)", rank.output)[1] for rank in (free, short)}) == 1


def test_a_zarr_store_is_normalised(tmp_path):
    output = run_alone("normalise_zarr.py", cwd=tmp_path)
    assert output.count("mean 0.00 and std 1.00") == 4


def test_inference_covers_every_item(tmp_path):
    output = run_alone("inference.py", cwd=tmp_path)
    assert "50,000 rows" in output
    assert "500 structures" in output


def test_token_counts_read_only_the_new_file(tmp_path):
    (tmp_path / "corpus").mkdir()
    for name in "abc":
        (tmp_path / "corpus" / name).write_text(f"a word, a Word and {name * 4}")
        if name != "a":
            output = run_alone("token_counts.py", "corpus", cwd=tmp_path)
    assert "computing 1 of 3 shards" in output
    assert "9 words, 4 of them distinct" in output
