import inspect
import weakref

import numpy as np
import pytest

from rank0util import BatchTooLargeError
from rank0util.batching import adaptive_batch_size


def test_it_halves_frees_and_remembers():
    tried, alive = [], []

    @adaptive_batch_size(start=100)
    def train(batch_size, data, *, epochs=1):
        """Docs."""
        assert not any(reference() is not None for reference in alive)
        tried.append(batch_size)
        activations = np.ones(batch_size)
        alive.append(weakref.ref(activations))
        if batch_size > 20:
            raise MemoryError
        return batch_size, data, epochs

    assert train("a", epochs=3) == (12, "a", 3)
    assert train(data="b") == (12, "b", 1)
    assert tried == [100, 50, 25, 12, 12]
    assert (str(inspect.signature(train)), train.__doc__) == ("(data, *, epochs=1)", "Docs.")


def test_it_works_bare_and_on_methods():
    class Model:
        @adaptive_batch_size
        def fit(self, batch_size, data):
            return self, batch_size, data

    model = Model()
    assert model.fit("a") == (model, 1024, "a")


@pytest.mark.parametrize(
    ("error", "raised", "sizes"),
    [
        (MemoryError(), BatchTooLargeError, [4, 2, 1]),
        (RuntimeError("could not create a primitive"), RuntimeError, [4, 2, 1]),
        (KeyError("out of memory"), KeyError, [4]),
    ],
)
def test_what_is_raised_when_no_size_works(error, raised, sizes):
    tried = []

    @adaptive_batch_size(start=4)
    def train(batch_size):
        tried.append(batch_size)
        raise error

    for _ in range(2):
        with pytest.raises(raised) as caught:
            train()
        assert error in (caught.value, caught.value.__cause__)
    assert tried == 2 * sizes


def test_the_environment_fixes_the_size(monkeypatch):
    size = adaptive_batch_size(start=4)(lambda batch_size: batch_size)
    monkeypatch.setenv("RANK0UTIL_BATCH_SIZE", "7")
    assert size() == 7
    monkeypatch.delenv("RANK0UTIL_BATCH_SIZE")
    assert size() == 4


@pytest.mark.parametrize("function", [lambda: 0, lambda *, batch_size: 0, lambda batch_size: (yield)])
def test_functions_that_cannot_be_retried_are_refused(function):
    with pytest.raises(TypeError, match="adaptive_batch_size: "):
        adaptive_batch_size(start=4)(function)
