"""RANK0UTIL_VERIFY: a hit is computed all the same, and the two are compared."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rank0util import codec
from rank0util.base.errors import ComputeError
from rank0util.base.origins import class_names
from rank0util.cache import Entry
from rank0util.call.effects import Step, path_labels
from rank0util.dataset import CallFiles, Items, dataset_of
from rank0util.observe import Record
from rank0util.state import FileSet, digest_of
from rank0util.state.fields import Absent, all_fields

VERIFY = "RANK0UTIL_VERIFY"


def is_verifying() -> bool:
    return os.environ.get(VERIFY, "").lower() not in ("", "0", "false", "no", "off")


class Verification:
    """Made before the work, which writes the outputs anew."""

    def __init__(self, title: str, entry: Entry, home: Any, files: CallFiles) -> None:
        self._files = files
        self._title, self._home, self._path = title, home, entry.path
        self._stored = self._contents(entry.buffer, entry.header)

    def compare(self, encoded: codec.Encoded) -> None:
        """Raises if they differ, and then removes the entry."""
        if difference := _first_difference(
            "", self._stored, self._contents(encoded.joined(), encoded.header)
        ):
            self._path.unlink(missing_ok=True)
            raise ComputeError(
                f"{self._title}: with {VERIFY}, the cached call and a new one differ in {difference[1:]}. "
                "The function depends on something that its key and record do not hold, such as the time or "
                "an unseeded generator. Its entry was removed."
            )

    def _contents(self, buffer: codec.Buffer, header: Mapping[str, Any]) -> dict[str, Any]:
        self._files.hold(header)
        effects = header.get("effects", {"paths": [], "steps": False})
        value = codec.decode(buffer, allow_pickle=True, home=self._home, referents=path_labels(effects)).value
        value, _, steps = value if effects["steps"] else (value, None, [])
        outputs = sorted(Record.from_json(header["record"]).outputs) if "record" in header else []
        digests = FileSet(outputs, None).digests
        return {
            "the value": dataset_of(value) if type(value) is Items else value,
            **{f"the change to {step.label}": step.payload for step in map(Step._make, steps)},
            **{f"the output {Path(path)}": digest for path, digest in zip(outputs, digests, strict=True)},
        }


def _first_difference(label: str, one: Any, other: Any) -> str | None:
    if digest_of(one) == digest_of(other):
        return None
    if type(one) is type(other) and "rank0util SharedDataset" in class_names(type(one)):
        # Equal items may differ in their bytes, as sets do in their order.
        pairs = enumerate(itertools.zip_longest(one, other, fillvalue=Absent.FIELD))
        return next(filter(None, (_first_difference(f"{label}[{at}]", *pair) for at, pair in pairs)), None)
    if type(one) is type(other) and label.count(".") < 20:
        first, second = (_parts_of(each) for each in (one, other))
        for name in dict.fromkeys([*first, *second]):
            inner = f"{label}[{name}]" if type(name) is int else f"{label}.{name}"
            if found := _first_difference(
                inner, first.get(name, Absent.FIELD), second.get(name, Absent.FIELD)
            ):
                return found
    return label


def _parts_of(value: Any) -> Mapping[Any, Any]:
    return dict(enumerate(value)) if type(value) in (list, tuple) else all_fields(value) or {}
