"""`on_rank0`, and the two internal ways in which the rest of the package uses its machinery."""

from rank0util.call.decorators import on_rank0
from rank0util.call.pipeline import Outcome, call_once
from rank0util.call.spread import spread

__all__ = ["Outcome", "call_once", "on_rank0", "spread"]
