import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from xml.etree import ElementTree

import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from rank0util.cache import Cache
from rank0util.cli import main
from tests.atoms.samples import structures, write_system, write_xyz


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def system(tmp_path):
    return write_system(tmp_path / "data" / "water")


def test_the_commands_and_the_function_share_an_entry(command, system, caplog):
    status, table, _ = command("stats", system, "--cutoff", "4")
    assert (status, table.splitlines()[0]) == (0, "4 frames, 24 atoms, 2 types (computed)")
    report = dataset_stats(system, 4.0)
    (neighbors,) = report.neighbors
    assert report.cached
    assert f"Minimum distance {neighbors.min_distance:.6f}" in table
    assert json.loads(command("stats", system, "--cutoff", "4", "--json")[1]) == report.to_dict()
    assert "(cache hit)" in command("stats", system, "--cutoff", "4")[1]

    caplog.clear()
    oxygen, hydrogen = neighbors.max_per_type.values()
    for flags, sizes in [
        ([], [oxygen, hydrogen]),
        (["-t", "H", "C", "O"], [hydrogen, 0, oxygen]),
        (["--mixed-type"], [neighbors.max_total]),
    ]:
        lines = f"min_nbor_dist: {neighbors.min_distance:f}\nmax_nbor_size: {np.array(sizes)}\n"
        assert command("neighbor-stat", "-s", system, "-r", "4", *flags)[:2] == (0, lines)
    assert "computing" not in caplog.text


def test_neighbor_stat_keeps_the_place_of_a_type_that_no_atom_has(command, tmp_path):
    system = write_system(tmp_path / "s", type_map=["O", "Xe", "H"], types=[0, 2, 2])
    assert (
        command("neighbor-stat", "-s", system, "-r", "0.1")[1]
        == "min_nbor_dist: inf\nmax_nbor_size: [0 0 0]\n"
    )


def spoil_coordinate(system):
    file = system / "set.000" / "coord.npy"
    coordinates = np.load(file)
    coordinates[2, 4] = np.nan
    np.save(file, coordinates)


def truncate(system):
    file = system / "set.000" / "coord.npy"
    file.write_bytes(file.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("spoil", "words", "cause"),
    [
        (None, ["nowhere", "--cutoff", "4"], "nowhere"),
        (None, ["empty", "--cutoff", "4"], "empty"),
        (truncate, ["data", "--cutoff", "4"], "coord.npy"),
        (spoil_coordinate, ["data", "--cutoff", "4"], "water, frame 2: atom 1 has a non-finite coordinate"),
        (None, ["data", "--cutoff", "0"], "the cutoff must be positive"),
        (None, ["data", "--cutoff", "4", "nan"], "the cutoff must be"),
        (None, ["data", "--cutoff", "5000"], "periodic images"),
        (None, ["data", "--cutoff", "4", "--threads", "0"], "threads"),
        (None, ["data", "--cutoff", "4", "--device", "cuda"], "no index"),
        (None, ["data", "--cutoff", "4", "--type-map", "O", "O"], "twice"),
        (None, ["data", "--cutoff", "4", "--output", "no/such.json"], "cannot write no/such.json"),
        (None, ["data", "--cutoff", "4", "--plot", "picture.doc"], "image format"),
        (None, ["data", "--cutoff", "4", "--plot", "needs-latex.pgf"], "image format"),
        (None, ["data", "--cutoff", "4", "--plot", "a.png", "--output", "a.png"], "the same file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_report(
    command, system, tmp_path, cache_dir, monkeypatch, spoil, words, cause
):
    write_system(tmp_path / "data" / "a sound one", seed=1)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    if spoil:
        spoil(system)
    status, out, error = command("stats", *words)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert cause in error
    stored = [Cache(cache_dir).load(path.stem).header["name"] for path in cache_dir.glob("*.r0")]
    assert stored == ["shard of dataset_stats"] * bool(spoil)  # that of the sound system


def test_cache_flags(command, system, tmp_path, cache_dir):
    for _ in range(2):
        assert "(computed)" in command("stats", system, "--cutoff", "4", "--no-cache")[1]
    command("stats", system, "--cutoff", "4", "--cache-dir", tmp_path / "own")
    assert dataset_stats(system, 4, cache=tmp_path / "own").cached
    assert not list(cache_dir.iterdir())


def test_strict_fails_on_a_problem_and_still_reports(command, tmp_path):
    frames = structures(3)
    assert command("stats", write_xyz(tmp_path / "a.xyz", frames), "--cutoff", "4", "--strict")[0] == 0
    frames[1].positions[3] = frames[1].positions[2]
    words = ["stats", write_xyz(tmp_path / "a.xyz", frames), "--cutoff", "4"]
    status, table, _ = command(*words)
    assert status == 0
    assert "a.xyz, frame 1: atoms 2 and 3 overlap" in table
    status, out, error = command(*words, "--strict", "--json")
    assert (status, json.loads(out)["problem_count"]) == (1, 1)
    assert "frame 1: atoms 2 and 3 overlap" in error


def test_sel_says_what_would_be_truncated(command, system):
    (neighbors,) = dataset_stats(system, 4).neighbors
    most = neighbors.max_total
    share = neighbors.histogram[-1] / 24
    assert (
        f"truncates {100 * share:.3g}% of" in command("stats", system, "--cutoff", "4", "--sel", most - 1)[1]
    )
    item = json.loads(command("stats", system, "--cutoff", "4", "--sel", most, 0, "--json")[1])["neighbors"][
        0
    ]
    assert item["truncated"] == [{"type": "O", "sel": most, "share": 0}, {"type": "H", "sel": 0, "share": 1}]
    assert "one for each" in command("stats", system, "--cutoff", "4", "--sel", 1, 2, 3)[2]


def test_output_saves_the_report_but_never_over_the_data(command, tmp_path):
    data = write_xyz(tmp_path / "é a.xyz", structures(3))
    _, printed, _ = command("stats", data, "--cutoff", "4", "--json", "--output", tmp_path / "report.json")
    assert (tmp_path / "report.json").read_text() == printed
    before = data.read_bytes()
    assert command("stats", data, "--cutoff", "4", "--output", data)[0] == 1
    assert "will not write" in command("stats", data.parent, "--cutoff", "4", "--output", data)[2]
    assert data.read_bytes() == before


def test_a_name_that_the_terminal_cannot_show_is_escaped(command, tmp_path):
    data = write_xyz(tmp_path / "a.xyz", structures(2)).rename(tmp_path / os.fsdecode(b"caf\xe9.xyz"))
    assert "caf\\udce9.xyz" in command("stats", data, "--cutoff", "4")[1]


def test_the_plot_shows_type_names_as_text(command, tmp_path):
    system = write_system(tmp_path / "s", type_map=["$\\x$", "_No"])
    assert command("stats", system, "--cutoff", "3", "4", "--plot", tmp_path / "p.svg")[0] == 0
    texts = ["".join(node.itertext()) for node in ElementTree.parse(tmp_path / "p.svg").findall(".//{*}text")]
    for name in ("$\\x$", "_No"):
        assert texts.count(name) == 2
        assert sum(text.startswith(f"{name}, at most") for text in texts) == 2


def test_a_lone_atom_without_labels_can_be_shown_and_plotted(command, tmp_path):
    (tmp_path / "a.xyz").write_text("1\n\nH 0 0 0\n")
    status, table, _ = command("stats", tmp_path / "a.xyz", "--cutoff", "3", "--plot", tmp_path / "p.png")
    assert (status, (tmp_path / "p.png").read_bytes()[1:4]) == (0, b"PNG")
    assert "Atoms with no neighbor: 1" in table


def test_a_cpu_run_imports_no_optional_package_and_not_torch(system, tmp_path):
    xyz = write_xyz(tmp_path / "a.xyz", structures(2))
    code = (
        "import sys; from rank0util.cli import main; main(sys.argv[1:]); "
        "print(sorted({'torch', 'ase', 'h5py', 'lmdb', 'matplotlib'} & set(sys.modules)))"
    )
    words = [sys.executable, "-c", code, "stats", system, xyz, "--cutoff", "4"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.endswith("\n[]\n")
    assert "scanning" not in result.stderr


def test_a_terminal_gets_a_progress_bar(system):
    terminal, screen = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    words = [sys.executable, "-m", "rank0util", "stats", system, "--cutoff", "4", "--json"]
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=screen, timeout=120, check=True)
    shown = os.read(terminal, 1 << 16)
    os.close(terminal)
    os.close(screen)
    assert b"scanning:   0%" in shown
    assert json.loads(result.stdout)["frames"] == 4


def test_an_export_goes_to_stdout_or_to_the_output_file_with_its_instructions(command, system, tmp_path):
    words = ["stats", system, "--cutoff", "4", "--export", "mace"]
    status, printed, advice = command(*words)
    assert (status, json.loads(printed)["r_max"]) == (0, 4)
    assert "--statistics_file" in advice
    _, table, _ = command(*words, "--output", tmp_path / "mace.json")
    assert (tmp_path / "mace.json").read_text() == printed
    assert table.index("Neighbors within 4") < table.index(str(tmp_path / "mace.json"))
    assert "would both be printed" in command(*words, "--json")[2]


def test_control_characters_in_names_stay_text(tmp_path, capsys):
    path = tmp_path / "\x1b[31ma\nb.xyz"
    for text, status in ("2\n\nH 0 0 0\nH 0 0 0\n", 0), ("2\n", 1):
        path.write_text(text)
        assert main(["stats", str(path), "--cutoff", "3"]) == status
        printed = "".join(capsys.readouterr())
        assert r"\x1b[31ma\nb.xyz" in printed and "\x1b" not in printed


def test_the_flags_that_settle_a_file(tmp_path, capsys):
    (tmp_path / "a.xyz").write_text("2\nAtoms. Timestep: 0\n1 0 0 0\n1 0 0 0.9\n")
    (tmp_path / "b.cif").touch()
    flags = ["--cell", "1", "1", "1", "--units", "length=nm", "--exclude", "*.cif", "--unfinished", "--json"]
    assert main(["stats", str(tmp_path), "--cutoff", "3", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["neighbors"][0]["min_distance"] == pytest.approx(1)
