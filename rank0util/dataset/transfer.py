"""Files of items between ranks: in to the first rank as shards finish, and out from it to every node.

Bytes travel only where a file cannot be opened or moved, in blocks that are each confirmed.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rank0util.base.errors import DatasetError
from rank0util.base.log import logger
from rank0util.base.progress import Progress
from rank0util.cache.item_files import FileRef
from rank0util.dataset.files import BLOCK_BYTES, ItemFile
from rank0util.dataset.staging import FileWriter, Staging
from rank0util.ranks import Handle, Tree


def send_files(tree: Tree, peers: Sequence[int], files: Sequence[ItemFile], title: str) -> None:
    """Returns once each of `peers` has all the files open."""
    offer = {"handles": [file.handle() for file in files]}
    for peer in peers:
        tree.send(peer, offer)
    lacking = {
        peer: set(tree.receive(peer, f"rank {peer} to open the dataset").fields["lacks"]) for peer in peers
    }
    wanted = sorted(set().union(*lacking.values()))
    if not wanted:
        return
    mebibytes = sum(files[number].ref.size for number in wanted) >> 20
    logger.info("%s: sending %s MiB of items to ranks that cannot open them", title, f"{mebibytes:,}")
    with contextlib.closing(Progress(title, mebibytes, "MiB", doing="sending")) as progress:
        for number in wanted:
            receivers = [peer for peer in peers if number in lacking[peer]]
            for block in map(bytearray, files[number].blocks()):
                for peer in receivers:
                    tree.send(peer, {}, block)
                for peer in receivers:
                    tree.receive(peer, f"rank {peer} to receive the dataset")
                progress.advance(len(block) >> 20)


def receive_files(tree: Tree, refs: Sequence[FileRef], staging: Staging, title: str) -> list[ItemFile]:
    """The other side of `send_files`. The files are passed on to the ranks below this one."""
    parent = tree.place.parent
    assert parent is not None
    waiting_for = f"rank {parent} to send the dataset"

    def blocks(size: int) -> Iterator[Any]:
        for _ in range(0, size, BLOCK_BYTES):
            with contextlib.closing(tree.receive(parent, waiting_for).payload) as payload:
                yield payload.buffer
            tree.send(parent, {})

    found = [
        ItemFile.found(ref, staging.places(ref))
        or (None if tree.place.head else ItemFile.held_by(ref, Handle(*handle)))
        for ref, handle in zip(refs, tree.receive(parent, waiting_for).fields["handles"], strict=True)
    ]
    tree.send(parent, {"lacks": [number for number, file in enumerate(found) if file is None]})
    files = [file or _local_copy(ref, blocks(ref.size)) for ref, file in zip(refs, found, strict=True)]
    send_files(tree, tree.place.children, files, title)
    return files


def _local_copy(ref: FileRef, blocks: Iterable[Any]) -> ItemFile:
    """It has no name, and so goes with the last process that reads it."""
    try:
        with tempfile.TemporaryFile() as copy:
            for block in blocks:
                copy.write(block)
                copy.flush()
            return ItemFile(ref, os.dup(copy.fileno()))
    except OSError as error:
        raise DatasetError(
            f"cannot keep this node's copy of the dataset in {tempfile.tempdir}: {error.strerror}. "
            "Set TMPDIR to a folder with more room, or use a cache that all nodes share."
        ) from error


def hand_in(staging: Staging, ask: Callable[..., Any]) -> None:
    """Give the first rank the files that this rank has finished. `ask` calls its `Intake.answer`."""
    for path in staging.finished():
        if not ask(str(path), None):
            with open(path, "rb") as file:
                while block := file.read(BLOCK_BYTES):
                    ask(str(path), block)
            ask(str(path), b"")
        path.unlink(missing_ok=True)


class Intake(contextlib.ExitStack):
    """On the first rank: takes other ranks' files into its own staging folder."""

    def __init__(self, staging: Staging) -> None:
        super().__init__()
        self._staging = staging
        self._writers: dict[str, FileWriter] = {}

    def answer(self, path: str, block: bytes | None) -> bool:
        """Without a `block`: try to move the file here. Otherwise add the block; an empty one is the last."""
        name = Path(path).name
        if block is None:
            target = self._staging.folder() / name
            with contextlib.suppress(OSError):
                os.replace(path, target)
            return target.exists()
        if path not in self._writers:
            self._writers[path] = self.enter_context(FileWriter(self._staging))
        self._writers[path].write(block)
        if not block:
            self._writers.pop(path).finish(name)
        return True
