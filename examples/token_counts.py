"""Count the words of a corpus on every rank and CPU, and count again only the files that have changed.

python examples/token_counts.py docs
torchrun --nproc-per-node 2 examples/token_counts.py docs
"""

import operator
import re
import sys
from collections import Counter
from pathlib import Path

from rank0util import on_shards, world


@on_shards(merge=operator.iadd, workers=2)
def count_words(file: Path, shortest: int = 1) -> Counter:
    """Written for one file, and called with all of them."""
    words = re.findall(r"\w+", file.read_text(encoding="utf-8").lower())
    return Counter(word for word in words if len(word) >= shortest)


counts = count_words(sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_file()), shortest=4)
if world().rank == 0:
    print(f"{counts.total():,} words, {len(counts):,} of them distinct")
    for word, count in counts.most_common(5):
        print(f"{count:8,}  {word}")
