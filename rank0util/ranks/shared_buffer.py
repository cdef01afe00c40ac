"""An encoded value in this process's memory, in a form that the node's other ranks can share.

A large one is a copy-on-write mapping of a file: a cache entry, or a nameless file in memory. Others open it
through /proc while its holder waits for them, so there is no name to leak when a process is killed.
"""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, NamedTuple

from rank0util.codec import Encoded, checksum_of
from rank0util.ranks.identity import process_table

Buffer = bytearray | mmap.mmap

# A mapping holds a file descriptor for as long as the value lives, so a small value is copied instead.
MAP_FROM_BYTES = 1 << 20


class Handle(NamedTuple):
    """How another process on this machine opens a parcel's file."""

    process_table: str
    path: str
    device: int
    inode: int


@dataclass(frozen=True)
class SharedBuffer:
    """`digest` is set if the cache holds the same bytes."""

    buffer: Buffer
    file: IO[bytes] | None = None
    digest: str | None = None

    @classmethod
    def of(cls, encoded: Encoded) -> "SharedBuffer":
        if encoded.nbytes >= MAP_FROM_BYTES:
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
                file = on_error.enter_context(nameless_file())
                encoded.write_to(file)
                parcel = cls.mapping(file)
                on_error.pop_all()
                return parcel
        return cls(bytearray().join(encoded.pieces()))

    @classmethod
    def filled(cls, size: int, fill: Callable[[Buffer], None]) -> "SharedBuffer":
        """A parcel of `size` bytes, which `fill` writes."""
        if size >= MAP_FROM_BYTES:
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
                file = on_error.enter_context(nameless_file())
                file.truncate(size)
                fill(mmap.mmap(file.fileno(), size))
                parcel = cls.mapping(file)
                on_error.pop_all()
                return parcel
        fill(buffer := bytearray(size))
        return cls(buffer)

    @classmethod
    def mapping(cls, file: IO[bytes]) -> "SharedBuffer":
        return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), file)

    @classmethod
    def opened(cls, handle: Handle) -> "SharedBuffer | None":
        """None where the file cannot be reached: without /proc, or from another container."""
        if handle.process_table == process_table():
            with contextlib.suppress(OSError):
                status = os.stat(handle.path)
                if (status.st_dev, status.st_ino) == (handle.device, handle.inode):
                    return cls.mapping(open(handle.path, "rb", buffering=0))
        return None

    @property
    def checksum(self) -> str:
        return checksum_of(self.buffer)

    def handle(self) -> Handle | None:
        if self.file is None:
            return None
        status = os.fstat(self.file.fileno())
        path = f"/proc/{os.getpid()}/fd/{self.file.fileno()}"
        return Handle(process_table(), path, status.st_dev, status.st_ino)

    def close(self) -> None:
        """The mapping lives on for as long as any array uses it."""
        if self.file is not None:
            self.file.close()


def nameless_file() -> IO[bytes]:
    """In memory where the system can do that. Unlike /dev/shm, it is not limited to a container's 64 MB."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return open(os.memfd_create("rank0util"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
