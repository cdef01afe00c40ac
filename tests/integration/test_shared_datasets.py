"""Shared datasets with PyG, spawned workers, real file systems that fill up, and nodes that share no disk."""

import copyreg
import json
import re
import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from rank0util import DatasetError, on_rank0, on_shards
from tests.integration.reports import program, require_root
from tests.launch import ROOT, launch, rank_environments, run_commands


def graphs(count):
    for number in range(2, count + 2):
        ring = torch.arange(number)
        yield Data(x=ring[:, None] * 1.0, edge_index=torch.stack([ring, ring.roll(1)]), name=f"ring {number}")


def test_pygs_loader_gives_the_batches_of_a_list():
    loaders = DataLoader(on_rank0(graphs)(10), 4, num_workers=1), DataLoader(list(graphs(10)), 4)
    for ours, theirs in zip(*loaders, strict=True):
        assert ours.name == theirs.name and ours.keys() == theirs.keys()
        assert all(torch.equal(ours[key], theirs[key]) for key in ("x", "edge_index", "batch", "ptr"))


def test_pygs_other_containers_come_back_whole():
    @on_rank0
    def containers():
        yield HeteroData({"atom": {"x": torch.ones(2)}, ("atom", "to", "atom"): {"edge_index": torch.eye(2)}})
        yield Batch.from_data_list(list(graphs(3)))

    for _ in ("miss", "hit"):
        hetero, batch = containers()
        assert hetero.num_nodes == 2 and hetero["to"].edge_index.tolist() == [[1, 0], [0, 1]]
        assert [graph.name for graph in batch.to_data_list()] == ["ring 2", "ring 3", "ring 4"]


class Molecule(Data):
    pass


class Counted(Data):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.size = len(self.x)


def test_graphs_keep_their_classes_private_attributes_and_own_pickling():
    @on_rank0
    def kinds():
        marked = Data(x=torch.ones(1))
        marked._unit = "eV"
        yield from (Molecule(x=torch.ones(2)), Data(x=torch.ones(3), num_nodes=7), marked)
        yield Counted(x=torch.ones(4))

    for _ in ("miss", "hit"):
        molecule, sized, marked, counted = kinds()
        assert (
            type(molecule) is Molecule and molecule.num_nodes == 2 and molecule._store._parent() is molecule
        )
        assert type(sized) is Data and sized.num_nodes == 7 and sized.x.tolist() == [1, 1, 1]
        assert marked._unit == "eV" and counted["size"] == 4


def recount(x):
    return Molecule(x=x, count=len(x))


def test_a_graphs_registered_reducer_is_used(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Molecule, lambda graph: (recount, (graph.x,)))

    @on_rank0
    def molecules():
        yield Molecule(x=torch.ones(5))

    assert molecules()[0].count == 5


SPAWNING = """
import dataclasses, os, shutil
from torch.utils.data import DataLoader
from rank0util import on_shards

@dataclasses.dataclass
class Sample:
    number: int

@on_shards(workers=2)
def samples(first):
    yield from map(Sample, range(first, first + 2))

if __name__ == "__main__":
    data = samples([0, 2, 4])
    shutil.rmtree(os.environ["RANK0UTIL_CACHE_DIR"], ignore_errors=True)
    loader = DataLoader(data, None, num_workers=1, multiprocessing_context="spawn")
    assert list(data) == list(loader) == list(map(Sample, range(6)))
"""


def test_a_scripts_own_class_passes_through_workers_of_both_kinds(tmp_path):
    (tmp_path / "job.py").write_text(SPAWNING)
    launch(["job.py"], 2, cwd=tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    require_root()
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run([program("mount"), "-t", "tmpfs", "-o", "size=4m", "none", folder]).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield folder
    subprocess.run([program("umount"), "--lazy", folder], check=True)


def mebibytes(count):
    for number in range(count):
        yield bytes([number, count]) * 2**19


def test_a_full_disk_is_an_error_that_leaves_room_and_the_finished_shards(small_disk, caplog):
    build = on_shards(cache=small_disk)(mebibytes)
    with pytest.raises(DatasetError, match=f"{small_disk}: No space left on device"):
        build([1, 5])
    assert len(build([1, 2])) == 3 and "computing 1 of 2 shards" in caplog.text


PRIVATE_DISKS = """
import json
import re, os
import numpy as np
from rank0util import on_shards

@on_shards()
def rows(first):
    for number in range(first, first + 3):
        yield np.full(500_000, number)

print(json.dumps([[int(row[-1]) for row in rows([0, 3, 6, 9])] for _ in ("miss", "hit")]))
"""


def test_nodes_whose_caches_have_one_name_and_different_disks(small_disk, tmp_path):
    (tmp_path / "job.py").write_text(PRIVATE_DISKS)
    private = f'mount -t tmpfs none {small_disk} && exec "$0" job.py'
    command = [program("unshare"), "--mount", "sh", "-c", private, sys.executable]
    ranks = [(command, own | {"GROUP_RANK": own["RANK"]}) for own in rank_environments(2)]
    first, second = run_commands(ranks, env={"RANK0UTIL_CACHE_DIR": small_disk}, cwd=tmp_path)
    assert first.output.count("sending 45 MiB") == 2
    for rank in (first, second):
        assert json.loads(rank.output.splitlines()[-1]) == [list(range(12))] * 2


def test_the_example_learns_on_two_ranks_from_precomputed_graphs(tmp_path):
    example = [ROOT / "examples" / "train_graphs.py", "data"]
    for words in (
        [ROOT / "examples" / "make_dataset.py", "data"],
        ["-m", "rank0util", "precompute", "--", *example],
    ):
        run_commands([([sys.executable, *words], {})], cwd=tmp_path)
    first, second = launch(example, 2, cwd=tmp_path)
    assert "read_graphs: cache hit" in first.output and "120 graphs" in second.output
    errors = [float(error) for error in re.findall(r"force error ([\d.]+)", first.output)]
    assert errors[-1] < errors[0] / 2
