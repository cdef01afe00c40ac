import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.project import Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The threads of BLAS and torch spin while they wait, in every process, and tests' arrays are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background job ignores Ctrl-C, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Every test, and every process that it starts, gets an empty cache."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RANK0UTIL_CACHE_DIR", str(directory))
    return directory


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `datasets` and `oom`: real files that are not part of the project."""
    folder = os.environ.get("RANK0UTIL_TEST_DATA")
    if not folder:
        pytest.skip("RANK0UTIL_TEST_DATA is not set")
    return Path(folder).resolve()
