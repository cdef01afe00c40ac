import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Or a string might name one of the project's folders."""
    monkeypatch.chdir(tmp_path)
