"""Files with a line for each frame: the table of `--per-frame`, and the indices of `--clean-frames`."""

import contextlib
import csv
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.finalize import JudgedFrames
from rank0util.atoms.labels import Flag
from rank0util.atoms.spool import Spool

Columns = dict[str, NDArray[Any]]
_PROBLEMS = [flag for flag in Flag if flag >= Flag.OVERLAP]


class FrameResults:
    """Collects the judged blocks of a scan, on the rank that makes the report, and writes them afterwards."""

    def __init__(self) -> None:
        self._blocks = Spool[Columns]()
        self._names: Sequence[str] = ()
        self._frames = 0

    def collector(
        self, cutoffs: Sequence[float], names: Sequence[str], starts: Sequence[int] | None
    ) -> Callable[[JudgedFrames], None]:
        """`starts` has the dataset's number for each source's first frame, if some frames are left out."""
        # A spreadsheet would run a name that starts like a formula.
        self._names = [f"./{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in names]
        first_of = None if starts is None else np.array(starts, np.int64)

        def collect(judged: JudgedFrames) -> None:
            table, rows = judged.table, judged.table.rows
            index = (
                self._frames + np.arange(len(rows))
                if first_of is None
                else first_of[rows["source"]] + rows["frame"]
            )
            self._frames += len(rows)
            by_cutoff = {f"edges_{cutoff:g}": table.edges[:, at] for at, cutoff in enumerate(cutoffs)}
            self._blocks.append(
                {
                    "file": rows["source"],
                    "frame": rows["frame"].astype(np.int64),
                    "index": index,
                    "atoms": rows["atoms"].astype(np.int64),
                    "edges": table.edges[:, int(np.argmax(cutoffs))],
                    **(by_cutoff if len(cutoffs) > 1 else {}),
                    "min_distance": np.where(np.isfinite(table.closest), np.sqrt(table.closest), np.nan),
                    "energy_residual": judged.residuals,
                    "max_force": rows["force"],
                    "problems": _problems(judged),
                }
            )

        return collect

    def write_table(self, path: str) -> None:
        if path.lower().endswith(".npz"):
            self._write_npz(path)
            return
        with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.writer(file)
            for number, columns in enumerate(self._blocks):
                if number == 0:
                    writer.writerow(columns)
                columns["file"] = np.array(self._names, object)[columns["file"]]
                cells = (np.where(column != column, None, column).tolist() for column in columns.values())  # type: ignore[call-overload]
                writer.writerows(zip(*cells, strict=True))

    def write_clean(self, path: str) -> int:
        """Returns the number of frames that it lists."""
        clean = (columns["index"][columns["problems"] == ""] for columns in self._blocks)
        if path.lower().endswith(".npy"):
            with open(path, "wb") as binary:
                np.save(binary, np.concatenate(list(clean)))
        else:
            with open(path, "w", encoding="utf-8") as file:
                file.writelines(f"{index}\n" for indices in clean for index in indices.tolist())
        return sum(int(np.sum(columns["problems"] == "")) for columns in self._blocks)

    def close(self) -> None:
        self._blocks.close()

    def _write_npz(self, path: str) -> None:
        """`np.savez` would need every column whole in memory."""
        first = next(iter(self._blocks))
        longest = max(max(map(len, set(columns["problems"]))) for columns in self._blocks)
        files = np.array(self._names, str)
        dtypes = {name: column.dtype for name, column in first.items()} | {
            "file": files.dtype,
            "problems": np.dtype(f"U{longest or 1}"),
        }
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, dtype in dtypes.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype.str, "fortran_order": False, "shape": (self._frames,)}
                    np.lib.format.write_array_header_1_0(member, header)
                    for columns in self._blocks:
                        member.write(
                            (
                                files[columns[name]] if name == "file" else columns[name].astype(dtype)
                            ).tobytes()
                        )


def is_frame_file(path: str) -> bool:
    """Whether an existing .npz or .npy file is an earlier run's output, and so may be replaced."""
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return "energy_residual.npy" in archive.namelist()
        indices = np.load(path, mmap_mode="r")
        return bool(indices.ndim == 1 and indices.dtype == np.int64 and np.all(indices[1:] > indices[:-1]))
    return False


def _problems(judged: JudgedFrames) -> NDArray[np.object_]:
    """Each frame's kinds of problem and outlier, between spaces."""
    kinds = {flag.name.lower(): judged.table.has(flag) for flag in _PROBLEMS}
    kinds |= {f"{kind}_outlier": far for kind, (far, _) in judged.outliers.items()}
    words = np.full(len(judged.table), "", object)
    for name, frames in kinds.items():
        words[frames] = [f"{before} {name}".lstrip() for before in words[frames]]
    return words
