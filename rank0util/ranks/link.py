"""A link: a private Gloo group of two ranks that carries messages, and whose end tells of a death.

One thread sends and one receives, so the caller's thread never blocks inside Gloo, where Ctrl-C is not
heard. Nothing is sent to show that a rank is alive: the kernel closes a dead rank's socket, while a live
rank that holds the GIL for an hour keeps it open.
"""

import contextlib
import json
import os
import queue
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rank0util.ranks.failure import Failure
from rank0util.ranks.rendezvous import Rendezvous
from rank0util.ranks.shared_buffer import Buffer, SharedBuffer
from rank0util.ranks.sockets import outward_address
from rank0util.ranks.waiting import STEP_TIMEOUT

_FOREVER = timedelta(days=3650)
_SECONDS_TO_CLOSE = 5.0
_CHUNK_BYTES = 64 << 20
_PACKET_BYTES = 1024
_LENGTHS = struct.Struct("<QQ")
_MESSAGES, _RECEIPTS, _NEVER_SENT = range(3)


class Message(NamedTuple):
    fields: dict[str, Any]
    payload: SharedBuffer


class _Outgoing(NamedTuple):
    fields: Mapping[str, Any]
    payload: Buffer
    sent: threading.Event


def gloo_options(one_machine: bool, store_host: str | None) -> Any:
    """Options that all of one rank's links share, and with them one listening socket and its thread."""
    gloo: Any = dist.ProcessGroupGloo
    # With TORCH_GLOO_LAZY_INIT=1 a link would connect at its first message, when the store is closed.
    eager = {"lazy_init": False} if "lazy_init" in (gloo.create_device.__doc__ or "") else {}
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        device = gloo.create_device(interface=interface, **eager)
    elif address := "127.0.0.1" if one_machine else outward_address(store_host):
        device = gloo.create_device(hostname=address, **eager)
    else:
        device = gloo.create_default_device(**eager)
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, timedelta(seconds=STEP_TIMEOUT)
    return options


class Handshake(dist.Store):  # type: ignore[name-defined, misc]
    """The store that Gloo sees while a link connects. It notes the keys to delete afterwards."""

    def __init__(self, rendezvous: Rendezvous, child: int) -> None:
        super().__init__()
        self.written: dict[str, bytes] = {}
        self._rendezvous = rendezvous
        self._prefix = f"{rendezvous.token}/link/{child}/"
        self._read: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self.written[self._prefix + key] = self._read[key] = bytes(value)
        self._rendezvous.store.write(self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        if key not in self._read:
            value = self._rendezvous.poll(
                lambda: self._rendezvous.store.read(self._prefix + key), STEP_TIMEOUT
            )
            if value is None:
                raise TimeoutError("it posted no address")
            self._read[key] = value
        return self._read[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class Link:
    """One end of a link. Making it blocks in C until the peer makes the other."""

    def __init__(self, handshake: Handshake, options: Any, *, is_parent: bool) -> None:
        self.handshake = handshake
        self._peer = int(is_parent)
        self._group: Any = dist.ProcessGroupGloo(handshake, 1 - self._peer, 2, options)
        self._outbox: queue.SimpleQueue[_Outgoing | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._receipt: Any = None
        self.ended = threading.Event()

    def start(self, on_message: Callable[[Message | None], None]) -> None:
        """`on_message` is called for each message, then once with None, from the receiving thread."""
        for target, arguments in ((self._keep_sending, ()), (self._keep_receiving, (on_message,))):
            thread = threading.Thread(target=target, args=arguments, name="rank0util-link", daemon=True)
            thread.start()
            self._threads.append(thread)

    def send(self, fields: Mapping[str, Any], payload: Buffer | None = None) -> threading.Event:
        """Queue a message. The event is set once it has left, or the link has broken."""
        outgoing = _Outgoing(fields, bytearray() if payload is None else payload, threading.Event())
        self._outbox.put(outgoing)
        return outgoing.sent

    def say_goodbye(self, failure: Failure | None) -> None:
        """Ask the peer to cut the link. Cutting it from here could discard what the peer has yet to read."""
        self.send({"goodbye": failure})

    def close(self) -> None:
        if not self.ended.is_set():
            self._cut()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(_SECONDS_TO_CLOSE)
        self._receipt = self._group = None

    def _cut(self) -> None:
        # Gloo cannot cancel an operation, but a wait that times out closes the socket and fails all others.
        with contextlib.suppress(RuntimeError):
            self._group.recv([_byte()], self._peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def _keep_sending(self) -> None:
        while (outgoing := self._outbox.get()) is not None:
            text = bytearray(json.dumps(outgoing.fields).encode())
            lengths = bytearray(_LENGTHS.pack(len(text), len(outgoing.payload)))
            # A broken link is reported by the receiving thread.
            with contextlib.suppress(RuntimeError):
                for buffer in (lengths, text, outgoing.payload):
                    self._write(buffer)
            outgoing.sent.set()

    def _keep_receiving(self, on_message: Callable[[Message | None], None]) -> None:
        try:
            while "goodbye" not in (message := self._receive()).fields:
                on_message(message)
            on_message(message)
        except RuntimeError:
            pass
        finally:
            on_message(None)
            self._cut()
            self.ended.set()

    def _receive(self) -> Message:
        self._read(lengths := bytearray(_LENGTHS.size))
        text_length, payload_length = _LENGTHS.unpack(lengths)
        self._read(text := bytearray(text_length))
        return Message(json.loads(text), SharedBuffer.filled(payload_length, self._read))

    def _write(self, buffer: Buffer) -> None:
        for pieces in _chunks(buffer):
            works = [self._group.send([piece], self._peer, _MESSAGES) for piece in pieces]
            if len(pieces) > 1:
                self._group.recv([_byte()], self._peer, _RECEIPTS).wait(_FOREVER)
            for work in works:
                work.wait(_FOREVER)

    def _read(self, buffer: Buffer) -> None:
        for pieces in _chunks(buffer):
            for work in reversed([self._group.recv([piece], self._peer, _MESSAGES) for piece in pieces]):
                work.wait(_FOREVER)
            if len(pieces) > 1:
                # Not waited for, since it may queue behind a chunk of ours. It is lost unless it is held.
                self._receipt = self._group.send([_byte()], self._peer, _RECEIPTS)


def _chunks(buffer: Buffer) -> Iterator[list[torch.Tensor]]:
    """Each chunk of `buffer`, followed by one more byte unless it fits in a packet.

    When a socket closes, Gloo fails the operations that have not begun, but one that is half done waits for
    ever. So the reader first waits for that last byte, and the writer for the reader's receipt.
    """
    for start in range(0, len(buffer), _CHUNK_BYTES):
        chunk = torch.frombuffer(buffer, dtype=torch.uint8)[start : start + _CHUNK_BYTES]
        yield [chunk] if len(buffer) <= _PACKET_BYTES else [chunk, _byte()]


def _byte() -> torch.Tensor:
    return torch.frombuffer(bytearray(1), dtype=torch.uint8)
