"""Seeing what the work depends on and what it writes: the C hooks, their journal, and the record."""

from rank0util.observe.journal import Journal, hooks_held
from rank0util.observe.record import Present, Record, Row
from rank0util.observe.recorder import Recorder
from rank0util.observe.session import Reporting, Watch, depends_on, watching

__all__ = [
    "Journal",
    "Present",
    "Record",
    "Recorder",
    "Reporting",
    "Row",
    "Watch",
    "depends_on",
    "hooks_held",
    "watching",
]
