import bz2
import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rank0util.atoms.readers import text
from rank0util.atoms.readers.bounds import MAX_LINE_BYTES
from rank0util.base.errors import DatasetError


def all_lines(path):
    lines = text.Lines(str(path))
    return [(lines.number, line) for line in iter(lines.line, None)]


@given(
    st.lists(st.text("ab #\té", max_size=6), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(4, 20),
)
def test_lines_do_not_depend_on_endings_encoding_or_piece_size(
    tmp_path, monkeypatch, lines, ending, encoding, piece
):
    monkeypatch.setattr(text, "PIECE_BYTES", piece)
    (tmp_path / "a").write_bytes(ending.join(lines).encode(encoding))
    wanted = [(n, f"{line}\n".encode()) for n, line in enumerate(lines, 1) if line.strip()[:1] not in "#"]
    assert all_lines(tmp_path / "a") == wanted


def test_endless_lines_and_gaps_are_refused(tmp_path):
    (tmp_path / "long").write_bytes(b"a\n" + b"b" * (MAX_LINE_BYTES + 1))
    with pytest.raises(DatasetError, match="line 2: the line is longer than the limit"):
        all_lines(tmp_path / "long")
    (tmp_path / "blank").write_bytes(gzip.compress(b"\n" * 2**20) * 1000)
    with pytest.raises(DatasetError, match="blank or comment lines in a row"):
        all_lines(tmp_path / "blank")


def test_a_decompression_bomb_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(bz2.compress(b"1" * 2**22) * 1000)
    with pytest.raises(DatasetError, match="past the limit of 2,000 times"):
        sum(map(len, text.stored_bytes(str(tmp_path / "a"))))


@pytest.mark.parametrize(
    ("word", "value"), [("1.5D+01", 15), ("-1d-1", -0.1), ("2.*^-3", 0.002), ("+.5", 0.5)]
)
def test_numbers(word, value):
    assert text.parse_numbers(f"1 {word}") == [1, value]


@pytest.mark.parametrize("word", ["1_0", "1,5", "0x10", "1.2.3", "1-2", "\N{ARABIC-INDIC DIGIT ONE}", "***"])
def test_what_only_python_or_c_takes_for_a_number_is_refused(word):
    with pytest.raises(ValueError, match="is not a number"):
        text.parse_numbers(word)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("piece", [7, 2**20])
def test_joined_streams_are_all_read_or_refused(tmp_path, monkeypatch, compress, piece):
    monkeypatch.setattr(text, "PIECE_BYTES", piece)
    plain, path = b"%d\n" % 3**999, tmp_path / "a"
    whole = compress(plain)
    path.write_bytes(compress(b"") + whole + bytes(12) + whole + bytes(4))
    assert b"".join(text.stored_bytes(str(path))) == plain * 2
    for rest in whole[: len(whole) // 2], whole[: len(whole) // 2] + whole:
        path.write_bytes(whole + rest)
        with pytest.raises(DatasetError, match="truncated or damaged"):
            list(text.stored_bytes(str(path)))
