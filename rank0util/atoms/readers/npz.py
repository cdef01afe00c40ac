"""The members of an npz archive, decompressed only as far as they are read."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from rank0util.atoms.readers.bounds import MAX_RECORD_BYTES, check_expansion
from rank0util.atoms.readers.npy import LargeFile, Sliceable, read_header
from rank0util.atoms.readers.sources import Source
from rank0util.base.errors import DatasetError
from rank0util.scan.npy import HEAD_BYTES, NpyArray, check_archive


class Archive:
    def __init__(self, file: zipfile.ZipFile, source: Source, streams: ExitStack) -> None:
        self._file = file
        self._source = source
        self._streams = streams
        self.keys = [member[:-4] for member in file.namelist() if member.endswith(".npy")]
        if any(member.endswith("/data.pkl") for member in file.namelist()):
            raise DatasetError(
                f"{source.name} was written by torch.save, so it is a pickle, which is never loaded. "
                "Load the dataset in Python, and pass it to dataset_stats"
            )
        if len(set(self.keys)) < len(self.keys):
            raise DatasetError(f"{source.name} has two arrays of one name")

    @property
    def is_uncompressed(self) -> bool:
        return all(member.compress_type == zipfile.ZIP_STORED for member in self._file.infolist())

    def array(self, key: str, kinds: str = "fiu") -> Sliceable:
        where = f"{self._source.name}: {key}"
        member = self._file.getinfo(f"{key}.npy")
        check_expansion(member.file_size, member.compress_size, where)
        stream = self._streams.enter_context(self._file.open(member))
        head = stream.read(HEAD_BYTES)
        header = read_header(head, where, kinds)
        header.check_size(member.file_size, where)
        if len(head) == header.end:
            return header.whole(head)
        if self._source.part is not None:  # zipfile seeks by reading all that it passes.
            path, start = self._source.files[0], _data_offset(self._source.files[0], member)
            return LargeFile(path, replace(header, start=start + header.start))
        if not header.fortran:
            return NpyArray(stream, header)
        if header.end > MAX_RECORD_BYTES:
            raise DatasetError(
                f"{where} is in Fortran order, so it cannot be streamed, and it is past the limit of "
                f"{MAX_RECORD_BYTES:,} bytes. Save np.ascontiguousarray of it"
            )
        return header.whole(head + stream.read())


@contextmanager
def open_npz(source: Source) -> Iterator[Archive]:
    with zipfile.ZipFile(source.files[0]) as file, ExitStack() as streams:
        check_archive(file)
        yield Archive(file, source, streams)


def _data_offset(path: str, member: zipfile.ZipInfo) -> int:
    """A member's data follows a 30-byte header, which ends with the lengths of two more fields."""
    with open(path, "rb") as file:
        file.seek(member.header_offset)
        return member.header_offset + 30 + int(sum(struct.unpack("<26xHH", file.read(30))))
