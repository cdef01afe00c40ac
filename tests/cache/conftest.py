import pytest

from tests.cache.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
