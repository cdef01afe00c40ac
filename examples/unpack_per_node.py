"""Unpack an archive once on each node, onto that node's own disk.

python examples/unpack_per_node.py
torchrun --nproc-per-node 2 examples/unpack_per_node.py
"""

import getpass
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

from rank0util import on_rank0, world

# In a real job the archive is on the shared file system, and the scratch folder is on a local disk.
SCRATCH = Path(tempfile.gettempdir(), f"rank0util-example-{getpass.getuser()}")


@on_rank0(per_node=True, key={"folder": os.fsencode})
def make_archive(folder: Path) -> Path:
    """A stand-in for your dataset."""
    archive = folder / "samples.zip"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w") as file:
        for number in range(8):
            file.writestr(f"{number}.txt", f"sample {number}")
    return archive


# The folder is an output. Its key is its name as bytes, since a path would be keyed by its contents too.
@on_rank0(per_node=True, key={"folder": os.fsencode})
def unpack(archive: Path, folder: Path) -> Path:
    """Returning the path matters: if the disk has been wiped since, the cached result is not used."""
    target = folder / archive.stem
    shutil.rmtree(target, ignore_errors=True)
    shutil.unpack_archive(archive, target)
    return target


def main() -> None:
    samples = unpack(make_archive(SCRATCH), SCRATCH)
    place = world()
    mine = sorted(samples.iterdir())[place.rank :: place.size]
    print(f"rank {place.rank} of {place.size} reads {[path.read_text() for path in mine]}")


if __name__ == "__main__":
    main()
