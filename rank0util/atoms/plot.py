"""A report's distributions in one picture. Importing this module needs matplotlib."""

import os

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from matplotlib.ticker import MaxNLocator

from rank0util.atoms.report import DatasetStats, NeighborStats
from rank0util.errors import Rank0Error

_FORMATS = ("png", "pdf", "svg", "jpg", "jpeg", "eps", "tif", "tiff")
_CURVES = 8
"""The most types that get a histogram each; more cannot be told apart."""
_LABELLED_CELLS = 10
"""The most types for which the distances fit into the cells of their table."""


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
    figure = Figure(figsize=(15, 4.2 * rows + 0.4), layout="constrained")
    figure.suptitle(f"{report.frames:,} frames, {report.atoms:,} atoms")
    grid = figure.add_gridspec(rows, 6)
    for row, neighbors in enumerate(report.neighbors):
        _totals(figure.add_subplot(grid[row, :3]), neighbors)
        _per_type(figure.add_subplot(grid[row, 3:]), neighbors, report.atoms_per_type)
    _distances(figure.add_subplot(grid[-1, :2]), max(report.neighbors, key=lambda item: item.cutoff))
    _energies(figure.add_subplot(grid[-1, 2:4]), report)
    _forces(figure.add_subplot(grid[-1, 4:]), report)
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
    axes.legend(curves, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    which = f" (the {_CURVES} commonest of {len(atoms)})" if len(atoms) > _CURVES else ""
    axes.set(title=f"By the neighbors' type{which}", xlabel="neighbors of that type around an atom")


def _count_histogram(axes: Axes, histogram: list[int], *, filled: bool) -> StepPatch:
    first = int(np.flatnonzero(histogram)[0])
    patch = axes.stairs(
        histogram[first:], np.arange(first, len(histogram) + 1) - 0.5, fill=filled, linewidth=1.5
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _count_axis(axes, "atoms")
    return patch


def _distances(axes: Axes, neighbors: NeighborStats) -> None:
    axes.set_title("Closest distance by pair of types")
    if neighbors.min_distance is None:
        return _nothing(axes, "no atom has a neighbor")
    names = [_literal(name) for name in neighbors.min_distance_per_pair]
    table = np.array([list(row.values()) for row in neighbors.min_distance_per_pair.values()], np.float64)
    image = axes.imshow(table, cmap="YlGnBu_r", vmin=0, aspect="auto")
    size = min(10, 230 / len(names))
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
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return _count_axis(axes, "frames")


def _forces(axes: Axes, report: DatasetStats) -> None:
    axes.set_title("Force on an atom")
    if report.forces is None or not report.forces._histogram["counts"]:
        return _nothing(axes, "no frame has forces" if report.forces is None else "every force is zero")
    histogram = report.forces._histogram
    axes.stairs(histogram["counts"], histogram["edges"], fill=True)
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
    return name.replace("$", r"\$")
