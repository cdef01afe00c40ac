"""`rank0util neighbor-stat`: the flags and the two result lines of `dp neighbor-stat`."""

import argparse
import math
import sys

import numpy as np

from rank0util.atoms.dataset import scan_dataset
from rank0util.atoms.readers import ReadOptions
from rank0util.base.log import logger
from rank0util.base.text import printable
from rank0util.cli.cache_flags import add_cache_arguments, chosen_cache
from rank0util.cli.stats import add_exclude_argument
from rank0util.ranks import world


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-s", "--system", default=".", metavar="DIR", help="the folder to search (default: .)"
    )
    parser.add_argument("-r", "--rcut", required=True, type=float, metavar="R", help="the cutoff")
    parser.add_argument("-t", "--type-map", nargs="+", metavar="TYPE", help="default: the data's own")
    parser.add_argument("--mixed-type", "--one-type", action="store_true", help="count all types as one")
    add_exclude_argument(parser)
    add_cache_arguments(parser)


def run(args: argparse.Namespace) -> int:
    report = scan_dataset(
        args.system,
        args.rcut,
        ReadOptions(args.type_map, exclude=args.exclude),
        cache=chosen_cache(args),
        may_fork=True,
    )
    if world().rank != 0:
        return 0
    (neighbors,) = report.neighbors
    if args.type_map is None and not args.mixed_type:
        logger.info("type_map: %s", report._type_map)
    for problem in report.problems[:5]:
        logger.warning("%s, frame %d: %s", printable(str(problem.file)), problem.frame, problem.message)
    per_type = [neighbors.max_per_type.get(name, 0) for name in report._type_map]
    sizes = np.array([neighbors.max_total] if args.mixed_type else per_type)
    print(f"min_nbor_dist: {math.inf if neighbors.min_distance is None else neighbors.min_distance:f}")
    print(f"max_nbor_size: {np.array2string(sizes, max_line_width=sys.maxsize, threshold=sys.maxsize)}")
    return 0
