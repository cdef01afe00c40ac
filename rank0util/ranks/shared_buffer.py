"""An encoded value in this process's memory, in a form that the node's other ranks can share.

A large one is a copy-on-write mapping of a file: a cache entry, or a nameless file in memory. Others open it
through /proc while its holder waits for them, so there is no name to leak when a process is killed.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from rank0util.base.files import memory_file
from rank0util.codec import Encoded, checksum_of
from rank0util.ranks.identity import process_table

Buffer = bytearray | memoryview

# A small value is copied, which is faster than mapping it.
MAP_FROM_BYTES = 1 << 20


class Handle(NamedTuple):
    """How another process on this machine opens a file that this one has open."""

    process_table: str
    path: str
    device: int
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> "Handle":
        status = os.fstat(descriptor)
        return cls(process_table(), f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino)

    def is_reachable(self) -> bool:
        """False without /proc, from another container, and once the holder has closed the file."""
        if self.process_table == process_table():
            with contextlib.suppress(OSError):
                status = os.stat(self.path)
                return (status.st_dev, status.st_ino) == (self.device, self.inode)
        return False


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
                shared = cls.mapping(file)
                on_error.pop_all()
                return shared
        return cls(bytearray().join(encoded.pieces()))

    @classmethod
    def filled(cls, size: int, fill: Callable[[Buffer], None]) -> "SharedBuffer":
        """A buffer of `size` bytes, which `fill` writes."""
        if size >= MAP_FROM_BYTES:
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
                file = on_error.enter_context(nameless_file())
                file.truncate(size)
                fill(memoryview(mmap.mmap(file.fileno(), size)))
                shared = cls.mapping(file)
                on_error.pop_all()
                return shared
        fill(buffer := bytearray(size))
        return cls(buffer)

    @classmethod
    def mapping(cls, file: IO[bytes]) -> "SharedBuffer":
        return cls(map_file(file), file)

    @classmethod
    def opened(cls, handle: Handle) -> "SharedBuffer | None":
        if handle.is_reachable():
            with contextlib.suppress(OSError):
                return cls.mapping(open(handle.path, "rb", buffering=0))
        return None

    @property
    def checksum(self) -> str:
        return checksum_of(self.buffer)

    def handle(self) -> Handle | None:
        return None if self.file is None else Handle.of(self.file.fileno())

    def close(self) -> None:
        """The mapping lives on for as long as any array uses it."""
        if self.file is not None:
            self.file.close()


def map_file(file: IO[bytes]) -> memoryview:
    """A copy-on-write mapping of a whole file, which lasts as long as any view of it.

    Python's `mmap` keeps a descriptor open for that long, so a job that keeps many results would run out.
    """
    size = os.fstat(file.fileno()).st_size
    if not hasattr(mmap, "MAP_PRIVATE") or not size:
        file.seek(0)  # Windows cannot replace a file that is mapped.
        return memoryview(bytearray(file.read()))
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*libc.munmap.argtypes, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    return libc


def nameless_file() -> IO[bytes]:
    """In memory where the system can do that. Unlike /dev/shm, it is not limited to a container's 64 MB."""
    with contextlib.suppress(OSError):
        return open(memory_file("rank0util"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
