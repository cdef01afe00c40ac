"""What a decorated generator becomes: items in files, which every rank and worker of a node reads.

`encoding` makes an item's bytes, and `parts` lays them out with an index. A call writes its files in
`staging`, and `transfer` takes them to other ranks. The call's result holds only `Items`, a list of the
parts, from which each rank makes a `shared.SharedDataset`. `calls` has these steps as a call takes them.
"""

from rank0util.dataset.calls import CallFiles, consumed, dataset_of, header_of, joined
from rank0util.dataset.parts import Items
from rank0util.dataset.staging import Staging
from rank0util.dataset.transfer import Intake, hand_in

__all__ = [
    "CallFiles",
    "Intake",
    "Items",
    "Staging",
    "consumed",
    "dataset_of",
    "hand_in",
    "header_of",
    "joined",
]
