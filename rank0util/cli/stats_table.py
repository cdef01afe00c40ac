"""A report's JSON form, laid out for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from rank0util.base.text import printable
from rank0util.cli.columns import aligned

_SHOWN = 5
"""Findings of each sort. The JSON lists more."""
_FEW_TYPES = 20
"""With more, only the largest cutoff gets a row for each type, and the labels go in the same rows."""
_Data = dict[str, Any]


def stats_table(data: _Data) -> str:
    data = _printable(data)
    source = "cache hit" if data["cached"] else "computed"
    totals = (
        _counted(data["frames"], "frame"),
        _counted(data["atoms"], "atom"),
        _counted(len(data["types"]), "type"),
    )
    sections = [
        [f"{', '.join(totals)} ({source})"],
        *(_neighbors(item, data) for item in data["neighbors"]),
        _labels(data),
        _findings("Problems", data["problems"], data["problem_count"]),
        _findings("Outliers", data["outliers"], data["outlier_count"]),
        _listed("Frames without labels", [_unlabelled(run) for run in data["unlabelled"]]),
        _listed("Notes", data["notes"], shown=len(data["notes"])),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value


def _neighbors(item: _Data, data: _Data) -> Iterator[str]:
    yield f"Neighbors within {item['cutoff']:g}"
    many, largest = len(data["types"]) > _FEW_TYPES, max(data["neighbors"], key=lambda other: other["cutoff"])
    labels = _label_columns(data) if many and item is largest else {}
    rows = [["type", "atoms", "mean neighbors", "max of this type", "closest", *labels]]
    for name in data["types"] if item is largest or not many else ():
        distances = [d for d in item["min_distance_per_pair"][name].values() if d is not None]
        rows.append(
            [
                name,
                f"{data['atoms_per_type'][name]:,}",
                _number(item["mean_per_type"][name], ".2f"),
                str(item["max_per_type"][name]),
                _number(min(distances, default=None), ".6f"),
                *(_number(values.get(name), ".6f") for values in labels.values()),
            ]
        )
    mean, least = _number(item["mean"], ".2f"), _number(item["min_distance"], ".6f")
    rows.append(["all", f"{data['atoms']:,}", mean, str(item["max_total"]), least, *[""] * len(labels)])
    yield from _columns(rows)
    if pair := item["closest"]:
        atoms = " and ".join(
            f"{atom} ({name})" for atom, name in zip(pair["atoms"], pair["types"], strict=True)
        )
        yield f"  Minimum distance {least}: atoms {atoms} in {_place(pair)}"
    most = _counted(data["max_frame_atoms"], "atom"), _counted(item["max_frame_edges"], "edge")
    yield f"  Most in one frame: {', '.join(most)}"
    if alone := item["histogram"][0]:
        rest = f"; the others have {item['mean_nonisolated']:.2f} on average" if pair else ""
        yield f"  Atoms with no neighbor: {alone:,}{rest}"
    for limit in item.get("truncated", ()):
        which = "in all" if limit["type"] is None else f"for {limit['type']}"
        yield f"  sel {limit['sel']} {which} truncates {100 * limit['share']:.3g}% of atoms"


def _label_columns(data: _Data) -> dict[str, _Data]:
    energy, forces, columns = data["energy"], data["forces"], {}
    if energy:
        columns["reference energy"] = energy["reference"]
        if energy["isolated"]:
            columns["isolated atom"] = energy["isolated"]["reference"]
    if forces:
        columns["force RMS"] = forces["rms_per_type"]
    return columns


def _labels(data: _Data) -> Iterator[str]:
    energy, forces, columns = data["energy"], data["forces"], _label_columns(data)
    if any(data[label] for label in ("energy", "forces", "stress", "virial")):
        yield "Labels"
    if columns and len(data["types"]) <= _FEW_TYPES:
        rows = [
            [name, *(_number(values.get(name), ".6f") for values in columns.values())]
            for name in data["types"]
        ]
        yield from _columns([["type", *columns], *rows])
    if energy:
        mean, std, residual = (
            _number(energy[key], form)
            for key, form in (("per_atom_mean", ".6f"), ("per_atom_std", ".6g"), ("residual_rms", ".6g"))
        )
        yield f"  Energy per atom: mean {mean}, standard deviation {std} ({_coverage(energy)})"
        yield f"  Left by the reference energies: {residual} per atom (RMS)"
    for label, title in ("forces", "Force"), ("stress", "Stress"), ("virial", "Virial"):
        if section := data[label]:
            yield f"  {title} RMS: {_number(section['rms'], '.6f')} ({_coverage(section)})"
    for label, section in ("energy", energy), ("forces", forces):
        if section and section["key"]:
            rivals = f"; not from {', '.join(section['rival_keys'])} (see --{label}-key)" * bool(
                section["rival_keys"]
            )
            yield from _wrapped(f"{label.capitalize()} read from the key {section['key']}{rivals}")
    if energy and energy["undetermined"]:
        text = (
            f"The data cannot determine the reference energies of {', '.join(energy['undetermined'])} "
            f"(rank {energy['rank']} for {_counted(len(data['types']), 'type')}). The values above are the "
            "smallest that fit, and hold for these compositions only."
        )
        yield from _wrapped(text)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _findings(title: str, findings: list[_Data], count: int) -> Iterator[str]:
    # Show the worst of every kind, and not only of the first.
    places = dict.fromkeys((item["kind"] for item in findings), 0)
    ranked = []
    for item in findings:
        places[item["kind"]] += 1
        ranked.append((places[item["kind"]], f"{_place(item)}: {item['message']}"))
    lines = [line for _, line in sorted(ranked, key=lambda pair: pair[0])]
    return _listed(f"{title} ({count:,})", lines, count)


def _listed(title: str, lines: Sequence[str], count: int = 0, shown: int = _SHOWN) -> Iterator[str]:
    if lines:
        yield title
        yield from (f"  {line}" for line in lines[:shown])
        if (more := max(count, len(lines)) - shown) > 0:
            yield f"  and {more:,} more; see --json"


def _unlabelled(run: _Data) -> str:
    frames = (
        f"frame {run['first']}" if run["first"] == run["last"] else f"frames {run['first']} to {run['last']}"
    )
    return f"{run['file']}, {frames}: no {run['label']}"


def _coverage(section: _Data) -> str:
    return _counted(section["frames"], "frame") + (
        f"; {section['missing']:,} without" * bool(section["missing"])
    )


def _place(item: _Data) -> str:
    return f"{item['file']}, frame {item['frame']}"


def _columns(rows: list[list[str]]) -> Iterator[str]:
    return (f"  {line}" for line in aligned(rows, "<".ljust(len(rows[0]), ">")).splitlines())


def _number(value: float | None, form: str) -> str:
    """One wild label must not make a column forty digits wide."""
    return "-" if value is None else format(value, form if abs(value) < 1e8 else ".4g")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
