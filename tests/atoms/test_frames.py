import numpy as np
import pytest

from rank0util import DatasetError
from rank0util.atoms import Frames
from rank0util.atoms.frames import take_frames

GOOD = {
    "positions": np.arange(9.0).reshape(3, 3),
    "types": [0, 1, -1],
    "offsets": [0, 1, 3],
    "cells": np.tile(np.eye(3), (2, 1, 1)),
    "pbc": None,
    "type_names": ["O", "H"],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": np.zeros((4, 3))}, r"positions has shape \(4, 3\)"),
        ({"positions": [["a"] * 3] * 3}, "not an array of numbers"),
        ({"pbc": [["T", "T", "F"]] * 2}, "pbc is not an array of numbers"),
        ({"types": [0, 2, 0]}, "type 2 is neither"),
        ({"types": [0, -2, 0]}, "type -2 is neither"),
        ({"types": [0.5, 0, 0]}, "types must be integers"),
        ({"offsets": [1, 3]}, "offsets must start at 0"),
        ({"offsets": [0, 4, 3]}, "offsets must start at 0"),
        ({"cells": np.eye(3)}, "cells has shape"),
        ({"cells": None, "pbc": np.ones((2, 3))}, "cells is None"),
        ({"type_names": "OH"}, "sequence of strings"),
        ({"type_names": ["O", "O"]}, "twice"),
        ({"energies": [1.0]}, "energies has shape"),
    ],
)
def test_arrays_that_do_not_fit_together_are_refused(change, message):
    with pytest.raises(DatasetError, match=message):
        Frames(**{**GOOD, **change})


def test_take_frames_keeps_each_frame_whole():
    frames = Frames(**GOOD, energies=[1, 2], forces=-GOOD["positions"], has_energy=[False, True])
    taken = take_frames(frames, np.array([1, 0]))
    assert (taken.offsets.tolist(), taken.types.tolist()) == ([0, 2, 3], [1, -1, 0])
    assert taken.positions[:, 0].tolist() == (-taken.forces[:, 0]).tolist() == [3, 6, 0]
    assert (taken.energies.tolist(), taken.has_energy.tolist()) == ([2, 1], [True, False])
