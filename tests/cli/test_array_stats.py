import json
import os

import h5py
import numpy as np
import pytest

from rank0util.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", [[1.0, np.nan], [3.0, np.nan]])
    np.save("b.npy", [[5, 0]])
    np.save("wide.npy", np.ones((1, 3)))
    np.save("w.npy", [[1], [3]])
    np.savez("many.npz", x=np.eye(2), y=np.ones((1, 3)), names=["a"], unused=np.ones((0, 3)))
    with h5py.File("blank.h5", "w") as file:
        file.create_dataset("x", (10**9, 10**6), "f4", chunks=True)


def arrays(capsys, *words):
    assert main(["array-stats", "--json", *words]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["arrays"]


def test_json_is_strict_and_files_are_pooled(capsys):
    assert arrays(capsys, "a.npy")[0]["mean"] == [2, None]
    (pooled,) = arrays(capsys, "a.npy", "b.npy")
    assert (pooled["mean"], pooled["count"], pooled["nan_count"]) == ([3, 0], [3, 1], [0, 2])


@pytest.mark.parametrize(
    ("flags", "mean"),
    [
        (["--axis", "0"], [1, 3]),
        (["--axis", "-1"], [2, None]),
        (["--axis", "none"], [2]),
        (["--axis", "0,1"], [[1, None], [3, None]]),
        (["--weights", "w.npy"], [2.5, None]),
    ],
)
def test_axes_and_weights(capsys, flags, mean):
    assert arrays(capsys, "a.npy", *flags)[0]["mean"] == mean


def test_each_numeric_array_of_a_file_is_reported(capsys, caplog):
    assert [array["name"] for array in arrays(capsys, "many.npz")] == ["x", "y"]
    assert "leaving out names" in caplog.text and "leaving out unused" in caplog.text
    assert "y: channels 0, 1, 2 are constant" in caplog.text
    assert [array["name"] for array in arrays(capsys, "many.npz", "--key", "y")] == ["y"]


def test_the_table(capsys):
    assert main(["array-stats", "many.npz", "--key", "x"]) == 0
    name, header, first, _ = capsys.readouterr().out.splitlines()
    assert (name, header.split()[:4], first.split()[:4]) == (
        "x",
        ["channel", "count", "mean", "std"],
        ["0", "2", "0.5", "0.5"],
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.npy"], "absent.npy: cannot be read: No such file"),
        (["."], "not a file"),
        (["pipe"], "not a file"),
        ([__file__], "not an npy, npz or HDF5 file"),
        (["a.npy", "wide.npy"], "wide.npy: the array: 3 channels on axis 1, after 2"),
        (["a.npy", "--axis", "2"], "axis 2 does not fit an array of shape (2, 2)"),
        (["a.npy", "--weights", "wide.npy"], "do not broadcast"),
        (["a.npy", "--weights", "many.npz"], "many.npz: it is not an npy file"),
        (["many.npz", "--key", "names"], "real numbers"),
        (["blank.h5"], "never written"),
    ],
)
def test_a_mistake_gets_a_short_message(capsys, words, message):
    os.mkfifo("pipe")
    assert main(["array-stats", *words]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
