import dataclasses
import enum
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NewType

import numpy as np
import pytest
import torch

from rank0util.cli.conversion import annotation_of, convert


class Split(enum.Enum):
    TRAIN = "train"


@dataclasses.dataclass
class Config:
    data: Path
    cutoff: float = 5.0


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (float, "6", 6.0),
        (int, "1_000", 1000),
        (str, "007", "007"),
        (str, "None", "None"),
        (bool, "False", False),
        (bytes, "a", b"a"),
        (Path, "a b", Path("a b")),
        (os.PathLike[str], "a", Path("a")),
        (str | None, "None", None),
        (float | None, "6", 6.0),
        (str | int, "3", 3),
        (str | Path, "a", "a"),
        (Path | str, "a", Path("a")),
        (float | list[float], "6", 6.0),
        (float | list[float], "5,6", [5.0, 6.0]),
        (Path | list[Path], "[a,b]", [Path("a"), Path("b")]),
        (list[str], "O,No,1", ["O", "No", "1"]),
        (list[str], "['a,b']", ["a,b"]),
        (list[float], "[5, 6]", [5.0, 6.0]),
        (list[str], "[2001, 2002]", ["2001", "2002"]),
        (list[int], "", []),
        (Sequence[int], "1,2", [1, 2]),
        (float | bool, "true", True),
        (Path, "~/a", Path("~/a").expanduser()),
        (list[list[int]], "[[1], [2]]", [[1], [2]]),
        (list, "1,a", [1, "a"]),
        (list, "['1']", ["1"]),
        (Sequence[Path], "a", [Path("a")]),
        (tuple[int, ...], "1,2", (1, 2)),
        (tuple[int, str], "(1, 'a')", (1, "a")),
        (frozenset[int], "1,1", frozenset({1})),
        (dict[str, float], '{"H": 1}', {"H": 1.0}),
        (dict, '{"a": true}', {"a": True}),
        (dict[str, Any], '{"a": "1"}', {"a": "1"}),
        (Literal[1, "a"], "1", 1),
        (Split, "train", Split.TRAIN),
        (Split, "TRAIN", Split.TRAIN),
        (list[Split], "TRAIN,train", [Split.TRAIN] * 2),
        (Annotated[float, "Å"], "6", 6.0),
        (NewType("Cutoff", float), "6", 6.0),
        (Config, '{"data": "a", "cutoff": 6}', Config(Path("a"), 6.0)),
        (torch.dtype, "float16", torch.float16),
        (float | int, "6", 6.0),
        (int | float, "6.0", 6.0),
        (bool, "yes", True),
        (list[str], "1.10,007", ["1.10", "007"]),
        (list[Path], "~/a", [Path("~/a").expanduser()]),
        (dict, "{1: (2, 3)}", {1: (2, 3)}),
        (Any, "[1, 'a']", [1, "a"]),
        (Any, "data/x.npy", "data/x.npy"),
    ],
)
def test_text_becomes_the_annotated_type(annotation, text, expected):
    assert repr(convert(text, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (int, "1.5"),
        (list[int], "[1.5]"),
        (list[str], "[[1]]"),
        (bool, "maybe"),
        (tuple[int, int], "1"),
        (Literal["a"], "b"),
        (int | None, "a"),
        (dict, "a=1"),
        (Config, '{"data": "a", "cutof": 6}'),
        (torch.dtype, "float17"),
        (np.ndarray, "3"),
    ],
)
def test_text_that_does_not_fit_is_refused(annotation, text):
    with pytest.raises(ValueError, match=r"\w"):
        convert(text, annotation)


def test_without_an_annotation_the_default_decides():
    def f(a=5.0, b=5, c="x", d=(1.0,), e=None, f: "Sequence[Path]" = (), g: "list[float]" = ()):
        pass

    values = [convert("6", annotation_of(item, {})) for item in inspect.signature(f).parameters.values()]
    assert repr(values) == repr([6.0, 6, "6", (6.0,), 6, [Path("6")], [6.0]])


@pytest.mark.parametrize("name", ["Path", "pathlib.Path", "PathLike", "os.PathLike"])
def test_a_name_that_is_imported_only_for_type_checkers_is_the_usual_one(name):
    parameter = inspect.Parameter("a", inspect.Parameter.KEYWORD_ONLY, annotation=name)
    assert convert("a", annotation_of(parameter, {})) == Path("a")
