"""A script that renews a lease while its holder, the parent process, lives, and removes it afterwards."""

import os
import select
import sys
import time


def renew(marker: int, path: str, holder: int, interval: float) -> None:
    # The holder's death closes stdin, unless a forked child has kept it open. It always changes our parent.
    while os.getppid() == holder:
        if select.select([sys.stdin], [], [], min(interval, 1))[0]:
            time.sleep(0.05)
        elif not _is_stopped(holder):
            os.utime(marker)
    if os.path.samestat(os.fstat(marker), os.lstat(path)):
        os.unlink(path)


def _is_stopped(pid: int) -> bool:
    """A job suspended with Ctrl-Z must not hold up the others."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False


if __name__ == "__main__":
    renew(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
