"""A progress bar on stderr, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rank0util.atoms.readers import Chunk


@contextlib.contextmanager
def progress_bar(
    total: Callable[[], int | None], *, wanted: bool = True
) -> Iterator[Callable[[Chunk], object]]:
    """Gives a function to call after each chunk. `total` gives the number of frames, if that is known."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda chunk: None
        return
    from tqdm import tqdm

    with tqdm(total=total(), desc="scanning", unit=" frames", unit_scale=True, leave=False) as bar:
        yield lambda chunk: bar.update(len(chunk.frames))
