"""Isolation: running the work in a new interpreter that sees one device, and whose exit frees everything."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import cloudpickle
from cloudpickle.cloudpickle import list_registry_pickle_by_value

from rank0util import codec
from rank0util.base import limits
from rank0util.base.errors import ComputeError
from rank0util.processes.child import RemoteError
from rank0util.processes.masks import mask_for
from rank0util.processes.relocation import RelocatingPickler
from rank0util.processes.settings import Settings, settings_of
from rank0util.ranks import JOB_VARIABLES, SharedBuffer, nameless_file

# The parent's search path comes first, so that the child finds this package and the user's where we did.
_BOOTSTRAP = """
import pickle, sys
job = open(int(sys.argv[1]), "rb")
sys.path[:], sys.argv[:] = pickle.load(job)
from rank0util.processes.child import main
main(job)
"""


def run_isolated(
    work: Callable[[str], codec.Encoded], home: object, device: str, title: str
) -> codec.Encoded:
    """What `work(device)` returns in a child, or the exception that it raised. The child ends with this call.

    `work` calls the user's function `home`, and is given the device's name in the child.
    """
    mask, device_there = mask_for(device, os.environ)
    environment = {name: value for name, value in os.environ.items() if name not in JOB_VARIABLES} | mask
    with nameless_file() as job, nameless_file() as answer:
        with open(job.fileno(), "wb", closefd=False) as buffered:
            pickle.dump((sys.path, sys.argv), buffered)
            pickle.dump((os.getpid(), answer.fileno(), device_there), buffered)
            dump_work(work, home, buffered, f"{title}: isolate=True", device_there)
        job.seek(0)
        kills_before = limits.oom_kill_count()
        code = _run(environment, job, answer)
        try:
            encoded = codec.Encoded.of(buffer := SharedBuffer.mapping(answer).buffer)
        except (ValueError, codec.DecodeError):
            raise ComputeError(f"{title}: the isolated process {describe_exit(code, kills_before)}") from None
        answer.seek(0)
        if "traceback" in codec.read_summary(answer, encoded.nbytes).header:
            error = RemoteError(*codec.decode(buffer, allow_pickle=False).value)
            raise error.rebuilt(f"{title} failed in its isolated process")
    return encoded


def _default_dtype() -> object:
    """None unless the script has changed torch's, so that the child need not import torch for it."""
    torch = sys.modules.get("torch")
    return torch.get_default_dtype() if torch and torch.get_default_dtype() is not torch.float32 else None


def dump_work(
    work: object,
    home: object,
    file: IO[bytes],
    sender: str,
    device: str | None = None,
    *,
    with_settings: bool = True,
) -> None:
    """The other side of `child.load_work`. `device` is for a child that can see no other."""
    pickler = RelocatingPickler(file, device)
    # Under multiprocessing's spawn the script is __mp_main__, which cloudpickle takes for a library.
    with _sent_by_value(["__mp_main__", getattr(home, "__module__", None) or "__main__"]):
        try:
            pickler.dump((_default_dtype() if with_settings else None, home, work))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise ComputeError(
                f"{sender} sends the function, its arguments and the globals that it uses to "
                f"a new process, and one of them cannot be pickled ({error}). "
                "Create that object inside the function."
            ) from error
        settings = Settings()
        if with_settings:
            settings = settings_of(home, pickler.definitions, sender, isolated=bool(device))
        pickle.dump(settings, file)


@contextlib.contextmanager
def _sent_by_value(names: Sequence[str]) -> Iterator[None]:
    """Copy what is needed from those of the named modules that the child could not import."""
    with contextlib.ExitStack() as afterwards:
        for name in names:
            module, package = sys.modules.get(name), name.partition(".")[0]
            if module is None or module.__name__ in list_registry_pickle_by_value():
                continue
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            if not any(finder.find_spec(package, None) for finder in finders):
                cloudpickle.register_pickle_by_value(module)
                afterwards.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _run(environment: Mapping[str, str], job: IO[bytes], answer: IO[bytes]) -> int:
    flags = ["-u", *["-O"] * sys.flags.optimize]
    child = subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP, str(job.fileno())],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[job.fileno(), answer.fileno()],
    )
    try:
        # If memory runs out, the kernel should take the child, which can be reported, and not a rank.
        with contextlib.suppress(OSError):
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
        while True:
            # A wait without a timeout could not be interrupted outside the main thread.
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(1)
    finally:
        if child.poll() is None:
            _kill_with_descendants(child.pid)
            child.wait()


def _kill_with_descendants(pid: int) -> None:
    import psutil

    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
    os.kill(pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def describe_exit(code: int, kills_before: int | None) -> str:
    if code >= 0:
        return f"exited with code {code} and no result. Its own output may say why."
    names = {member.value: member.name for member in signal.Signals}
    killed = f"was killed by {names.get(-code, f'signal {-code}')}"
    if code != -signal.SIGKILL:
        return f"{killed}. Memory is an unlikely cause: the kernel uses SIGKILL for that."
    advice = "Give the job more memory, or process less at a time."
    kills = limits.oom_kill_count()
    if kills is None or kills_before is None:
        return f"{killed}. Running out of memory is the usual cause, but this system does not say. {advice}"
    if kills > kills_before:
        return (
            f"{killed}. It most likely ran out of memory: the kernel counted an OOM kill meanwhile. {advice}"
        )
    return (
        f"{killed}. Memory is an unlikely cause: the kernel counted no OOM kill. "
        "Look for a person, a scheduler or a memory watchdog that sent the signal."
    )
