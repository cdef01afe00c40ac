"""The objects and native readers of the field's libraries, in keys and in records."""

import argparse
import os
from pathlib import Path

import ase.build
import ase.calculators.singlepoint
import ase.constraints
import cv2
import dask.array
import duckdb
import lightning
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import rasterio
import safetensors.numpy
import scipy.sparse
import soundfile
import tables
import tensorstore
import tokenizers
import torch
import xarray as xr
import zarr
from netCDF4 import Dataset
from omegaconf import OmegaConf
from polars import read_parquet
from pymatgen.core import Lattice, Structure
from rdkit import Chem
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from rank0util import on_rank0
from rank0util.state import call_key
from tests.state.calls import argument_digests, follows_edits, stamped, warnings_in


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(number):
    Path("tables").mkdir(exist_ok=True)
    table = pa.table({"x": [number]})
    pq.write_table(table, "tables/a.parquet")
    pa.csv.write_csv(table, "a.csv")
    pa.feather.write_feather(table, "a.arrow")
    safetensors.numpy.save_file({"x": np.array([number])}, "a.safetensors")
    zarr.save_array("a.zarr", np.array([number]), mode="w")
    xr.Dataset({"x": ("time", [number])}).to_netcdf("new.nc")
    Path("new.nc").replace("a.nc")
    cv2.imwrite("a.tif", np.full((1, 1), number, np.uint8))
    soundfile.write("a.wav", np.array([number], np.int16), 8000)
    with tables.open_file("new.h5", "w") as file:
        file.create_array("/", "x", [number])
    Path("new.h5").replace("a.h5")


def closing(opened, read):
    with opened as handle:
        return int(read(handle))


READERS = {
    "zarr": lambda: int(zarr.open("a.zarr", mode="r")[0]),
    "DuckDB": lambda: duckdb.connect().sql("from read_parquet('tab*/*.parquet')").fetchall()[0][0],
    "tensorstore": lambda: int(
        tensorstore.open({"driver": "zarr3", "kvstore": "file://" + os.path.abspath("a.zarr")})
        .result()[0]
        .read()
        .result()
    ),
    "netCDF4": lambda: closing(Dataset("a.nc"), lambda file: file["x"][0]),
    "xarray": lambda: closing(xr.open_dataset("a.nc"), lambda data: data.x[0]),
    "open_mfdataset": lambda: closing(xr.open_mfdataset("a*.nc"), lambda data: data.x.sum()),
    "pandas and csv": lambda: pd.read_csv("a.csv").x[0],
    "pandas and parquet": lambda: pd.read_parquet("tables").x[0],
    "polars": lambda: read_parquet("tables/*.parquet")["x"][0],
    "a polars scan": lambda: pl.scan_csv(["a.csv"]).collect()["x"][0],
    "parquet": lambda: pq.ParquetFile("tables/a.parquet").read()["x"][0].as_py(),
    "arrow's csv": lambda: pa.csv.read_csv("a.csv")["x"][0].as_py(),
    "an arrow dataset": lambda: pa.dataset.dataset("tables").to_table()["x"][0].as_py(),
    "an arrow map": lambda: pa.ipc.open_file(pa.memory_map("a.arrow")).read_all()["x"][0].as_py(),
    "safetensors": lambda: safetensors.numpy.load_file("a.safetensors")["x"][0],
    "PyTables": lambda: closing(tables.open_file("a.h5"), lambda file: file.root.x[0]),
    "OpenCV": lambda: int(cv2.imread("a.tif")[0, 0, 0]),
    "OpenCV's stacks": lambda: int(cv2.imreadmulti("a.tif")[1][0].flat[0]),
    "OpenCV's videos": lambda: int(cv2.VideoCapture("a.tif").read()[1].flat[0]),
    "soundfile": lambda: int(soundfile.read("a.wav", dtype="int16")[0][0]),
    "rasterio": lambda: closing(rasterio.open("a.tif"), lambda image: image.read(1)[0, 0]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_native_reader_is_observed(name, caplog):
    follows_edits(write, stamped(READERS[name]))
    assert warnings_in(caplog) == []


HANDLES = {
    "zarr": (lambda: zarr.open("a.zarr", mode="r"), lambda array: int(array[0])),
    "netCDF4": (lambda: netCDF4.Dataset("a.nc"), lambda file: int(file["x"][0])),
    "a netCDF4 variable": (lambda: netCDF4.Dataset("a.nc")["x"], lambda variable: int(variable[0])),
    "xarray": (lambda: xr.open_dataset("a.nc"), lambda data: int(data["x"][0])),
    "xarray over dask": (lambda: xr.open_dataset("a.nc", chunks=1).x * 1, lambda data: int(data.sum())),
    "polars": (lambda: pl.scan_parquet("tables/*.parquet"), lambda frame: frame.collect().item()),
    "arrow": (lambda: pa.dataset.dataset("tables"), lambda data: data.to_table()["x"][0].as_py()),
}


@pytest.mark.parametrize("name", HANDLES)
def test_an_object_over_a_file_counts_by_that_file(name, caplog):
    make, read = HANDLES[name]
    follows_edits(write, lambda: stamped(read)(make()))
    assert warnings_in(caplog) == []


class Module(lightning.LightningModule):
    def __init__(self, cutoff, lr=0.1):
        super().__init__()
        self.save_hyperparameters()


def compiled(number):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, number)
    return torch.compile(model, backend="eager")


def frame(number):
    return pd.DataFrame(
        {
            "text": ["a", None],
            "kind": pd.Categorical(["u", "v"]),
            "count": pd.array([number, None], "Int64"),
            "time": pd.date_range("2020", periods=2, tz="UTC"),
        }
    ).set_index(["text", "kind"], drop=False)


# What makes one from a number, and a use that must leave its key alone.
OBJECTS = {
    "a frame": (frame, lambda data: (data.describe(), data.index.is_unique, data["count"].sum())),
    "an index": (lambda number: pd.Series([1.0], index=[number]), lambda data: data.loc[data.index[0]]),
    "categories": (lambda number: pd.Series(pd.Categorical([0], [0, number])), pd.Series.value_counts),
    "polars": (lambda number: pl.DataFrame({"x": [number, None], "y": ["a", "b"]}), pl.DataFrame.describe),
    "polars lists": (lambda number: pl.Series([[number], None]), pl.Series.rechunk),
    "a query": (lambda number: pl.LazyFrame({"x": [1]}).filter(pl.col("x") > number), pl.LazyFrame.collect),
    "arrow": (lambda number: pa.table({"x": [0, number, 0]}).slice(1, 1), pa.Table.to_pandas),
    "sparse": (lambda number: scipy.sparse.csr_array([[0, number]]), lambda array: array.has_sorted_indices),
    "xarray": (lambda number: xr.DataArray([1], coords={"x": [number]}), lambda data: data.sel(x=data.x)),
    "dask": (lambda number: dask.array.ones(2) * number, lambda array: array.compute()),
    "a config": (
        lambda number: OmegaConf.create({"a": [number], "b": "${a}", "c": "???"}),
        lambda cfg: cfg.b,
    ),
    "a tokenizer": (
        lambda number: tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": number}, "a")),
        lambda tokenizer: getattr(tokenizer, "compile", lambda: tokenizer)().encode("a"),  # from 1.0
    ),
    "a graph": (lambda number: Data(x=torch.full((2, 1), number)), lambda graph: graph.num_nodes),
    "a mixed graph": (lambda number: HeteroData(a={"x": torch.full((2, 1), number)}), HeteroData.metadata),
    "a compiled model": (compiled, lambda model: model(torch.ones(1))),
    "a Lightning module": (
        Module,
        lambda module: setattr(module, "trainer", lightning.Trainer(logger=False)),
    ),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_counts_by_its_data_and_not_by_its_use(name):
    make, use = OBJECTS[name]
    use(used := make(1))
    keys = [call_key(lambda value: value, (value,), {}).digest for value in (make(1), used, make(2))]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("make", "read", "key"),
    [
        (OmegaConf.create, lambda cfg: cfg.cutoff + cfg.get("absent", 0), None),
        (OmegaConf.create, lambda cfg: OmegaConf.to_container(cfg), {"cfg.lr": None}),
        (lambda fields: Module(**fields), lambda cfg: cfg.print(cfg.hparams.cutoff), None),
        (lambda fields: Module(**fields), lambda cfg: cfg, {"cfg.hparams.lr": None}),
        (
            lambda fields: OmegaConf.create({"a": fields}),
            lambda cfg: argparse.Namespace(**cfg.a),
            {"cfg.a.lr": None},
        ),
    ],
)
def test_a_learning_rate_counts_neither_in_the_key_nor_between_ranks(make, read, key):
    calls = [(read, (make({"cutoff": cutoff, "lr": lr}),), {}) for cutoff, lr in [(1, 1), (1, 2), (2, 1)]]
    for digests in (
        lambda *call: call_key(*call, key=key).digest,
        lambda *call: argument_digests(*call, key=key),
    ):
        same, other_lr, other_cutoff = (digests(*call) for call in calls)
        assert same == other_lr != other_cutoff


def test_words_in_a_table_are_not_paths():
    Path("data").mkdir(), Path("data/a").touch()
    tables = [pd.DataFrame({"data": ["data/a"]}), pl.DataFrame({"data": ["data"]})]
    assert "files of argument value" not in call_key(lambda value: value, (tables,), {}).parts


@pytest.mark.parametrize("make", [lambda: pl.scan_csv("a.csv"), lambda: xr.open_dataset("a.nc").x])
def test_a_lazy_result_is_a_warning(make, caplog):
    write(1)
    on_rank0(make)()
    assert "lazy" in warnings_in(caplog)[0]


def molecule():
    (made := Chem.MolFromSmiles("CO")).AddConformer(Chem.Conformer(2))
    return made


def label_molecule(made, number):
    made.SetDoubleProp("y", number), made.GetAtomWithIdx(0).SetDoubleProp("q", number)
    made.GetConformer().SetAtomPosition(0, [number / 3, 0, 0])


def label_atoms(atoms, number):
    atoms.info["y"], atoms.positions[0, 0], atoms.note = number, number / 3, number
    atoms.set_constraint(ase.constraints.FixAtoms([0]))
    atoms.calc = ase.calculators.singlepoint.SinglePointCalculator(atoms, energy=number)


def label_structure(structure, number):
    structure.add_site_property("magmom", [number]), structure.properties.update(y=number)
    structure.translate_sites([0], [number / 30, 0, 0])


def label_graph(graph, number):
    graph.y, graph.x[0] = number, number
    graph.x.unit = number


def label_grid(grid, number):
    grid["y"], grid.attrs["n"] = grid.x + number, number
    grid.x[0] = number


def label_frame(table, number):
    table.attrs["y"], table.loc[0, "x"] = number, number


# What makes one, what labels it in place, and what reads the labels.
LABELLED = {
    "RDKit": (
        molecule,
        label_molecule,
        lambda it: (
            it.GetPropsAsDict(),
            it.GetAtomWithIdx(0).GetDoubleProp("q"),
            it.GetConformer().GetPositions()[0, 0],
        ),
    ),
    "ASE": (
        lambda: ase.build.molecule("H2"),
        label_atoms,
        lambda it: (it.info, it.positions[0, 0], it.note, len(it.constraints), it.get_potential_energy()),
    ),
    "pymatgen": (
        lambda: Structure(Lattice.cubic(3), ["Fe"], [[0, 0, 0]]),
        label_structure,
        lambda it: (it.site_properties, it.properties, it.cart_coords.tolist()),
    ),
    "PyG": (lambda: Data(x=torch.zeros(2)), label_graph, lambda it: (it.y, it.x.tolist(), it.x.unit)),
    "pandas": (lambda: pd.DataFrame({"x": [0.0]}), label_frame, lambda it: (it.attrs, it.x.tolist())),
    "xarray": (
        lambda: xr.Dataset({"x": ("t", [0.0])}),
        label_grid,
        lambda it: (it.y.item(), it.x.item(), it.attrs),
    ),
}


@pytest.mark.parametrize("name", LABELLED)
def test_an_object_keeps_its_labels_as_an_argument_as_a_result_and_when_changed(name, caplog):
    make, label, read = LABELLED[name]

    def labelled(number, label=label):
        label(value := make(), number)
        return value

    for number in 1.0, 2.0, 1.0:
        wanted = read(labelled(number))
        assert on_rank0(read)(labelled(number)) == wanted
        assert read(on_rank0(labelled)(number)) == wanted
        assert read(labelled(number, on_rank0(label))) == wanted
    assert caplog.text.count("cache hit") == 3 and warnings_in(caplog) == []


def test_a_result_from_a_dask_cluster_is_not_stored(cache_dir, caplog):
    import distributed

    with distributed.Client(n_workers=1, processes=True, host="127.0.0.1", dashboard_address=None):
        for number in (1, 3):
            Path("n").write_text(str(number))
            assert on_rank0(lambda: dask.delayed(Path("n").read_text)().compute())() == str(number)
    assert "not cached" in caplog.text and not list(cache_dir.glob("*.r0"))


def test_a_change_to_lazily_opened_data_and_to_a_dataset_with_cached_items_is_repeated(caplog):
    def normalise(grid, graphs):
        grid["x"].values[:] -= 1
        graphs._data.x -= 1
        graphs._data_list = None

    write(3)
    InMemoryDataset.save([Data(x=torch.ones(1))] * 2, "graphs.pt")
    for _ in range(2):
        (graphs := InMemoryDataset()).load("graphs.pt")
        with xr.open_dataset("a.nc") as grid:
            graphs[0], on_rank0(normalise)(grid, graphs)
            assert (grid.x.item(), graphs[0].x.item()) == (2, 0)
    assert "cache hit" in caplog.text
