"""Prints the parts of some keys. `make test-versions` compares them between Pythons."""

import abc
import argparse
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import json
import logging
import math
import operator
import os
import re
import typing
from collections import Counter
from math import sqrt
from os.path import join
from pathlib import Path
from typing import Optional, Union

import numpy as np

from rank0util.state import call_key

LOG = logging.getLogger("scan")
PATTERN, ROOT, LIMITS = re.compile(r"\d+", re.I), Path("/no/such"), {"a": (1, 2.0), "b": frozenset("xy")}
T = typing.TypeVar("T")


class Unit(enum.Enum):
    EV = 1
    HARTREE = 2


class Split(str, enum.Enum):
    TRAIN = "train"


class Axis(enum.IntFlag):
    X = 1
    Y = 2


class Pair(typing.NamedTuple):
    first: int
    second: Optional[float] = None  # noqa: UP045


Point = collections.namedtuple("Point", "x y")


class Labels(typing.TypedDict, total=False):
    energy: float


@dataclasses.dataclass
class Config:
    cutoff: float = 5.0
    files: list[Path] = dataclasses.field(default_factory=list)
    scale: Union[int, float] = 1  # noqa: UP007
    unit: Unit | None = Unit.EV
    names: typing.List["str"] | None = None  # noqa: UP006


@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Frozen:
    size: int = 3


class Sized(typing.Protocol):
    def size(self) -> int: ...


class Base(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def read(self): ...


class Reader(Base[int]):
    shift = 1

    def __init__(self):
        self.rows, self.unused = [1, 2], 0

    def read(self):
        return [row + self.shift for row in self.rows] + (super().read() or [])

    @property
    def count(self):
        return len(self.rows)

    @functools.cached_property
    def total(self):
        return sum(self.rows)

    @staticmethod
    def make():
        return Reader()

    @classmethod
    def name(cls):
        return cls.__name__


@functools.lru_cache(maxsize=2)
def memoised(x):
    return x


@contextlib.contextmanager
def scope():
    yield


@functools.singledispatch
def shown(x):
    return x


def syntax(config, *rest, flag=False, **more):
    """Forms that `ast.unparse` or the compiler treats differently from one Python to the next."""
    for a, (b, c) in ((1, (2, 3)),):
        a, b = b, a + c
    text = f"{config.cutoff!r:>{a}} {more['x']} \n" f'"{b}" {c=}'  # fmt: skip
    table = {key: [value for value in rest if value] for key in config.files}
    with scope(), open(join("a", "b")) as file:
        try:
            (n := json.load(file)), (lambda: n), (lambda *z, k=1: z)
        except (OSError, ValueError) as error:
            LOG.info(error)
        finally:
            del a
    match flag:
        case [1, *others] if others:
            return -(1**2), not flag, text[1:2, ::3], table, b"\0", 1e400, 1j, ...
    return sqrt(math.pi), os.sep, Counter(), PATTERN, ROOT, LIMITS, np.zeros(3), getattr(config, "scale", 1)


def classes(reader):
    made = Pair(1), Point(1, 2), Labels(), Frozen(), Config(), Sized, Split.TRAIN, Axis.X
    return reader.read(), reader.count, reader.total, made, memoised(1), shown(1)


def whole(value):
    return value


VALUES = [
    *(
        Config(),
        Frozen(),
        Pair(1),
        Point(1, 2),
        Reader(),
        Unit.EV,
        Split.TRAIN,
        Axis.X | Axis.Y,
        ROOT,
        PATTERN,
    ),
    *(argparse.Namespace(a=1), collections.OrderedDict(a=1), collections.defaultdict(list), Counter("aa")),
    *(collections.deque([1]), datetime.datetime(2020, 1, 2), datetime.timedelta(1), decimal.Decimal("1.5")),
    *(fractions.Fraction(1, 3), functools.partial(whole, 1), operator.itemgetter(0), range(3), slice(1, 2)),
    *(
        list(range(2000)),
        [str(n) for n in range(2000)],
        np.arange(3.0),
        np.float32(1),
        np.dtype("i4"),
        Path,
        sum,
    ),
]

if __name__ == "__main__":
    calls = [(syntax, Config()), (classes, Reader()), *((whole, value) for value in VALUES)]
    for number, (function, argument) in enumerate(calls):
        for label, digest in sorted(call_key(function, [argument], {}).parts.items()):
            print(number, type(argument).__name__, label, digest)
