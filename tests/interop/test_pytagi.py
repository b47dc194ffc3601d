"""pytagi runs in the interpreter that PYTAGI_PYTHON names, and reports its layers."""

import json
import os
import subprocess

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

first, second = (getattr(nn, name)() for name in sys.argv[1:])
model = nn.Sequential(nn.Linear(3, 9), first, nn.Linear(9, 5, bias=False), second, nn.Linear(5, 2))
model.params_to_host()
fields = "input_size", "output_size", "bias", "mu_w", "var_w", "mu_b", "var_b"
layers = [(type(each).__name__, {f: getattr(each, f) for f in fields}) for each in model.layers]
print(json.dumps(layers), flush=True)
for line in sys.stdin:
    print(json.dumps(model(np.float32(json.loads(line))), default=np.ndarray.tolist), flush=True)
"""


class Remote(subprocess.Popen):
    """A Sequential in the other interpreter."""

    def __init__(self, *activations):
        command = os.environ["PYTAGI_PYTHON"], "-c", SCRIPT, *activations
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.layers = [type(name, (), own)() for name, own in json.loads(self.stdout.readline())]

    output_z_buffer = None

    def params_to_host(self):
        pass

    def __call__(self, x):
        self.output_z_buffer = x
        print(json.dumps(x.tolist()), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


def imported(*activations):
    """The network, and pytagi's own mean and variance."""
    with Remote(*activations) as model:
        model(X.ravel())
        return tg.from_pytagi(model), np.reshape(model(X.ravel()), (2, 8, 2))


@pytest.mark.parametrize("name", ["ReLU", "MixtureReLU", "Tanh", "Sigmoid"])
def test_means_and_variances_are_pytagis(name):
    net, (mean, var) = imported(name, name)
    assert_close(net.predict(X).mean, mean, 1e-5)
    assert_close(net.predict(X).epistemic_var, var, 1e-4)


def test_a_model_that_is_not_what_its_layers_say_is_refused():
    with Remote("ReLU", "ReLU") as model:
        with pytest.raises(ValueError, match="Call the model on one batch first"):
            tg.from_pytagi(model)
        model(X.ravel())
        model.layers[-1].var_b = [2 * var for var in model.layers[-1].var_b]
        with pytest.raises(ValueError, match="differs"):
            tg.from_pytagi(model)


def test_what_has_no_layer_is_refused_by_name():
    with pytest.raises(ValueError, match="MixtureTanh"):
        imported("MixtureTanh", "ReLU")
    with pytest.raises(ValueError, match="one rule"):
        imported("MixtureReLU", "Tanh")
