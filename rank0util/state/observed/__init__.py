"""Observed inputs: what the work reads on a miss is recorded in its entry, and checked before a hit."""

from rank0util.state.observed.events import Observer, journals
from rank0util.state.observed.readers import depends_on, observing, ready_to_observe, reporting_to
from rank0util.state.observed.record import Record, Scope, note_untouched

__all__ = [
    "Observer",
    "Record",
    "Scope",
    "depends_on",
    "journals",
    "note_untouched",
    "observing",
    "ready_to_observe",
    "reporting_to",
]
