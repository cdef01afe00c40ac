"""The package's logger.

A job that waits or recomputes must say why, also in a script that never configures logging. So messages go
to stderr until the application installs a handler of its own, and to that handler alone afterwards.
"""

import logging
import os
import sys

logger = logging.getLogger("rank0util")


class _StderrUnlessConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1 or (logger.propagate and logging.getLogger().handlers):
            return
        label = "warning: " if record.levelno == logging.WARNING else ""
        try:
            sys.stderr.write(f"rank0util: {label}{record.getMessage()}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    _level = logging.getLevelName(os.environ.get("RANK0UTIL_LOG", "info").upper())
    logger.setLevel(_level if isinstance(_level, int) else logging.INFO)
