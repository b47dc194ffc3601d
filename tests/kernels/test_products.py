"""Each route of the register kernel, through a dense layer whose weights it reads transposed."""

import numpy as np
import pytest

import tagi_cy as tg


@pytest.mark.parametrize("n_inputs, n_outputs", [(70, 33), (192, 129), (300, 17), (257, 270)])
def test_any_number_of_rows_gives_numpys_product(n_inputs, n_outputs, dtype, every_instruction_set):
    rng, layer = np.random.default_rng(0), tg.Linear(n_inputs, n_outputs)
    layer.bias_mean = rng.normal(size=n_outputs)
    net = tg.Network([layer], dtype=dtype)
    weights, biases = net.layers[0].weight_mean, net.layers[0].bias_mean
    for rows in 1, 2, 4, 6, 8, 12, 16, 17, 24, 32, 48, 64:
        x = rng.normal(size=(rows, n_inputs))
        tolerance = 100 * np.finfo(dtype).eps
        np.testing.assert_allclose(net.predict_mean(x), x @ weights.T + biases, 0, tolerance)
