"""A call's steps for a dataset: write a generator's items, join those of shards, and share the files."""

import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rank0util.base.context import unobserved
from rank0util.base.errors import DatasetError
from rank0util.base.progress import Progress
from rank0util.cache.item_files import FileRef, listed
from rank0util.dataset.files import ItemFile
from rank0util.dataset.parts import Items, packed, write_items
from rank0util.dataset.staging import FileWriter, Staging
from rank0util.dataset.transfer import receive_files, send_files
from rank0util.ranks import Coordinator


def header_of(value: Any, objects: Iterable[Any], staging: Staging) -> dict[str, Any]:
    """What an entry's header says of the items in its `value`, which holds `objects`."""
    refs = [staging.kept(each) for each in objects if type(each) is ItemFile]
    if isinstance(value, Items):
        length = sum(part.length for part in value.parts)
        return {"items": list(dict.fromkeys([*value.files(), *refs])), "length": length}
    return {"items": list(dict.fromkeys(refs))} if refs else {}


def dataset_of(items: Items, metadata: Mapping[str, Any] | None = None) -> Any:
    """Its files must be held."""
    from rank0util.dataset.shared import SharedDataset

    return SharedDataset(items.parts)


def consumed(value: Any, staging: Staging, title: str, *, alone: bool = True, is_own: bool = True) -> Any:
    """The `Items` of a generator, and any other value as it is. Work that is not `alone` shows no bar.

    Our own generators keep to the threads that they were given.
    """
    if not isinstance(value, types.GeneratorType):
        return value
    with unobserved():
        progress = Progress(title, None, "items", doing="building", beside_others=not alone)
    return write_items(value, FileWriter(staging, write_behind=not is_own), progress)


def joined(results: Sequence[Any], staging: Staging, title: str) -> Items:
    """The items of all shards, in order."""
    parts = []
    for number, result in enumerate(results):
        if not isinstance(result, Items):
            raise TypeError(
                f"{title}: some shards gave a generator, but shard {number} a {type(result).__name__}"
            )
        parts += result.parts
    return Items(packed(parts, staging))


class CallFiles:
    """The files of items that one rank holds open for a call, until its datasets have them."""

    def __init__(self, cache: Path | None, title: str) -> None:
        self.staging = Staging.new(cache)
        self._title = title
        self._held: dict[FileRef, ItemFile] = {}

    def hold(self, header: Mapping[str, Any]) -> None:
        """Open an entry's files, so that no `prune` can take them. Raises `DatasetError` if one is gone."""
        self._held |= {ref: self.staging.open(ref) for ref in listed(header)}

    def expect(self, header: Mapping[str, Any]) -> bool:
        """Prepare to decode a shard's result, and say if that can be done.

        A generator's files may be too many to open before they are joined. Any other value needs its own.
        """
        try:
            if "length" not in header:
                self.hold(header)
            elif any(folder.is_dir() for folder in self.staging.folders):
                self.staging.folder()  # The worker that marked it as in use may end before this rank does.
        except DatasetError:
            return False
        return True

    def send(self, coordinator: Coordinator, header: Mapping[str, Any]) -> None:
        """After the entry's value has been shared."""
        if (refs := listed(header)) and (links := coordinator.links()):
            send_files(*links, [self._held[ref] for ref in refs], self._title)

    def receive(self, coordinator: Coordinator, header: Mapping[str, Any]) -> None:
        if (refs := listed(header)) and (links := coordinator.links()):
            self._held |= zip(refs, receive_files(links[0], refs, self.staging, self._title), strict=True)

    def close(self) -> None:
        self._held.clear()
        self.staging.remove()
