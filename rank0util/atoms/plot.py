"""A report's distributions in one picture. Importing this module needs matplotlib."""

import os
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from matplotlib.ticker import MaxNLocator

from rank0util.atoms.report import DatasetStats, NeighborStats
from rank0util.base.errors import Rank0Error
from rank0util.base.text import printable

_FORMATS = ("png", "pdf", "svg", "jpg", "jpeg", "eps", "tif", "tiff")
_CURVES = 8
"""The most types that get a histogram each; more cannot be told apart."""
_LABELLED_CELLS = 10
"""The most types for which the distances fit into the cells of their table."""
_TYPES_IN_A_PANEL = 28
"""With more, that table gets the figure's whole width, so that the names can be read."""


def image_format(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower().lstrip(".")
    if suffix not in _FORMATS:
        raise Rank0Error(f"cannot tell an image format from the name {path}; end it in .png, .pdf or .svg")
    return suffix


def save_plot(report: DatasetStats, path: str) -> None:
    with matplotlib.rc_context({"text.usetex": False, "svg.fonttype": "none", "font.size": 10}):
        draw(report).savefig(path, format=image_format(path), dpi=130)


def draw(report: DatasetStats) -> Figure:
    """A row of neighbor histograms for each cutoff, then closest distances, energies and forces."""
    rows = len(report.neighbors) + 1
    heights = [4.2] * rows + [13.0] * (many := len(report.types) > _TYPES_IN_A_PANEL)
    figure = Figure(figsize=(15, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(f"{report.frames:,} frames, {report.atoms:,} atoms")
    grid = figure.add_gridspec(len(heights), 6, height_ratios=heights)
    for row, neighbors in enumerate(report.neighbors):
        _totals(figure.add_subplot(grid[row, :3]), neighbors)
        _per_type(figure.add_subplot(grid[row, 3:]), neighbors, report.atoms_per_type)
    places = (
        (grid[-1, :], grid[-2, :3], grid[-2, 3:]) if many else (grid[-1, :2], grid[-1, 2:4], grid[-1, 4:])
    )
    distances, energies, forces = map(figure.add_subplot, places)
    _distances(distances, max(report.neighbors, key=lambda item: item.cutoff))
    _energies(energies, report)
    _forces(forces, report)
    return figure


def _totals(axes: Axes, neighbors: NeighborStats) -> None:
    _count_histogram(axes, neighbors.histogram, filled=True)
    axes.axvline(neighbors.mean or 0, color="black", linestyle="--", linewidth=1)
    title = f"Neighbors within {neighbors.cutoff:g}: mean {neighbors.mean:.1f}, at most {neighbors.max_total}"
    axes.set(title=title, xlabel="neighbors of an atom")


def _per_type(axes: Axes, neighbors: NeighborStats, atoms: dict[str, int]) -> None:
    commonest = sorted(atoms, key=lambda name: -atoms[name])[:_CURVES]
    names = [name for name in atoms if name in commonest and atoms[name]]
    curves = [_count_histogram(axes, neighbors.histogram_per_type[name], filled=False) for name in names]
    labels = [f"{_literal(name)}, at most {neighbors.max_per_type[name]}" for name in names]
    legend = axes.legend(curves, [""] * len(curves), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # Before 3.10, matplotlib drops a given label that starts with "_".
    which = f" (the {_CURVES} commonest of {len(atoms)})" if len(atoms) > _CURVES else ""
    axes.set(title=f"By the neighbors' type{which}", xlabel="neighbors of that type around an atom")


def _count_histogram(axes: Axes, histogram: list[int], *, filled: bool) -> StepPatch:
    first, end = int(np.flatnonzero(histogram)[0]), _end_of_bulk(histogram)
    patch = axes.stairs(histogram[first:end], np.arange(first, end + 1) - 0.5, fill=filled, linewidth=1.5)
    if filled:
        _left_out(axes, sum(histogram[end:]), "atoms with more")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _count_axis(axes, "atoms")
    return patch


def _end_of_bulk(counts: Sequence[float]) -> int:
    """Where to cut a histogram whose last twentieth lies beyond a gap that is longer than all before it."""
    filled, total = np.flatnonzero(counts), np.cumsum(counts)
    wide = np.diff(filled) > np.maximum(filled[:-1] - filled[0], 10)
    cuts = filled[:-1][wide & (total[filled[:-1]] >= 0.95 * total[-1])]
    return int(cuts[0]) + 1 if len(cuts) else len(counts)


def _left_out(axes: Axes, count: float, what: str) -> None:
    if count:
        axes.annotate(
            f"not shown: {what} ({count:,})",
            (1, 0.99),
            xycoords="axes fraction",
            ha="right",
            va="top",
            color="firebrick",
        )
        axes.margins(y=0.12)


def _distances(axes: Axes, neighbors: NeighborStats) -> None:
    axes.set_title("Closest distance by pair of types")
    if neighbors.min_distance is None:
        return _nothing(axes, "no atom has a neighbor")
    names = [_literal(name) for name in neighbors.min_distance_per_pair]
    table = np.array([list(row.values()) for row in neighbors.min_distance_per_pair.values()], np.float64)
    image = axes.imshow(table, cmap="YlGnBu_r", vmin=0, aspect="auto")
    size = min(10, (800 if len(names) > _TYPES_IN_A_PANEL else 230) / len(names))
    axes.set_xticks(range(len(names)), names, fontsize=size, rotation=90 * (len(names) > _LABELLED_CELLS))
    axes.set_yticks(range(len(names)), names, fontsize=size)
    if len(names) > _LABELLED_CELLS:
        axes.figure.colorbar(image, ax=axes, label="white: never neighbors")
        return None
    for (row, column), distance in np.ndenumerate(table):
        color = "white" if distance < 0.45 * np.nanmax(table) else "black"
        text = "none" if np.isnan(distance) else f"{distance:.2f}"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=min(11, 80 / len(names)))
    return None


def _energies(axes: Axes, report: DatasetStats) -> None:
    axes.set_title("Energy per atom, less the reference energies")
    if report.energy is None:
        return _nothing(axes, "no frame has an energy")
    histogram = report.energy._histogram
    axes.stairs(histogram["counts"], histogram["edges"], fill=True)
    axes.set_xlabel(f"energy per atom (RMS {report.energy.residual_rms:.3g})")
    _left_out(axes, report.energy.frames - sum(histogram["counts"]), "frames far from the fit")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return _count_axis(axes, "frames")


def _forces(axes: Axes, report: DatasetStats) -> None:
    axes.set_title("Force on an atom")
    if report.forces is None or not report.forces._histogram["counts"]:
        return _nothing(axes, "no frame has forces" if report.forces is None else "every force is zero")
    counts, edges = report.forces._histogram["counts"], report.forces._histogram["edges"]
    end = _end_of_bulk(counts)
    axes.stairs(counts[:end], edges[: end + 1], fill=True)
    _left_out(axes, sum(counts[end:]), "larger forces")
    axes.set(xscale="log", xlabel=f"magnitude, where not zero (RMS of components {report.forces.rms:.3g})")
    return _count_axis(axes, "atoms")


def _count_axis(axes: Axes, what: str) -> None:
    """Logarithmic, since the rare cases in the tails are the ones to see."""
    axes.set(yscale="log", ylabel=what)
    axes.set_ylim(bottom=0.5, auto=None)
    axes.spines[["top", "right"]].set_visible(False)


def _nothing(axes: Axes, reason: str) -> None:
    axes.text(0.5, 0.5, reason, ha="center", va="center", color="gray", transform=axes.transAxes)
    axes.set_axis_off()


def _literal(name: str) -> str:
    """Keep a $ in a type name from starting mathematics."""
    return printable(name).replace("$", r"\$")
