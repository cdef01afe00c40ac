import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each recovery from an out-of-memory error collects, and would go through all of torch's objects."""
    gc.freeze()
    yield
    gc.unfreeze()
