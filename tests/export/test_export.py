"""The exported C and Fortran, compiled and run beside Python."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from scipy.spatial.distance import cdist
from support import (
    ACTIVATIONS_AND_RULES,
    assert_close,
    dense,
    everything,
    random_covariance,
    runs,
    toy_data,
)

import tagi_cy as tg

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
STRICT = ["-Wall", "-Wextra", "-Werror"]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


class Compiled:
    def __init__(self, model, folder, more_flags=(), **options):
        header = tg.export_c(model, folder, **options)[0].read_text()
        flags = "-std=c99", "-pedantic", "-O1", "-shared", "-fPIC", *more_flags
        run("gcc", *flags, *STRICT, "tagi_model.c", "-lm", "-o", "model.so", cwd=folder)
        self.library = ctypes.CDLL(str(folder / "model.so"))
        self.work = [
            int(header.split(f"MODEL_{name} ")[1].split()[0]) for name in ("WORK", "PROPAGATE_WORK")
        ]

    def __call__(self, name, inputs, *shapes, status=0):
        """The scratch starts as NaN, and nothing past its stated size may change."""
        work = np.full(self.work[name == "propagate"] + 4096, np.nan)
        arrays = [*(np.array(a, float, order="C") for a in inputs), *map(np.empty, shapes), work]
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
        assert getattr(self.library, f"tagi_model_{name}")(*pointers) == status
        assert np.isnan(work[-4096:]).all()
        return arrays[len(inputs) : -1]


def check(model, x, folder):
    """A network's propagation is checked layer by layer here."""
    options = {"tolerance": None} if isinstance(model, tg.Network) else {}
    compiled, (width, size) = Compiled(model, folder, **options), (model.n_inputs, model.n_outputs)
    p, rng = model.predict(x), np.random.default_rng(0)
    unit, spread = np.std(p.mean), x.std(axis=0)

    def same(actual, expected, scale):
        np.testing.assert_allclose(
            actual / scale, np.reshape(expected, actual.shape) / scale, 0, 1e-10
        )

    for row in range(4):
        mean, epistemic, noise = compiled("predict", [x[row]], size, size, size)
        same(mean, p.mean[row], unit)
        same(compiled("mean", [x[row]], size)[0], p.mean[row], unit)
        same(np.sqrt([epistemic, noise]), np.sqrt([p.epistemic_var[row], p.noise_var[row]]), unit)
        same(
            compiled("gradient", [x[row]], (size, width))[0], model.jacobian(x[row]), unit / spread
        )
        cov = random_covariance(rng, width, 1 + row) * np.outer(spread, spread) / 4
        if options:
            shapes = size, (size, size), (width, size)
            mean, out, cross = compiled("propagate", [x[row], cov], *shapes)
            moments = model.propagate(x[row], cov, **options)
            same(mean, moments.mean, unit)
            same(out, moments.cov, unit**2)
            same(cross, moments.cross_cov, unit * spread[:, None])
    if not options:
        check_points(model, compiled, x[0], cov / 9)
    return compiled


def check_points(model, compiled, centre, cov):
    """The C's 1%, and Python's 0.3%."""
    width, size = model.n_inputs, model.n_outputs
    mean, out, cross = compiled("propagate", [centre, cov], size, (size, size), (width, size))
    moments = model.propagate(centre, cov, tolerance=0.003)
    std = moments.std[0]
    assert np.all(abs([mean - moments.mean[0], np.sqrt(np.diag(out)) - std] / std) < 0.013)
    assert np.all(abs(out - moments.cov[0]) < 0.03 * np.outer(std, std))
    assert np.all(abs(cross - moments.cross_cov[0]) <= 0.03 * np.outer(np.sqrt(np.diag(cov)), std))
    assert np.linalg.eigvalsh(out / np.outer(std, std)).min() > -1e-12


@pytest.mark.parametrize("kind", ["fixed", "prior", "calibrated", "one hidden layer"])
def test_a_network_meets_the_tolerance(kind, tmp_path):
    net, (x, y) = (
        dense([3, 12, 5] if kind == "one hidden layer" else [3, 12, 7, 9, 5]),
        toy_data(40, 3, 5),
    )
    net = net.layerwise().network if kind == "fixed" else net if kind == "prior" else net.fit(x, y)
    compiled, rng = Compiled(net, tmp_path), np.random.default_rng(0)
    for row in range(3):
        check_points(net, compiled, x[row], random_covariance(rng, 3, 1 + row))
    check_points(net, compiled, x[0], np.zeros((3, 3)) if kind != "fixed" else 1e-12 * np.eye(3))
    compiled("propagate", [x[0], 1e308 * np.eye(3)], 5, (5, 5), (3, 5), status=1)


@pytest.mark.parametrize(
    ("activation", "rule"),
    ACTIVATIONS_AND_RULES + [(kind(), "exact") for kind in (*reference.SMOOTH, tg.SELU)],
    ids=str,
)
def test_a_network(activation, rule, tmp_path):
    x, y = toy_data(200)
    check(
        dense([3, 12, 7, 2], activation, rule=rule, heteroscedastic=True).fit(x, y, epochs=3),
        x,
        tmp_path,
    )


def test_an_exponential_output_and_a_scale(tmp_path):
    x, y = toy_data(200)
    layers = [tg.Linear(3, 6), tg.ELU(0.5), tg.Linear(6, 2), tg.Exp(), tg.Rescale(2)]
    check(tg.Network(layers).fit(x, np.exp(y), epochs=3), x, tmp_path)


@pytest.mark.slow
def test_fast_math_still_finds_what_is_not_finite(tmp_path):
    net = dense([2, 5, 1], tg.Mish())
    compiled = Compiled(
        net,
        tmp_path,
        [
            "-O3",
            "-ffinite-math-only",
            "-fassociative-math",
            "-fno-trapping-math",
            "-fno-signed-zeros",
        ],
    )
    assert_close(compiled("mean", [[1, 2]], 1)[0], net.predict([1, 2]).mean[0], 1e-10)
    for bad in np.nan, np.inf:
        compiled("predict", [[bad, 0]], 1, 1, 1, status=1)
        compiled("gradient", [[bad, 0]], 2, status=1)
        compiled("propagate", [[bad, 0], np.eye(2)], 1, 1, 2, status=1)
    for cov in [[np.nan, 0], [0, 1]], [[-1, 0], [0, 1]]:
        compiled("propagate", [[0, 0], cov], 1, 1, 2, status=2)


def test_a_name_compiles_or_is_refused(tmp_path):
    net = dense([2, 1])
    source = tg.export_c(net, tmp_path, "c_int")[1].read_text()
    ours = set(re.findall(r"\b\w+_(?:mean|predict|gradient|propagate)(?=\()", source))
    assert all(name.startswith("c_int_") for name in ours)
    headers = run("gcc", "-M", "c_int.c", cwd=tmp_path)
    for name in set(re.findall(r"include/([a-z]\w*)\.h", headers)):
        with pytest.raises(ValueError, match="belongs to C"):
            tg.export_c(net, tmp_path, name)
    for name in "c_int", "c_double", "x", "status", "work", "a" * 40:
        paths = tg.export_c(net, tmp_path, name)
        if shutil.which("gfortran"):
            run("gfortran", "-std=f2008", "-c", paths[2], cwd=tmp_path)


@pytest.mark.parametrize("activation", [tg.ReLU(), tg.GELU(), tg.SELU(), tg.Mish()], ids=str)
@pytest.mark.slow
def test_fixed_weights_whose_units_are_wholly_correlated(activation, tmp_path):
    net = dense([1, 30, 2], activation).layerwise().network
    net.layers[0].weight_mean *= 4
    compiled = check(net, toy_data(50, 1)[0], tmp_path)
    compiled("mean", [[np.nan]], 2, status=1)
    compiled("propagate", [[0], [[-1]]], 2, (2, 2), (1, 2), status=2)


@pytest.mark.parametrize("posterior", ["full", "last_layer", "diagonal"])
@pytest.mark.parametrize("heteroscedastic", [False, True])
@pytest.mark.slow
def test_a_surrogate(posterior, heteroscedastic, tmp_path):
    x, y = runs(80, noise=0.05)
    y = np.column_stack([y, y * x[:, 1] / 20]) if heteroscedastic else y
    model = tg.Surrogate(posterior, iterations=15, heteroscedastic=heteroscedastic).fit(x, y)
    compiled, size = check(model, x, tmp_path), model.n_outputs
    for cov in [[1, 2, 0], [2, 1, 0], [0, 0, 1]], np.triu(np.ones((3, 3))):
        compiled("propagate", [x[0], cov], size, (size, size), (3, size), status=2)


@pytest.mark.slow
def test_a_surrogate_with_a_trend_and_known_noise(tmp_path):
    x, y = toy_data(150, 9, 2, noise=0.001)
    y[:, 0] += 5 * x[:, 0]
    model = tg.Surrogate("last_layer", iterations=15).fit(x, y, 0.001)
    assert model._fitted.committee.seats[0].member.trend.taken.tolist() == [1, 0]
    model._fitted.calibration.flat[:] = 0.01, 0.02
    check(model, x, tmp_path)


def test_a_network_beyond_its_rows(tmp_path):
    x, y = toy_data(40)
    check(dense([3, 9, 2]).fit(x, y), 5 * x, tmp_path)


@pytest.mark.slow
def test_a_surrogate_beyond_its_runs(tmp_path):
    x = np.random.default_rng(0).random((25, 2))
    y = np.sin(3 * x) + 0.01 * np.cos(99 * x[:, ::-1])
    model = tg.Surrogate().fit(np.column_stack([x, np.full(25, 7)]), y)
    compiled = Compiled(model, tmp_path)
    for point in [1.2, 0.5, 7], [-0.7, 2, 7], [0.5, 9, 7], [0.5, 0.5, 7.5]:
        var = compiled("predict", [point], 2, 2, 2)[1]
        np.testing.assert_allclose(var, model.predict(point).epistemic_var[0], 1e-7)


@pytest.mark.slow
def test_logarithms_bounds_and_what_a_design_cannot_show(tmp_path):
    rng = np.random.default_rng(0)
    u, x = rng.random((70, 4)), np.zeros((70, 4))
    x[:, 0], x[:, 1] = 10 ** (4 * u[:, 0]), np.floor(4 * u[:, 1])
    x[:15, 2], x[15:30, 3] = u[:15, 2], u[15:30, 3]
    t = 4 * u[:, 0] + np.sin(x[:, 1]) + x[:, 2] - x[:, 3] + 0.02 * rng.normal(size=70)
    y = np.column_stack(
        [np.exp(1.2 * t), 1 / (1 + np.exp(5 - 2 * t)), np.maximum(t, 1), -np.exp(1.2 * t)]
    )
    y[:, [0, 3]] /= y[:, 0].std()
    model = tg.Surrogate(iterations=9, output_bounds={1: (0, 1), 2: (1, None)}).fit(x, y)
    fitted = model._fitted
    assert fitted.encoder.logged.tolist() == [0]
    assert np.isfinite(fitted.transform.ends).tolist() == [[1, 1, 0, 0], [0, 1, 0, 1]]
    assert (fitted.gaps.columns.tolist(), fitted.gaps.pairs.tolist()) == ([1], [[2, 3]])
    points = np.column_stack([100 + 20 * u[:, 0], 3 * u[:, 1], u[:, 2:]])
    check(model, points, tmp_path)


@pytest.mark.slow
def test_members_that_screen_their_inputs_beside_a_wide_one(tmp_path, monkeypatch):
    for module in "network_training", "process_training", "recipe":
        monkeypatch.setattr(f"tagi_cy.surrogate.{module}.MOST_INPUTS", 4)
    monkeypatch.setattr("tagi_cy.surrogate.cross_fit.NEGLIGIBLE", 1e-30)
    x, y = toy_data(90, 7, 2, noise=0.2)
    model = tg.Surrogate(iterations=9).fit(x, y)
    assert {seat.member.name for seat in model._fitted.committee.seats} == {
        "screened",
        "last_layer",
    }
    check(model, x, tmp_path)


@pytest.mark.parametrize("name", ["5-field.tagi", "6-field.tagi"])
def test_a_fields_noise_follows_the_inputs(name, tmp_path):
    model = tg.load(Path(__file__).parents[1] / "saved" / name)
    compiled = Compiled(model, tmp_path)
    noises = [compiled("predict", [[x]], 16, 16, 16)[2] for x in (0.1, 0.9)]
    assert_close(np.array(noises), model.predict([[0.1], [0.9]]).noise_var, 1e-9)
    assert np.all(noises[0] != noises[1])


@pytest.mark.slow
def test_a_field_with_categories_and_fidelities(tmp_path):
    x, y, more = everything()
    model = tg.Surrogate(iterations=3).fit(x, y, fidelity=more["fidelity"])
    assert len(model._fitted.inner.guided)
    rows, compiled = model._columns.rows(x, "x", 2)[:3] * [1.1, 1], Compiled(model, tmp_path)
    for row in rows:
        p, (mean, epistemic, noise) = model.predict(row), compiled("predict", [row], 260, 260, 260)
        assert_close(mean, p.mean[0], 1e-8)
        np.testing.assert_allclose(
            np.sqrt([epistemic, noise]), np.sqrt([p.epistemic_var[0], p.noise_var[0]]), 0, 1e-7
        )
        assert_close(compiled("gradient", [row], (260, 2))[0], model.jacobian(row)[0], 1e-7)
    check_points(model, compiled, rows[0], np.diag([0.01, 0]))
    compiled("mean", [[1, 0.5]], 260, status=1)
    compiled("propagate", [rows[0], np.eye(2)], 260, (260, 260), (2, 260), status=2)
    assert "2.0 for c" in (tmp_path / "tagi_model.h").read_text()


def test_a_field_too_large_for_its_covariance_is_still_exported(tmp_path, monkeypatch):
    for module in "export", "export.tables":
        monkeypatch.setattr(f"tagi_cy.{module}.MOST_PROPAGATED", 11)
    x, y, _ = everything()
    compiled = Compiled(model := tg.Surrogate(iterations=3).fit(x[:15], y[:15]), tmp_path)
    assert_close(compiled("mean", [[1, 2]], 260)[0], model.predict_mean([1, "c"])[0], 1e-8)
    compiled("propagate", [[1, 2], np.zeros((2, 2))], 260, (260, 260), (2, 260), status=4)


def test_no_training_row_is_in_the_source_in_any_of_the_models_units(tmp_path):
    x, y = runs(40)
    model = tg.Surrogate(iterations=3).fit(x, y)
    source = tg.export_c(model, tmp_path)[1].read_text()
    numbers = np.array(re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", source), float)
    for column in (*x.T, y):
        assert not np.isin(column, numbers).any()
    processes = [s.member for s in model._fitted.committee.seats if s.member.name == "process"]
    assert processes
    for process in processes:
        basis = np.empty((40, len(process.weights)))
        process._kernel.run(model._fitted.encoder(x), basis)
        assert cdist(process._places(basis), process.centres / process.spacing).min() > 1e-3


def test_a_surrogates_moments_agree_with_the_study():
    x, y = runs(80)
    model, cov = tg.Surrogate(iterations=30).fit(x, y), np.diag(x.var(axis=0)) / 9
    study = tg.propagate(model, tg.Inputs.gaussian(x.mean(axis=0), cov))
    moments = model.propagate(x.mean(axis=0), cov)
    assert moments.mean[0, 0] == pytest.approx(study.mean, abs=0.01 * study.std)
    assert moments.var[0, 0] == pytest.approx(study.input_var + study.epistemic_var, rel=0.03)


CPP = """
#include <cstdio>
#include <vector>
#include "beam.h"
int main() {
    std::vector<double> work(BEAM_WORK);
    double x[BEAM_INPUTS] = {0.1, 0.2, 0.3}, slopes[BEAM_OUTPUTS * BEAM_INPUTS];
    int status = beam_gradient(x, slopes, work.data());
    for (double slope : slopes) std::printf("%.17g ", slope);
    return status;
}
"""
FORTRAN = """
program main
  use beam
  implicit none
  double precision :: x(3) = [0.1d0, 0.2d0, 0.3d0], slopes(beam_inputs, beam_outputs)
  double precision :: mean(2), epistemic(2), noise(2), cov(3, 3) = 0.01d0, out(2, 2), cross(2, 3)
  double precision :: work(beam_propagate_work)
  if (beam_gradient(x, slopes, work) /= 0) error stop
  if (beam_mean(x, mean, work) /= 0) error stop
  if (beam_predict(x, mean, epistemic, noise, work) /= 0) error stop
  if (beam_propagate(x, cov, mean, out, cross, work) /= 0) error stop
  print *, slopes, epistemic, cross
end program
"""
HOSTILE = ["*/ #error out /*", "a\nstop 'out' \\", "é ??/ ${name} &"]


@pytest.fixture
def beam(tmp_path):
    x, y = toy_data(50)
    net = dense([3, 5, 2]).fit(pd.DataFrame(x, columns=HOSTILE), y, epochs=2)
    tg.export_c(net, tmp_path, "beam", tolerance=None)
    return net


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.slow
def test_from_cpp_with_hostile_column_names(beam, tmp_path):
    (tmp_path / "main.cpp").write_text(CPP)
    run("g++", "-O2", *STRICT, "main.cpp", "-x", "c++", "beam.c", "-o", "main", cwd=tmp_path)
    printed = np.array(run("./main", cwd=tmp_path).split(), float)
    np.testing.assert_allclose(printed, beam.jacobian([0.1, 0.2, 0.3]).ravel(), 1e-10)


@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
def test_from_fortran_with_hostile_column_names(beam, tmp_path):
    (tmp_path / "main.f90").write_text(FORTRAN)
    run("gcc", "-O3", "-c", *STRICT, "beam.c", cwd=tmp_path)
    run(
        "gfortran",
        "-std=f2008",
        *STRICT,
        "beam_module.f90",
        "main.f90",
        "beam.o",
        "-o",
        "main",
        cwd=tmp_path,
    )
    x = [0.1, 0.2, 0.3]
    cross = beam.propagate(x, np.full((3, 3), 0.01), tolerance=None).cross_cov
    expected = np.concatenate([beam.jacobian(x), beam.predict(x).epistemic_var, cross], axis=None)
    np.testing.assert_allclose(
        np.array(run("./main", cwd=tmp_path).split(), float), expected, 1e-10
    )
    symbols = run("nm", "beam.o", cwd=tmp_path)
    assert "alloc" not in symbols
    assert not {line.split()[-2] for line in symbols.splitlines()} & set("bBC")


def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(beam, tmp_path):
    with pytest.raises(ValueError, match="name must be"):
        tg.export_c(beam, tmp_path, "../x; y")
    with pytest.raises(ValueError, match=r"layer 0 is Conv2d"):
        tg.export_c(tg.Network([tg.Conv2d(1, 1, 1)], input_shape=(1, 2, 2)), tmp_path)
    (tmp_path / "solver.c").write_text("mine")
    with pytest.raises(FileExistsError, match="not an exported file"):
        tg.export_c(beam, tmp_path, "solver")
    assert [path.read_text() for path in tmp_path.glob("solver*")] == ["mine"]
    assert len(tg.export_c(beam, tmp_path, "beam")) == 3
