import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from support import assert_close, toy_data

import tagi_cy as tg

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("pytagi"), reason="needs pytagi")
X = toy_data(8)[0].astype(np.float32)


def imported(*activations):
    """The network, and pytagi's own mean and variance."""
    from pytagi import nn

    first, second = (getattr(nn, name)() for name in activations)
    model = nn.Sequential(
        nn.Linear(3, 9), first, nn.Linear(9, 5, bias=False), second, nn.Linear(5, 2)
    )
    return tg.from_pytagi(model), np.reshape(model(X.ravel()), (2, 8, 2))


@pytest.fixture(scope="module")
def elsewhere():
    """pytagi loads its own MPI and can crash, so it gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *names: pool.submit(imported, *names).result()


@pytest.mark.parametrize("name", ["ReLU", "MixtureReLU", "Tanh", "Sigmoid"])
def test_means_and_variances_are_pytagis(name, elsewhere):
    net, (mean, var) = elsewhere(name, name)
    assert_close(net.predict(X).mean, mean, 1e-5)
    assert_close(net.predict(X).epistemic_var, var, 1e-4)


def test_what_has_no_layer_is_refused_by_name(elsewhere):
    with pytest.raises(ValueError, match="MixtureTanh"):
        elsewhere("MixtureTanh", "ReLU")
    with pytest.raises(ValueError, match="one rule"):
        elsewhere("MixtureReLU", "Tanh")
