"""A value to checksummed bytes and back. The same bytes go to disk, to other ranks and between processes."""

from rank0util.codec.classes import DecodeError, per_class, slots_of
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
)

__all__ = [
    "FORMAT",
    "PYTHON",
    "Buffer",
    "DecodeError",
    "Decoded",
    "Encoded",
    "NewerFormatError",
    "Summary",
    "check",
    "checksum_of",
    "decode",
    "encode",
    "per_class",
    "read_summary",
    "slots_of",
]
