"""`rank0util stats`: scan a dataset, or find its cached statistics, and report them."""

import argparse
import contextlib
import io
import json
import os
import sys
from pathlib import Path

from rank0util.atoms import DatasetStats, NeighborStats
from rank0util.atoms.dataset import scan_dataset
from rank0util.atoms.exports import TRAINERS, export
from rank0util.atoms.per_frame import FrameResults, is_frame_file
from rank0util.atoms.readers import ReadOptions, dataset_format
from rank0util.base.errors import DatasetError, Rank0Error
from rank0util.base.extras import require
from rank0util.base.log import logger
from rank0util.cli.cache_flags import add_cache_arguments, chosen_cache
from rank0util.cli.stats_table import stats_table
from rank0util.ranks import world


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="data files, or folders to search")
    parser.add_argument("--cutoff", required=True, nargs="+", type=float, metavar="R", help="one or several")

    data = parser.add_argument_group("reading")
    data.add_argument("--type-map", nargs="+", metavar="TYPE", help="the types, in your model's order")
    data.add_argument("--energy-key", metavar="KEY", help="default: energy or REF_energy")
    data.add_argument("--forces-key", metavar="KEY", help="default: forces, force or REF_forces")
    data.add_argument(
        "--frames",
        metavar="SLICE|FILE",
        help="use only these frames, numbered from 0 through all paths: START:STOP:STEP, or a text or .npy "
        "file of indices",
    )

    data.add_argument(
        "--cell",
        nargs="+",
        metavar="X",
        help='for xyz files without one: 3 lengths, with 3 angles, 9 numbers, or "none"',
    )
    data.add_argument(
        "--units",
        nargs="+",
        metavar="WHAT=UNIT",
        help='of files that declare none, as in length=bohr energy=hartree; or "stored", to convert nothing',
    )
    data.add_argument(
        "--unfinished", action="store_true", help="take the whole steps of a run that was cut off"
    )
    add_exclude_argument(data)
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print JSON instead of the table")
    output.add_argument("--output", metavar="FILE", help="write the JSON report, or the export, to this file")
    output.add_argument(
        "--export", choices=TRAINERS, help="write what this trainer reads; say how to pass it"
    )
    output.add_argument("--plot", metavar="FILE", help="draw the distributions in a .png, .pdf or .svg file")
    output.add_argument(
        "--per-frame", metavar="FILE", help="write each frame's figures to a .csv or .npz file"
    )
    output.add_argument(
        "--clean-frames", metavar="FILE", help="write the frames with no problem or outlier, for --frames"
    )
    output.add_argument(
        "--sel",
        nargs="+",
        type=int,
        metavar="N",
        help="say what share of atoms has more neighbors than this: one number in all, or one for each type",
    )
    output.add_argument(
        "--strict", action="store_true", help="exit with 1 on overlapping atoms or labels that are not finite"
    )

    work = parser.add_argument_group("computing")
    work.add_argument(
        "--device",
        default="cpu",
        help="cpu (the default), an indexed device like cuda:0, or local: each rank's own",
    )
    work.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="CPUs for reading and counting (default: all that it may use)",
    )
    work.add_argument("--distributed", action="store_true", help="under torchrun, share the scan among ranks")
    add_cache_arguments(work)


def add_exclude_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--exclude",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="leave these out of a folder search",
    )


def run(args: argparse.Namespace) -> int:
    speaks = world().rank == 0
    if speaks:
        _check_outputs(args)
    with contextlib.closing(FrameResults()) as results:
        report = _scan(args, results if args.per_frame or args.clean_frames else None)
        if not speaks:
            return 0
        if args.per_frame:
            results.write_table(args.per_frame)
        if args.clean_frames:
            clean = results.write_clean(args.clean_frames)
            logger.info("%s lists %s of the %s frames", args.clean_frames, f"{clean:,}", f"{report.frames:,}")
    _present(report, args)
    if args.strict and report.problems:
        first = report.problems[0]
        raise DatasetError(
            f"--strict: the data has {report.problem_count:,} problem{'s' * (report.problem_count > 1)}. "
            f"The first is in {first.file}, frame {first.frame}: {first.message}"
        )
    return 0


def _scan(args: argparse.Namespace, per_frame: FrameResults | None) -> DatasetStats:
    return scan_dataset(
        args.paths,
        args.cutoff,
        ReadOptions(
            args.type_map,
            args.energy_key,
            args.forces_key,
            args.cell,
            _units(args.units),
            args.exclude,
            args.unfinished,
        ),
        args.frames,
        per_frame=per_frame,
        device=args.device,
        threads=args.threads,
        cache=chosen_cache(args),
        distributed=args.distributed,
        may_fork=True,
    )


def _units(words: list[str] | None) -> object:
    return "stored" if words == ["stored"] else words and dict(word.partition("=")[::2] for word in words)


def _check_outputs(args: argparse.Namespace) -> None:
    """Find out now, and not after the scan, that its results would have nowhere to go."""
    if args.export and len(args.cutoff) > 1:
        raise Rank0Error("--export takes one cutoff, the model's")
    if args.export and args.json and not args.output:
        raise Rank0Error(
            "--export and --json would both be printed; name a file for the export with --output"
        )
    outputs = list(filter(None, (args.output, args.plot, args.per_frame, args.clean_frames)))
    for path in outputs:
        if os.path.isdir(path):
            raise Rank0Error(f"cannot write {path}: it is a folder")
        if not os.access(path if os.path.exists(path) else os.path.dirname(path) or ".", os.W_OK):
            raise Rank0Error(f"cannot write {path}: its folder is missing or read-only")
        if os.path.isfile(path) and _holds_data(path, args):
            raise Rank0Error(f"will not write over {path}: it holds data")
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise Rank0Error("two of --output, --plot, --per-frame and --clean-frames name the same file")
    if args.per_frame and not args.per_frame.lower().endswith((".csv", ".npz")):
        raise Rank0Error(f"cannot tell a format from the name {args.per_frame}; end it in .csv or .npz")
    if args.plot:
        require("matplotlib", extra="plot", purpose="--plot")
        from rank0util.atoms.plot import image_format

        image_format(args.plot)


def _holds_data(path: str, args: argparse.Namespace) -> bool:
    """Whether it is an input, or is named like one that a folder search finds."""
    name = os.path.basename(path)
    given = filter(os.path.exists, [*args.paths, args.frames or ""])
    by_name = dataset_format(name) or name.endswith((".npy", ".raw"))
    if path in (args.per_frame, args.clean_frames) and is_frame_file(path):
        by_name = False
    return bool(by_name) or any(os.path.samefile(path, other) for other in given)


def _present(report: DatasetStats, args: argparse.Namespace) -> None:
    data = report.to_dict()
    if args.sel:
        for item, neighbors in zip(data["neighbors"], report.neighbors, strict=True):
            item["truncated"] = _truncated(neighbors, args.sel)
    saved, advice = json.dumps(data, indent=2, allow_nan=False) + "\n", ""
    shown = saved if args.json else stats_table(data)
    if args.export:
        exported = export(report, args.export, args.output)
        saved, advice = exported.text, exported.instructions
    if args.output:
        Path(args.output).write_text(saved, encoding="utf-8")
    elif args.export:
        shown = saved
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name, or Å, may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    print(shown, end="", flush=True)
    if advice:  # after the table; but JSON or an export on stdout must stay fit to redirect
        print(f"\n{advice}", end="", file=sys.stdout if args.output and not args.json else sys.stderr)
    if args.plot:
        from rank0util.atoms.plot import save_plot

        save_plot(report, args.plot)


def _truncated(neighbors: NeighborStats, sel: list[int]) -> list[dict[str, object]]:
    types = list(neighbors.max_per_type)
    if len(sel) not in (1, len(types)):
        raise DatasetError(f"--sel takes one number, or one for each of the types {' '.join(types)}")
    limits = zip([None] if len(sel) == 1 else types, sel, strict=True)
    return [{"type": name, "sel": most, "share": neighbors.truncated(most, name)} for name, most in limits]
