import pytest


@pytest.fixture(autouse=True)
def scene_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SCENE", str(tmp_path_factory.mktemp("scene")))
