"""Seeded odd shapes, strides, magnitudes and damage: each gives a right answer or a clear error."""

import copy
import json
import random
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import reference
from scipy import stats
from support import SAMPLED, TOLERANCE, assert_close, small_sampled

import tagi_cy as tg

SAVED = sorted((Path(__file__).parents[1] / "saved").glob("*.tagi"))
SMOOTH = [tg.GELU(), *(kind() for kind in reference.SMOOTH)]


def odd_view(array, rng):
    """The same numbers, reversed, spread out, transposed or unaligned in memory."""
    unaligned = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    return [
        array[::-1].copy()[::-1],
        np.repeat(array, 3, axis=-1)[..., ::3],
        np.asfortranarray(array),
        array.astype(array.dtype.newbyteorder()),
        unaligned,
    ][rng.integers(5)]


def random_network(rng):
    shape = (
        tuple(rng.integers(1, [20, 9, 9]).tolist())
        if rng.random() < 0.6
        else (int(rng.integers(1, 70)),)
    )
    layers, now = [], shape
    for _ in range(rng.integers(1, 6)):
        width = int(rng.choice([1, 2, 15, 16, 17, 37]))
        choices = [SMOOTH[rng.integers(len(SMOOTH))], tg.BatchNorm(now[0])]
        if len(now) == 3:
            size, stride = (tuple(rng.integers(1, np.add(now[1:], 1)).tolist()) for _ in range(2))
            conv = tg.Conv2d(now[0], width, size, stride, int(rng.integers(3)))
            block = tg.Residual([tg.Conv2d(now[0], now[0], 3, padding=1), tg.GELU()])
            choices += [conv, conv, block, tg.AvgPool2d(size, stride), tg.Flatten()]
        else:
            choices += [tg.Linear(now[0], width)] * 2 + [tg.Residual([tg.Linear(now[0], now[0])])]
        layers.append(choices[rng.integers(len(choices))])
        now = layers[-1].output_shape(now)
    return [*layers, tg.Flatten(), tg.Linear(int(np.prod(now)), int(rng.integers(1, 5)))], shape


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_on_odd_arrays(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("TAGI_CY_SIMD", rng.choice(tg._kernels.simd.cpu.instruction_sets()))
    (layers, shape), dtype = random_network(rng), ["float32", "float64"][seed % 2]
    options = {"rule": "linear", "dtype": dtype, "seed": seed}
    net, calibrated = (
        tg.Network(layers, input_shape=shape, calibrate=on, **options) for on in (False, True)
    )
    x = rng.normal(size=(rng.choice([1, 3, 33, 70]), *shape))
    y = rng.normal(size=(len(x), net.n_outputs))
    data = odd_view(x, rng), odd_view(y, rng), 1.0, 2, int(rng.integers(1, 50))
    np.testing.assert_array_equal(
        calibrated.fit(*data).predict_mean(x), net.fit(*data).predict_mean(x)
    )
    mean, var = reference.image_moments(net.layers, x, 0 * x)
    p = net.predict(odd_view(x, rng))
    assert_close(p.mean, mean, 10 * TOLERANCE[dtype])
    assert_close(p.epistemic_var, var, 10 * TOLERANCE[dtype])
    if max(net._plan.widths) < 700:
        cov = net.propagate(odd_view(x[:2], rng), std=0.3, rule="exact").cov
        assert np.linalg.eigvalsh(cov).min() > -1e-7 * cov.max()
    sampled = tg.Hypermodel(layers, input_shape=shape, index_size=2, passes=2, dtype=dtype)
    values = sampled.fit(odd_view(x, rng), y, epochs=1).sample(odd_view(x, rng), 3)
    assert_close(values[:, -1:], sampled.sample(x[-1:], 3), 10 * TOLERANCE[dtype])


def every_model(dtype):
    yield from (small_sampled(kind, dtype=dtype) for kind in SAMPLED)
    for activation in tg.ReLU(), *SMOOTH:
        yield tg.Network(
            [tg.Linear(3, 9), tg.BatchNorm(9), activation, tg.Linear(9, 2)], dtype=dtype
        )


@pytest.mark.parametrize("power", [-300, -40, -18, 9, 18, 30, 38, 100, 160, 307])
@pytest.mark.slow
def test_any_magnitude_gives_finite_numbers_or_an_error_and_spares_the_model(power, dtype):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (20, 3)), rng.uniform(-1, 1, (20, 2))
    big = x * 10.0**power
    for model in every_model(dtype):
        calls = [
            lambda m: m.predict(big).std,
            lambda m: m.jacobian(big),
            lambda m: m.draw(0)(big),
            lambda m: m.fit(big, y, epochs=2).predict(big).std,
            lambda m: m.fit(x, y * 10.0**power, epochs=2).predict(x).std,
        ]
        if hasattr(model, "propagate"):
            calls += [
                lambda m: m.propagate(big, std=1, tolerance=None).cov,
                lambda m: m.propagate(x, std=abs(big), tolerance=None).cov,
                lambda m: m.propagate(big[:2], std=1, tolerance=0.1).cov,
                lambda m: m.propagate(x[:2], std=abs(big[:2]), tolerance=0.1).cov,
            ]
        for call in calls:
            twin = copy.deepcopy(model)
            try:
                assert np.isfinite(call(twin)).all()
            except (ValueError, FloatingPointError) as error:
                assert "too large" in str(error) or "not finite" in str(error)
            copy.deepcopy(twin)  # which checks every parameter


def test_studies_of_inputs_of_any_size_give_finite_numbers():
    x = np.random.default_rng(0).uniform(1, 2, (30, 2))
    for scale in 1e-100, 1e100:
        model = tg.Surrogate(iterations=9).fit(x * scale, x[:, 0] * x[:, 1] * scale)
        inputs = tg.Inputs([stats.uniform(scale, scale)] * 2)
        assert tg.propagate(model, inputs, tolerance=0.01).mean / scale == pytest.approx(2.25, 0.02)
        np.testing.assert_allclose(tg.sobol(model, inputs).first, 0.49, atol=0.05)
        np.testing.assert_allclose(tg.gradient(model, inputs).mean, 1.5, atol=0.1)
        np.testing.assert_allclose(tg.minimize(model, inputs).x / scale, 1, atol=0.05)


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


def altered(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        document = json.loads(old.read("model.json"))
        change(document["model"], [name for name in old.namelist() if name != "model.json"])
        for name in old.namelist():
            new.writestr(name, json.dumps(document) if name == "model.json" else old.read(name))
    return target


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_file_with_an_altered_description_is_refused_or_works(path, tmp_path):
    rng, model = random.Random(0), tg.load(path)
    x = np.ones((2, getattr(model, "network", model).n_inputs))

    def change(state, arrays):
        node, key = rng.choice(list(places(state)))
        node[key] = rng.choice(
            [None, -1, 0, 3, 10**15, 1e300, "x", [], {}, {"$array": rng.choice(arrays)}]
        )

    for _ in range(150):
        try:
            with warnings.catch_warnings(action="ignore"):
                damaged = tg.load(altered(path, tmp_path / "model.tagi", change))
        except (ValueError, MemoryError) as error:
            assert "damaged" in str(error) or "would need" in str(error)
            continue
        try:
            result = (
                damaged.predict_proba(x)
                if isinstance(damaged, tg.Classifier)
                else damaged.predict(x).std
            )
            assert np.isfinite(result).all()
        except (ValueError, FloatingPointError) as error:
            assert "not fitted" in str(error) or "overflows" in str(error)


CAPPED = """
import resource, sys, tagi_cy as tg
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30,) * 2)
for path in sys.argv[1:]:
    try:
        tg.load(path)
    except ValueError as error:
        print("damaged" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
def test_absurd_sizes_and_nesting_are_refused_under_a_memory_cap(tmp_path):
    def nest(state, _):
        for _ in range(150):
            state["layers"] = [
                {"kind": "Residual", "settings": {"layers": state["layers"]}, "arrays": {}}
            ]

    def widen(state, _):
        state["fitted"]["posterior"][1]["ensembles"][0]["members"][0]["architecture"][0][1:-1] = [
            9000
        ] * 3

    changes = [
        ("network", nest),
        ("network", lambda state, _: state.update(input_shape=[2**20] * 3)),
        ("network", lambda state, _: state["layers"].extend(state["layers"][1:2] * 5000)),
        ("full", widen),
        ("hypermodel", lambda state, _: state["settings"].update(index_size=10**9)),
        ("ensemble", lambda state, _: state["settings"].update(members=10**9)),
    ]
    paths = [
        altered(SAVED[0].with_name(f"1-{name}.tagi"), tmp_path / f"{k}.tagi", change)
        for k, (name, change) in enumerate(changes)
    ]
    printed = subprocess.run(
        [sys.executable, "-c", CAPPED, *paths], cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    assert printed.stdout.split() == [b"True"] * len(paths)
