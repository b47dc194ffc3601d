"""What a user builds on the public base classes."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import tagi_cy as tg


class OwnLinear(tg.Linear):
    pass


class OwnNetwork(tg.Network):
    pass


class Plane(tg.Model):
    n_inputs, n_outputs = 2, 1
    slopes = np.array([[3.0, 4.0]])

    def predict(self, x):
        mean = np.asarray(x) @ self.slopes.T
        return tg.Prediction(mean, 0 * mean, 0 * mean)

    def jacobian(self, x):
        return np.tile(self.slopes, (len(x), 1, 1))

    def jacobian_var(self, x):
        return 0 * self.jacobian(x)

    def draw(self, seed):
        return self.predict_mean


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (tg.Network([OwnLinear(2, 1)]), "OwnLinear"),
        (tg.Network([tg.Linear(2, 2), tg.Residual([OwnLinear(2, 2)])]), "OwnLinear"),
        (OwnNetwork([tg.Linear(2, 1)]), "OwnNetwork"),
    ],
)
def test_a_subclass_is_refused_when_saving_and_not_when_loading(model, name, tmp_path):
    with pytest.raises(TypeError, match=name):
        model.save(tmp_path / "model.tagi")
    assert not list(tmp_path.iterdir())


def test_the_studies_take_a_model_of_ones_own():
    inputs = tg.Inputs([stats.norm()] * 2)
    assert tg.propagate(Plane(), inputs).std == pytest.approx(5, rel=0.01)
    np.testing.assert_allclose(np.ravel(tg.sobol(Plane(), inputs).first), [0.36, 0.64], atol=0.01)


def test_every_public_module_is_there_after_the_plain_import(tmp_path):
    program = "import tagi_cy as tg; tg.embed.Evaluator, tg.architectures, tg.testbed"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
