"""A script that looks up keys in an LMDB file for its parent, `lmdb_files`. It does not import rank0util.

Each line of input is keys in hexadecimal. Each answer is a signed 8-byte length, -1 for a missing key, and
that many bytes. The first two answers are the number of records and the start of the first one.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than the rest of the start.
if TYPE_CHECKING:
    from typing import Any

PIPE_BYTES = 2**19
"""With small writes, each process would spend its time waiting for the other to be scheduled."""
_MAPPED_BYTES = 16 * 2**20
"""Pages that were read stay resident until the file is closed, so it is reopened after this many bytes."""
_MAPPED_PER_RECORD = 2**16
"""What the kernel maps around a page that is touched."""


def _answer(data: bytes | None) -> bytes:
    return (-1 if data is None else len(data)).to_bytes(8, "little", signed=True) + (data or b"")


def _open(path: str) -> "Any":
    import lmdb

    environment = lmdb.open(path, subdir=False, readonly=True, lock=False)
    needed, size = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"], os.path.getsize(path)
    if size < needed:
        sys.exit(f"it is truncated, to {size:,} bytes of {needed:,}")
    with open(path, "rb") as file:
        file.seek(needed)
        if b"\xde\xc0\xef\xbe" in file.read(32):
            sys.exit("it is several databases end to end. Give them as separate files")
    return environment


def _serve(path: str) -> None:
    environment, mapped = _open(path), 0
    transaction = environment.begin(buffers=True)
    cursor = transaction.cursor()
    with open(sys.stdout.fileno(), "wb", PIPE_BYTES) as out:
        out.write(_answer(b"%d" % environment.stat()["entries"]))
        out.write(_answer(cursor.value()[:32] if cursor.first() else b""))
        out.flush()
        for line in sys.stdin:
            for key in line.split():
                if mapped > _MAPPED_BYTES:
                    environment.close()
                    environment, mapped = _open(path), 0
                    transaction = environment.begin(buffers=True)
                data = transaction.get(bytes.fromhex(key))
                out.write(_answer(data))
                mapped += len(data or b"") + _MAPPED_PER_RECORD
            out.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
