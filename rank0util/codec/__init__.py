"""A value to checksummed bytes and back. The same bytes go to disk, to other ranks and between processes."""

from rank0util.codec import tensors
from rank0util.codec.classes import SCRIPT_NAMES, DecodeError, Home, per_class, slots_of
from rank0util.codec.layout import (
    FORMAT,
    PYTHON,
    Buffer,
    Decoded,
    Encoded,
    NewerFormatError,
    Summary,
    check,
    checksum_of,
    decode,
    encode,
    read_summary,
    without_collections,
)

__all__ = [
    "FORMAT",
    "PYTHON",
    "SCRIPT_NAMES",
    "Buffer",
    "DecodeError",
    "Decoded",
    "Encoded",
    "Home",
    "NewerFormatError",
    "Summary",
    "check",
    "checksum_of",
    "decode",
    "encode",
    "per_class",
    "read_summary",
    "slots_of",
    "tensors",
    "without_collections",
]
