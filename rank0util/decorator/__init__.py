"""`on_rank0`, and the two internal ways in which the rest of the package uses its machinery."""

from rank0util.decorator.call import Outcome, call_once
from rank0util.decorator.spread import spread
from rank0util.decorator.wrapper import on_rank0

__all__ = ["Outcome", "call_once", "on_rank0", "spread"]
