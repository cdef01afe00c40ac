"""Care of the sockets that Gloo opens for us, so that a rank's death is always seen.

A child process would keep them open after its parent died, and a machine that loses power closes nothing.
"""

import contextlib
import ipaddress
import os
import socket
import stat
from collections.abc import Iterable, Iterator

from rank0util.base.context import after_fork

# A silent peer is given up after 30 + 6 × 10 seconds. Its kernel answers, however busy the process is.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}

_guarded: dict[int, int] = {}


@contextlib.contextmanager
def guard_new_sockets() -> Iterator[None]:
    """Sockets opened in this block get keep-alive probes, and are closed in any child started later."""
    before = _open_sockets()
    try:
        yield
    finally:
        _guard(_open_sockets().items() - before.items())


def _guard(sockets: Iterable[tuple[int, int]]) -> None:
    for descriptor, inode in sockets:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as view:
            if view.family in (socket.AF_INET, socket.AF_INET6) and view.type == socket.SOCK_STREAM:
                _guarded[descriptor] = inode
                os.set_inheritable(descriptor, False)  # os.system runs no fork handler.
                view.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    if hasattr(socket, option):
                        view.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def release_sockets() -> None:
    _guarded.clear()


def outward_address(store_host: str | None) -> str | None:
    """An address of this machine that other machines can reach.

    Gloo would take whatever the host name resolves to, which on Debian and in containers is often loopback.
    A job that uses only NCCL has never had reason to notice.
    """
    for target in (store_host, os.environ.get("MASTER_ADDR"), socket.gethostname()):
        with contextlib.suppress(OSError):
            for family, kind, _, _, address in socket.getaddrinfo(target, 9, type=socket.SOCK_DGRAM):
                # Connecting a datagram socket only picks a route. Nothing is sent.
                with contextlib.suppress(OSError), socket.socket(family, kind) as route:
                    route.connect(address)
                    if _is_outward(own := route.getsockname()[0]):
                        return str(own)
    import psutil

    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    own_addresses = (
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == socket.AF_INET
    )
    return next(filter(_is_outward, own_addresses), None)


def _is_outward(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)


def _open_sockets() -> dict[int, int]:
    try:
        descriptors = [int(name) for name in os.listdir("/dev/fd")]
    except OSError:
        return {}
    return {descriptor: inode for descriptor in descriptors if (inode := _socket_inode(descriptor))}


def _socket_inode(descriptor: int) -> int | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None


def _close_in_child() -> None:
    for descriptor, inode in _guarded.items():
        if _socket_inode(descriptor) == inode:
            # The number stays taken, since Gloo's objects in the child still hold it.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _guarded.clear()


after_fork(_close_in_child)
