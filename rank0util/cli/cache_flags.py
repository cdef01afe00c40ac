"""The flags with which a command chooses its cache."""

import argparse


def add_cache_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")
    parser.add_argument(
        "--cache-dir", metavar="DIR", help="default: $RANK0UTIL_CACHE_DIR or ~/.cache/rank0util"
    )


def chosen_cache(args: argparse.Namespace) -> bool | str:
    """The value for a `cache=` argument."""
    return False if args.no_cache else args.cache_dir or True
