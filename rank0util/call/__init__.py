"""`on_rank0` and `on_shards`, and the one pipeline that runs their calls and the package's own."""

from rank0util.call.decorators import Definition, definition_of, on_rank0, on_shards
from rank0util.call.loaders import unsharded
from rank0util.call.options import Options
from rank0util.call.pipeline import Call, Outcome
from rank0util.call.shards import ShardedCall

__all__ = [
    "Call",
    "Definition",
    "Options",
    "Outcome",
    "ShardedCall",
    "definition_of",
    "on_rank0",
    "on_shards",
    "unsharded",
]
