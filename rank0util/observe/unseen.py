"""What the work did out of sight: in a program that could not be observed, or on a server."""

import os
import re
import time
from collections.abc import Callable, Iterator

from rank0util.observe.journal import Event

_SECONDS_TO_ANSWER = 0.3
_ONLY_THE_SYSTEMS = ("ldconfig",)
"""Static, and run by `ctypes.util.find_library`."""
_SYSTEM_SOCKETS = re.compile(
    r"/pymp-|torch-shm-dir|nvidia|cuda|nscd|/dbus|/systemd/|/sss/|X11-unix|^/dev/log"
)
_SCRIPTING = re.compile(r"(\w*sh|python[\d.]*|perl|ruby|make|Rscript|julia)$")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)|\b([A-Z][A-Z0-9_]{2,})\b")
_LONGEST_SCRIPT = 1 << 20


def doubts(events: list[Event], read_again: Callable[[], list[Event]]) -> Iterator[str]:
    yield from (event.text for event in events if event.kind == "!")
    own = {event.number or event.text for event in events if event.kind == "l"}
    for event in events:
        is_own = (event.number or event.text) in own
        if event.kind == "n" and not is_own and event.number != 53 and not _SYSTEM_SOCKETS.search(event.text):
            server = f"{event.text} port {event.number}" if event.number else event.text
            yield f"it talked to {server}, which is no part of the work"
    if _silent(events):  # A program that has only just started has yet to answer.
        time.sleep(_SECONDS_TO_ANSWER)
        for name in _silent(read_again()):
            yield f"it ran {name}, which cannot be observed (it is static, Go, setuid or in a container)"


def _silent(events: list[Event]) -> list[str]:
    ended = {(event.number, os.path.basename(event.text)) for event in events if event.kind in "bh"}
    started = [(event.number, os.path.basename(event.text)) for event in events if event.kind == "B"]
    return [name for number, name in started if (number, name) not in ended and name not in _ONLY_THE_SYSTEMS]


def ran_scripts(events: list[Event], is_users: Callable[[str], bool]) -> bool:
    """Whether it ran a program whose questions are the user's own."""
    programs = [event.text for event in events if event.kind == "h"]
    return any(_SCRIPTING.match(os.path.basename(program)) or is_users(program) for program in programs)


def variables_of_programs(events: list[Event], inputs: Callable[[str], bool]) -> set[str]:
    """The environment variables that commands and their scripts name. No hook sees a shell read one."""
    scripting = {e.number for e in events if e.kind == "h" and _SCRIPTING.match(os.path.basename(e.text))}
    words = {e.text for e in events if (e.kind == "w" and e.number in scripting) or e.kind == "h"}
    texts = list(words)
    for path in filter(inputs, words):
        if os.path.isfile(path) and os.path.getsize(path) < _LONGEST_SCRIPT:
            with open(path, errors="replace") as file:
                texts.append(
                    text if (text := file.read()).startswith("#!") or path.endswith((".py", ".sh")) else ""
                )
    return {match[1] or match[2] for text in texts for match in _VARIABLE.finditer(text)}
