"""`rank0util cache`: see what the cache holds, check it, and free its space."""

import argparse
import base64
import json
import math
import os
import pprint
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rank0util import codec
from rank0util.base.errors import Rank0Error
from rank0util.base.files import user_id
from rank0util.cache import Cache, ListedEntry, OwnFile, cache_directory, inventory
from rank0util.cache.directory import BYTES, SIZE_SUFFIXES, quantity
from rank0util.call.effects import Step, path_labels
from rank0util.cli.columns import aligned
from rank0util.observe import Record, Row

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_AGE_SUFFIXES = {**_SECONDS, "m": 60, "w": 7 * 86400}
_ID_DIGITS = 12
_CALL_WIDTH = 90
_INPUTS_SHOWN = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = "default: $RANK0UTIL_CACHE_DIR, else ~/.cache/rank0util"
    parser.add_argument("--cache-dir", metavar="DIR", help=where)
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    parsers = {}
    for name, action in _ACTIONS.items():
        parsers[name] = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        parsers[name].add_argument("--cache-dir", metavar="DIR", default=argparse.SUPPRESS, help=where)
        parsers[name].set_defaults(action=action)
    parsers["show"].add_argument("id", metavar="ID", help="an ID from `list`, or its first characters")
    parsers["show"].add_argument("--value", action="store_true", help="print the stored value instead")
    for name in ("list", "show"):
        parsers[name].add_argument("--json", action="store_true", help="print JSON")
    parsers["prune"].add_argument(
        "--older-than",
        type=_quantity(_AGE_SUFFIXES, "an age such as 12h or 30d"),
        default=math.inf,
        metavar="AGE",
        help="also what was last used longer ago than this: 12h, 30d",
    )
    parsers["prune"].add_argument(
        "--max-size",
        type=_quantity(SIZE_SUFFIXES, "a size such as 500M or 20G"),
        default=math.inf,
        metavar="SIZE",
        help="also the least recently used entries, until the rest fit in this: 500M, 20G",
    )
    for name in ("prune", "clear"):
        parsers[name].add_argument("--dry-run", action="store_true", help="only say what would be removed")


def run(args: argparse.Namespace) -> int:
    status: int = args.action(cache_directory(args.cache_dir or True), args)
    return status


def _list(directory: Path, args: argparse.Namespace) -> int:
    """list the entries, most recently used first, with the time that a hit saves"""
    entries = inventory.entries(directory)
    if args.json:
        listed = [_facts(entry) for entry in entries]
        print(json.dumps({"format": 1, "directory": str(directory), "entries": listed}, indent=2))
        return 0
    rows = [["ID", "SIZE", "AGE", "SAVES", "CALL"]]
    for entry in entries:
        call = _printable(f"({entry.problem})" if entry.problem else _call(entry))
        call = call if len(call) <= _CALL_WIDTH else f"{call[: _CALL_WIDTH - 3]}..."
        size, age = _total([entry]), _in_units(entry.age, _SECONDS)
        rows.append([_id(entry), size, age, _in_units(_seconds(entry), _SECONDS), call])
    if entries:
        print(aligned(rows, "<>>><"))
    print(_printable(f"{_entries(len(entries))}, {_total(entries)}, in {directory}"))
    return 0


def _show(directory: Path, args: argparse.Namespace) -> int:
    """show where one entry came from, the parts of its key, and what its work read"""
    start, dash, number = Path(args.id).name.removesuffix(".r0").partition("-")
    found = inventory.entries(directory, prefix=start)
    if len({entry.path.name[:32] for entry in found}) > 1:
        raise Rank0Error(f"{len(found)} entries have IDs that start with {args.id!r}; give more characters")
    wanted = [
        entry for entry in found if _id(entry)[_ID_DIGITS:] == (dash + number[:1]) * number[:1].isdigit()
    ]
    if not (found := wanted or found * (not dash)):
        raise Rank0Error(f"no entry in {directory} has the ID {args.id!r}; see `rank0util cache list`")
    entry = found[0]
    if args.value:
        return _show_value(entry)
    inputs, outputs = _record(entry)
    if args.json:
        print(
            json.dumps(
                {
                    "format": 1,
                    **_facts(entry),
                    "parts": _texts(entry, "parts"),
                    "inputs": inputs,
                    "outputs": outputs,
                },
                indent=2,
            )
        )
        return 0
    made_by = (entry.header.get(name, "?") for name in ("host", "python", "rank0util"))
    rows = {
        "call": _call(entry),
        "file": str(entry.path),
        "size": _total([entry]),
        "age": _in_units(entry.age, _SECONDS),
        "saves": _in_units(_seconds(entry), _SECONDS),
        "made": "on {}, with Python {} and rank0util {}".format(*made_by),
        "holds": f"a pickle, for uid {entry.status.st_uid} on {entry.pickled_by}"
        if entry.pickled_by
        else "data",
    }
    if entry.problem:
        rows = {"file": rows["file"], "size": rows["size"], "age": rows["age"], "problem": str(entry.problem)}
    print(aligned([[name, _printable(text)] for name, text in rows.items()], "<<"))
    for index, (label, digest) in enumerate(_texts(entry, "parts").items()):
        print(f"{'' if index else 'key':7}{_printable(f'{digest[:_ID_DIGITS]}  {label}')}")
    for title, lines in ("read", inputs or []), ("wrote", outputs):
        more = [f"and {len(lines) - _INPUTS_SHOWN} more; --json lists all"] * (len(lines) > _INPUTS_SHOWN)
        for index, line in enumerate(lines[:_INPUTS_SHOWN] + more):
            print(f"{'' if index else title:7}{_printable(line)}")
    return 0


def _show_value(entry: ListedEntry) -> int:
    """A class that is not here is made up, and an object that the call was given is shown by its name."""
    import numpy as np

    is_ours = entry.status.st_uid == user_id() and not (os.name == "posix" and entry.status.st_mode & 0o022)
    effects = entry.header.get("effects", {"paths": [], "steps": False})
    referents = [f"<{label}>" for label in path_labels(effects)]
    value = codec.decode(
        entry.path.read_bytes(), allow_pickle=is_ours, referents=referents, stand_ins=True
    ).value
    value, _, steps = value if effects["steps"] else (value, None, [])
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        if torch := sys.modules.get("torch"):
            torch.set_printoptions(profile="full", precision=17)
        texts = [pprint.pformat(value, sort_dicts=False)]
        texts += [
            f"{step.label} = {pprint.pformat(step.payload)}"
            for step in map(Step._make, steps)
            if step.how != "generator"
        ]
    print("\n".join(map(_printable, "\n".join(texts).split("\n"))))
    return 0


def _verify(directory: Path, args: argparse.Namespace) -> int:
    """check every entry's checksum, and exit with 1 if any is damaged"""
    entries = inventory.entries(directory, verify=True)
    for entry in entries:
        if entry.problem:
            print(
                _printable(f"{entry.path}: {'damaged' if entry.damaged else 'not checked'}: {entry.problem}")
            )
    sound, damaged = sum(not entry.problem for entry in entries), sum(entry.damaged for entry in entries)
    advice = f", {damaged} damaged; `rank0util cache prune` removes those" if damaged else ""
    print(f"{sound} of {_entries(len(entries))} sound{advice}")
    return 1 if damaged else 0


def _prune(directory: Path, args: argparse.Namespace) -> int:
    """remove damaged entries and what killed jobs left behind"""
    kept: list[OwnFile] = []
    unwanted: list[OwnFile] = []
    for entry in inventory.entries(directory, verify=True):
        (unwanted if entry.damaged or entry.age > args.older_than else kept).append(entry)
    unwanted += inventory.past(args.max_size, kept)
    old_memos = [memo for memo in inventory.memos(directory) if memo.age > args.older_than]
    return _remove(directory, [*unwanted, *old_memos], args.dry_run)


def _clear(directory: Path, args: argparse.Namespace) -> int:
    """remove every entry, and nothing that is not the cache's own"""
    return _remove(directory, [*inventory.entries(directory), *inventory.memos(directory)], args.dry_run)


_ACTIONS = {"list": _list, "show": _show, "verify": _verify, "prune": _prune, "clear": _clear}


def _remove(directory: Path, files: Sequence[OwnFile], dry_run: bool) -> int:
    removed, status = [], 0
    items = inventory.unlisted_items(directory, without={file.path for file in files})
    for file in [*files, *items, *inventory.leftovers(directory)]:
        try:
            if not dry_run:
                file.path.unlink(missing_ok=True)
            elif isinstance(file, ListedEntry):
                print(_printable(f"{_id(file)}  {_call(file)}"))
            removed.append(file)
        except OSError as error:
            print(f"rank0util: cannot remove {file.path}: {error.strerror}", file=sys.stderr)
            status = 1
    if not dry_run:
        inventory.remove_empty_folder(directory)
    count = sum(isinstance(file, ListedEntry) for file in removed)
    freed = _in_units(sum(file.status.st_size for file in removed), BYTES)
    print(f"{'would remove' if dry_run else 'removed'} {_entries(count)}, {freed}")
    return status


def _facts(entry: ListedEntry) -> dict[str, Any]:
    return {
        "id": entry.path.name.removesuffix(".r0"),
        "path": str(entry.path),
        "name": str(entry.header["name"]) if "name" in entry.header else None,
        "arguments": _texts(entry, "arguments"),
        "bytes": sum(entry.sizes.values()),
        "age_seconds": entry.age,
        "saves_seconds": _seconds(entry),
        "pickled": entry.pickled_by is not None,
        "problem": entry.problem and str(entry.problem),
    }


# A listed header is unverified, so any field of it may be missing or of the wrong type.


def _seconds(entry: ListedEntry) -> float | None:
    seconds = entry.header.get("seconds")
    return seconds if isinstance(seconds, int | float) and 0 <= seconds < 1e12 else None


def _texts(entry: ListedEntry, field: str) -> dict[str, str]:
    texts = entry.header.get(field)
    return {name: str(text) for name, text in texts.items()} if isinstance(texts, dict) else {}


def _record(entry: ListedEntry) -> tuple[list[str] | None, list[str]]:
    """What its work read, if that is known, and what it wrote."""
    try:
        if "record" in entry.header:
            return Record.from_json(entry.header["record"]).describe()
        old = entry.header["inputs"]  # As release 0.2 stored it.
        paths = (
            zlib.decompress(base64.b64decode(old["files"])).decode(errors="replace").split("\0")
            if old["files"]
            else []
        )
        return Record(dict.fromkeys(paths, ""), rows={Row(*row) for row in old["rows"]}).describe()
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error):
        return None, []


def _id(entry: OwnFile) -> str:
    """With a number, for each further result under one key."""
    return entry.path.name[:_ID_DIGITS] + "".join(Cache.name_of(entry.path).partition("-")[1:])


def _call(entry: ListedEntry) -> str:
    arguments = ", ".join(f"{name}={text}" for name, text in _texts(entry, "arguments").items())
    return f"{entry.header.get('name', '?')}{f'({arguments})' if 'arguments' in entry.header else ''}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count} entries"


def _total(files: Sequence[OwnFile]) -> str:
    sizes = {name: size for file in files for name, size in file.sizes.items()}
    return _in_units(sum(sizes.values()), BYTES)


def _in_units(amount: float | None, units: Mapping[str, int]) -> str:
    if amount is None:
        return "?"
    unit = max((unit for unit in units if units[unit] <= max(amount, 1)), key=units.__getitem__)
    number = amount / units[unit]
    return f"{number:.{0 if number >= 10 or unit == 'B' else 1}f} {unit}"


def _quantity(suffixes: Mapping[str, int], expected: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if (amount := quantity(text, suffixes)) is None:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return amount

    return parse
