"""Builders that several test modules use."""

import numpy as np
import reference
lazy import pandas as pd

import tagi_cy as tg
from tagi_cy._core.compile import dense_layers

ACTIVATIONS = [tg.ReLU(), tg.LeakyReLU(0.2), tg.GELU()]
ACTIVATIONS_AND_RULES = [(layer, rule) for layer in ACTIVATIONS for rule in layer.rules]
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}


def dense(widths, activation=ACTIVATIONS[0], **options):
    return tg.Network(dense_layers(widths, activation), **options)


def randomise_variances(net, seed=0):
    rng = np.random.default_rng(seed)
    for layer in linear_layers(net):
        layer.weight_var *= rng.uniform(0.1, 1, layer.weight_var.shape)
        layer.bias_var *= rng.uniform(0.1, 1, layer.bias_var.shape)
    return net


def linear_layers(net):
    return [layer for layer in net.layers if isinstance(layer, tg.Linear)]


def all_parameters(net):
    return [array for layer in linear_layers(net) for array in reference.parameters(layer)]


def flat_parameters(net):
    return np.concatenate([array.ravel() for array in all_parameters(net)])


def toy_data(n, n_inputs=3, n_outputs=2, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, n_inputs))
    mixing = np.random.default_rng(99).normal(size=(n_inputs, n_outputs)) / np.sqrt(n_inputs)
    return x, np.sin(x @ mixing) + noise * rng.normal(size=(n, n_outputs))


def random_covariance(rng, width, rank=None):
    factor = rng.normal(size=(width, rank or width)) / np.sqrt(rank or width)
    return factor @ factor.T


def assert_close(actual, expected, tolerance):
    """Within the tolerance of the largest expected entry."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def runs(n, seed=0, noise=0.0):
    """A smooth simulator of three inputs, in units far from one."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, (n, 3))
    y = np.sin(2.5 * u[:, 0]) * (1 + u[:, 1] ** 2) + np.cos(3 * u[:, 1] * u[:, 2])
    return u * [1e-3, 5, 200] + [0, 20, -1e4], 300 + 40 * (y + noise * rng.normal(size=n))


def everything(n=24, seed=0):
    """Curves of a rate and a kind, with gradients. The last third is of the higher fidelity."""
    rng, times = np.random.default_rng(seed), np.linspace(0.1, 2, 260)
    rate, kind, costly = rng.uniform(0.5, 2, (n, 1)), np.arange(n) % 3, np.arange(n) >= 2 * n // 3
    y = (1 + kind[:, None] / 2 + 0.2 * costly[:, None] * times) * np.exp(-rate * times)
    x = pd.DataFrame({"rate": rate[:, 0], "kind": np.array(["b", "a", "c"])[kind]})
    gradients = np.stack([-times * y, np.nan * y], axis=2)
    return x, y, {"fidelity": costly.astype(int), "gradients": gradients}


def _block(n_in, n_out):
    branch = [tg.Conv2d(n_in, n_out, 3, padding=1), tg.BatchNorm(n_out), tg.GELU()]
    return tg.Residual(branch, [tg.Conv2d(n_in, n_out, 1)] if n_in != n_out else [])


IMAGE_NETWORKS = {
    "strided": (
        (2, 7, 6),
        [tg.Conv2d(2, 5, (3, 2), (2, 1), (1, 0)), tg.ReLU(), tg.Conv2d(5, 3, 2, 2, 1)],
    ),
    "normalised": (
        (1, 6, 6),
        [
            *(tg.Conv2d(1, 4, 3), tg.BatchNorm(4), tg.GELU(), tg.AvgPool2d(3, 2, 1)),
            *(tg.Flatten(), tg.BatchNorm(16), tg.Linear(16, 3)),
        ],
    ),
    "pooled": (
        (3, 5, 8),
        [
            *(tg.MaxPool2d((1, 2)), tg.Conv2d(3, 17, 2), tg.GELU(), tg.MaxPool2d(3, 2, 1)),
            *(tg.Flatten(), tg.Linear(68, 2)),
        ],
    ),
    "residual": (
        (2, 4, 3),
        [_block(2, 2), tg.Residual([_block(2, 3), _block(3, 2)]), tg.Flatten(), tg.Linear(24, 2)],
    ),
    "decoder": (
        (3,),
        [
            *(tg.Linear(3, 24), tg.PReLU(), tg.Reshape((4, 2, 3))),
            *(tg.ConvTranspose2d(4, 3, (3, 2), 2, (1, 0), (1, 0)), tg.PReLU(3)),
            *(tg.Upsample((1, 2), "linear"), tg.Slice(1, None, 3, axis=2), tg.Conv2d(3, 1, 3)),
        ],
    ),
    "sequences": (
        (2, 9),
        [
            *(tg.Conv1d(2, 5, 3, 2, 1), tg.ELU(0.7), tg.MaxPool1d(2, 1), tg.RMSNorm(5)),
            *(tg.Mish(), tg.ConvTranspose1d(5, 2, 3, 2), tg.Upsample(3), tg.AvgPool1d(4, 3, 1)),
        ],
    ),
    "skips": (
        (2, 4, 4),
        [
            tg.Concatenate(
                [
                    [],
                    [tg.Conv2d(2, 3, 2, 2), tg.SELU(), tg.ConvTranspose2d(3, 2, 2, 2)],
                    [tg.PReLU(2), tg.Residual([tg.ConvTranspose2d(2, 2, 3, 1, 1)]), tg.Slice(1, 2)],
                ]
            ),
            *(tg.LayerNorm((5, 4, 4)), tg.Conv2d(5, 3, 3), tg.Softmax(), tg.Rescale((3, 2, 2))),
        ],
    ),
    "units": (
        (5,),
        [
            *(tg.Linear(5, 19), tg.Residual([tg.LayerNorm(19), tg.Linear(19, 19), tg.TanhGELU()])),
            tg.Gather(np.arange(12).reshape(2, 6) ** 2 % 19, np.linspace(-1, 1, 12).reshape(2, 6)),
            *(tg.Concatenate([[tg.Softmax()], [tg.RMSNorm(6), tg.Exp()]]), tg.Linear(12, 2)),
        ],
    ),
    "larger than a tile, transposed": (
        (530, 3, 2),
        [
            tg.ConvTranspose2d(530, 3, 7, 6),
            tg.GELU(),
            tg.ConvTranspose2d(3, 31, 3),
            tg.AvgPool2d(9),
        ],
    ),
    "larger than a tile": (
        (31, 14, 12),
        [tg.Conv2d(31, 3, 3), tg.GELU(), tg.Conv2d(3, 530, 4, 4), tg.Flatten(), tg.Linear(3180, 2)],
    ),
}


def small_sampled(kind, n_inputs=3, n_outputs=2, **options):
    if kind is tg.VariationalNetwork:
        first = tg.VariationalLinear(n_inputs, 19, mean_activation=tg.GELU())
        return kind([first, tg.VariationalLinear(19, n_outputs)], **options)
    own = {tg.Ensemble: {"members": 5}, tg.Hypermodel: {"index_size": 4}}.get(kind, {})
    layers = [tg.Linear(n_inputs, 19), tg.GELU(), tg.Linear(19, n_outputs)]
    return kind(layers, **own | options)


SAMPLED = [tg.VariationalNetwork, tg.BayesByBackprop, tg.MCDropout, tg.Ensemble, tg.Hypermodel]


def central_differences(model, x, steps):
    columns = [
        (model.predict(x + move).mean - model.predict(x - move).mean) / (2 * move.sum())
        for move in np.diag(steps)
    ]
    return np.stack(columns, axis=-1)


def read_only(array, _folder):
    array = array.copy()
    array.flags.writeable = False
    return array


def memory_map(array, folder):
    path = folder / f"{array.shape[1]}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def unaligned(array, _folder):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


FORMS = {
    "list": lambda a, _: a.tolist(),
    "integers": lambda a, _: a.astype(np.int16),
    "float32": lambda a, _: a.astype(np.float32),
    "big-endian": lambda a, _: a.astype(">f8"),
    "fortran": lambda a, _: np.asfortranarray(a),
    "strided": lambda a, _: np.repeat(a[::-1], 2, axis=1)[::-1, ::2],
    "frame": lambda a, _: pd.DataFrame(a),
    "nullable frame": lambda a, _: pd.DataFrame(a).astype("Int64"),
    "read-only": read_only,
    "memory map": memory_map,
    "unaligned": unaligned,
}
