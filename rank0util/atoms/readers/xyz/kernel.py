"""The numba kernel that `cuts` calls: from one frame's atom count to the next."""

from typing import Any

import numpy as np

from rank0util.scan.jit import step

_NEWLINE, _RETURN, _TAB, _SPACE, _HASH, _ZERO = b"\n\r\t #0"
_RUN = 256
"""Bytes whose newlines are counted at once."""


@step
def walk(text: Any, due: int, state: Any) -> int:
    """Follow frames through `text`, and return the place of the first byte that it has not dealt with.

    It stops before a frame that starts at `due` or later, and before a line that is cut off or irregular.
    `state` holds the frames and the lines so far, the lines that are still to be passed over, and whether it
    has stopped before a frame.
    """
    place, state[3] = 0, 0
    while True:
        place, passed = _pass_lines(text, place, state[2])
        state[1], state[2] = state[1] + passed, state[2] - passed
        atoms = -2 if state[2] else _atom_count(text, place)
        if atoms < -1 or (atoms >= 0 and place >= due):
            state[3] = atoms >= 0
            return place
        state[0], state[2] = state[0] + (atoms >= 0), atoms + 2


@step
def _pass_lines(text: Any, place: int, lines: int) -> tuple[int, int]:
    """The place after so many newlines, or the end, and how many there were."""
    passed = 0
    while place + _RUN <= len(text):
        run, found = text[place : place + _RUN], np.uint16(0)
        for index in range(_RUN):
            found = np.uint16(found + (run[index] == _NEWLINE))
        if passed + int(found) >= lines:
            break
        place, passed = place + _RUN, passed + int(found)
    while passed < lines and place < len(text):
        place, passed = place + 1, passed + (text[place] == _NEWLINE)
    return place, passed


@step
def _atom_count(text: Any, place: int) -> int:
    """Of the line at `place`: -1 if it is blank or a comment, and -2 if it is anything else."""
    place = _past_blanks(text, place)
    if place + 3 <= len(text) and (text[place], text[place + 1], text[place + 2]) == (0xEF, 0xBB, 0xBF):
        place += 3
    if place < len(text) and text[place] == _HASH:
        return -1
    count = digits = 0
    while place < len(text) and _ZERO <= text[place] <= _ZERO + 9 and digits < 9:
        count, digits, place = 10 * count + (text[place] - _ZERO), digits + 1, place + 1
    place = _past_blanks(text, place)
    place += place < len(text) and text[place] == _RETURN
    if place == len(text) or text[place] != _NEWLINE:
        return -2
    return count if digits else -1


@step
def _past_blanks(text: Any, place: int) -> int:
    while place < len(text) and (text[place] == _SPACE or text[place] == _TAB):
        place += 1
    return place
