"""What could not be seen is delivered and not stored, unless `depends_on` or `version` vouches for it."""

import contextlib
import io
import os
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from rank0util import depends_on, on_rank0
from rank0util.observe import journal
from tests.observe.native import build
from tests.state.calls import follows_edits, stamp, stamped, warnings_in

CAT = '#include <stdio.h>\nint main(void) { return putchar(fgetc(fopen("n.txt", "r"))) < 0; }'


def write(number):
    Path("n.txt").write_text(str(number))


def serve(server):
    with contextlib.suppress(OSError):
        while True:
            with server.accept()[0] as client:
                while client.recv(1):
                    client.sendall(Path("n.txt").read_bytes())


def ask(client):
    client.sendall(b"?")
    return int(client.recv(8))


@pytest.fixture
def port():
    """Of a server that is no part of the work."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        if not (pid := os.fork()):
            serve(server), os._exit(0)
        yield server.getsockname()[1]
        os.kill(pid, 9), os.waitpid(pid, 0)


@pytest.fixture(params=["a static program", "a server", "no hooks"])
def unseen(request, port, monkeypatch):
    """A function that gives the number, and what the warning says of it."""
    if request.param == "a static program":
        build(CAT, "cat", "-static")
        return lambda: int(subprocess.check_output("true; ./cat", shell=True)), "it ran cat"
    if request.param == "no hooks":
        monkeypatch.setattr(journal, "hooks", lambda: None)
        monkeypatch.setattr(journal.context, "muters", [])
        return lambda: int(Path("n.txt").read_text()), "no observer"

    def fetch():
        with socket.create_connection(("127.0.0.1", port)) as client:
            return ask(client)

    return fetch, f"127.0.0.1 port {port}"


def test_it_is_delivered_with_one_line_and_stored_only_if_vouched_for(unseen, caplog, cache_dir):
    read, words = unseen
    for number in (1, 2):
        write(number)
        assert on_rank0(read)() == number
    assert [words in line and "depends_on" in line for line in warnings_in(caplog)] == [True, True]
    assert not list(cache_dir.glob("*.r0"))

    caplog.clear()
    depends_on("outside a call")
    follows_edits(write, stamped(lambda: depends_on("n*.txt") or read()))
    assert stamped(read, version=1)() == stamped(read, version=1)()
    assert warnings_in(caplog) == []


def test_a_connection_that_is_older_than_the_call(port, caplog):
    with socket.create_connection(("127.0.0.1", port)) as client:
        for number in (1, 2):
            write(number)
            assert on_rank0(key={"client": None})(ask)(client) == number


def test_an_inner_call_vouches_only_for_itself(port, caplog):
    def outer():
        on_rank0(lambda: depends_on())()
        with socket.create_connection(("127.0.0.1", port)) as client:
            return ask(client)

    for number in (1, 2):
        write(number)
        assert on_rank0(outer)() == number


def test_loopback_within_the_work_is_no_doubt(caplog):
    def work():
        with socket.create_server(("127.0.0.1", 0)) as server:
            threading.Thread(target=serve, args=(server,), daemon=True).start()
            with socket.create_connection(server.getsockname()) as client:
                return ask(client), stamp()

    follows_edits(write, on_rank0(work))
    assert warnings_in(caplog) == []


def test_what_is_typed_in_is_not_stored(monkeypatch):
    for text in "12":
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        assert on_rank0(lambda: input())() == text
