"""`python -m rank0util` is the `rank0util` command."""

import sys

from rank0util.cli import main

if __name__ == "__main__":
    sys.exit(main())
