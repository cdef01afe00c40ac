"""A value to checksummed bytes and back. The same bytes go to disk, to other ranks and between processes."""

from rank0util.codec import faithful, tensors
from rank0util.codec.classes import DecodeError, Home, slots_of
from rank0util.codec.layout import (
    FORMAT,
    PYTHON,
    Body,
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
    summary_of,
    without_collections,
)

__all__ = [
    "FORMAT",
    "PYTHON",
    "Body",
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
    "faithful",
    "read_summary",
    "slots_of",
    "summary_of",
    "tensors",
    "without_collections",
]
