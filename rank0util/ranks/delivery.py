"""Moving one result down the tree to every rank."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from rank0util.ranks.shared_buffer import MAP_FROM_BYTES, Handle, SharedBuffer
from rank0util.ranks.tree import Tree

Fetch = Callable[[str], SharedBuffer | None]
"""Looks a digest up in this rank's own cache."""


def broadcast(tree: Tree, peers: list[int], shared: SharedBuffer, metadata: Mapping[str, Any]) -> None:
    """A large buffer is first offered, and sent only to those who can neither map it nor load it."""
    tree.check()
    if len(shared.buffer) < MAP_FROM_BYTES:
        for peer in peers:
            tree.send(peer, {"metadata": metadata}, shared.buffer)
        return
    offer = {
        "metadata": metadata,
        "checksum": shared.checksum,
        "digest": shared.digest,
        "handle": shared.handle(),
    }
    for peer in peers:
        tree.send(peer, offer)
    unserved = []
    for peer in peers:
        if not tree.receive(peer, f"rank {peer} to take the result").fields["served"]:
            tree.send(peer, {}, shared.buffer)
            unserved.append(peer)
    for peer in unserved:
        tree.receive(peer, f"rank {peer} to receive the result")


def receive(tree: Tree, parent: int, fetch: Fetch | None) -> tuple[SharedBuffer, dict[str, Any]]:
    """The other side of `broadcast`."""
    offer, shared = tree.receive(parent, f"rank {tree.source} to look for a cached result")
    if "checksum" not in offer:
        return shared, offer["metadata"]
    found = None
    if offer["handle"] and not tree.place.head:
        found = SharedBuffer.opened(Handle(*offer["handle"]))
    if found is None and offer["digest"] and fetch:
        found = fetch(offer["digest"])
    if found is not None and found.checksum != offer["checksum"]:
        found.close()
        found = None
    tree.send(parent, {"served": found is not None})
    if found is None:
        found = tree.receive(parent, f"rank {parent} to send the result").payload
        tree.send(parent, {})
    return dataclasses.replace(found, digest=offer["digest"]), offer["metadata"]
