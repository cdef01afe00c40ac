"""Python imports this as it starts, so `--wrap` reaches every rank, whoever starts it and however."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:  # The system's or the user's own.
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


def _wrap() -> None:
    if sys.version_info >= (3, 10) and importlib.util.find_spec("rank0util"):
        importlib.import_module("rank0util.cli.wrapping").resume()
    else:
        sys.stderr.write(
            "rank0util: warning: nothing is wrapped in " + sys.executable + ", which lacks rank0util\n"
        )


try:
    _run_the_one_that_this_hides()
finally:
    _wrap()
