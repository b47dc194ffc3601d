"""pytagi runs in the interpreter that PYTAGI_PYTHON names, and reports its layers."""

import json
import os
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, toy_data

import tagi_cy as tg

pytestmark = pytest.mark.skipif("PYTAGI_PYTHON" not in os.environ, reason="needs pytagi")
X = toy_data(8)[0].astype(np.float32)
SCRIPT = """
import json, sys
import numpy as np
from pytagi import nn

x, names = json.load(sys.stdin)
first, second = (getattr(nn, name)() for name in names)
model = nn.Sequential(nn.Linear(3, 9), first, nn.Linear(9, 5, bias=False), second, nn.Linear(5, 2))
model.params_to_host()
fields = "input_size", "output_size", "bias", "mu_w", "var_w", "mu_b", "var_b"
layers = [(type(each).__name__, {f: getattr(each, f) for f in fields}) for each in model.layers]
print(json.dumps([layers, model(np.float32(x))], default=np.ndarray.tolist))
"""


def imported(*activations):
    """The network, and pytagi's own mean and variance."""
    given = json.dumps([X.ravel().tolist(), activations])
    text = subprocess.check_output(
        [os.environ["PYTAGI_PYTHON"], "-c", SCRIPT], input=given, text=True
    )
    layers, moments = json.loads(text)
    layers = [type(name, (), fields)() for name, fields in layers]
    model = SimpleNamespace(layers=layers, params_to_host=lambda: None)
    return tg.from_pytagi(model), np.reshape(moments, (2, 8, 2))


@pytest.mark.parametrize("name", ["ReLU", "MixtureReLU", "Tanh", "Sigmoid"])
def test_means_and_variances_are_pytagis(name):
    net, (mean, var) = imported(name, name)
    assert_close(net.predict(X).mean, mean, 1e-5)
    assert_close(net.predict(X).epistemic_var, var, 1e-4)


def test_what_has_no_layer_is_refused_by_name():
    with pytest.raises(ValueError, match="MixtureTanh"):
        imported("MixtureTanh", "ReLU")
    with pytest.raises(ValueError, match="one rule"):
        imported("MixtureReLU", "Tanh")
