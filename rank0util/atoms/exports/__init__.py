"""A report in the form that one trainer reads, and how to pass it. See `docs/trainers.md`."""

from rank0util.atoms.exports.figures import Figures
from rank0util.atoms.exports.trainers import WRITERS, Export
from rank0util.atoms.report import DatasetStats
from rank0util.base.errors import DatasetError

__all__ = ["TRAINERS", "Export", "export"]

TRAINERS = tuple(WRITERS)


def export(report: DatasetStats, trainer: str, path: str | None) -> Export:
    """`report` for `trainer`. The instructions refer to `path`, where the caller saves the text, if anywhere.

    Raises DatasetError if the report lacks something that the trainer needs.
    """
    if trainer not in WRITERS:
        raise DatasetError(f"there is no export for {trainer!r}; choose one of {', '.join(TRAINERS)}")
    figures = Figures(report, trainer)
    written = WRITERS[trainer](figures, path)
    keys = f"These figures take the {' and the '.join(figures.keys)}.\n" if figures.keys else ""
    warnings = "".join(f"Warning: {text}.\n" for text in figures.warnings)
    return Export(written.text, written.instructions + keys + warnings)
