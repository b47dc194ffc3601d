"""What holds alike for every study, and for the inputs that it takes."""

import multiprocessing
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from scipy import stats
from scipy.optimize import LinearConstraint
from support import FORMS, assert_close

import tagi_cy as tg

UNIFORM = dict.fromkeys("abc", stats.uniform())
INPUTS = tg.Inputs(UNIFORM)


def simulator(x):
    """c is inert, and k is constant."""
    a, b, _ = np.asarray(x, float).T
    return {"u": (a - 0.3) ** 2 + np.sin(2 * b) + a * b, "v": 1 - a + b * b / 2, "k": 0 * a}


def limits(y):
    return {"v": (None, y(0.5)), "k": (None, y(0.1))}


# Each takes the model, the inputs, and the map to the outputs' units.
STUDIES = {
    "shapley": lambda m, x, y: tg.shapley(m, x, tolerance=0.05),
    "grouped sobol": lambda m, x, y: tg.sobol(m, x, groups=[["a", "b"]], tolerance=0.05),
    "system": lambda m, x, y: tg.exceedance(m, x, {"u": y(1), "k": y(-1)}, system="all"),
    "inference": lambda m, x, y: tg.infer_inputs(
        m, {"u": y(1), "v": y(0.7), "k": y(0)}, x, y(0.1) - y(0), effective_size=100
    ),
    "limits": lambda m, x, y: tg.minimize(m, x, output="u", constraints=limits(y)),
    "robust": lambda m, x, y: tg.minimize(
        *(m, x),
        output="u",
        constraints=limits(y),
        uncertain=tg.Inputs({"a": stats.norm(0, 0.02)}),
        reliability=0.9,
    ),
    "pareto": lambda m, x, y: tg.pareto(m, x, {"u": "min", "v": "min"}, n=3),
    "suggest": lambda m, x, y: tg.suggest(m, x, 2, "minimum", output="u", constraints=limits(y)),
}
JUDGES = [name for name in STUDIES if name != "suggest"]  # which is the cure for a poor model
every_study = pytest.mark.parametrize("name", STUDIES)


def study(name, model, inputs=INPUTS, y=float):
    return STUDIES[name](model, inputs, y)


def facts(name, model, inputs=INPUTS):
    result = study(name, model, inputs)
    return result.tolist() if name == "suggest" else result.to_dict()


def fitted(x, y, **options):
    model = tg.Surrogate(hidden=6, members=1, warp=False, iterations=30)
    return model.fit(pd.DataFrame(x, columns=list("abc")), pd.DataFrame(y), **options)


X = np.asarray(INPUTS.sample(40))


@pytest.fixture(scope="module")
def model():
    return fitted(X, simulator(X))


@pytest.fixture(scope="module")
def poor_model():
    return fitted(X, simulator(X) | {"u": np.random.default_rng(0).normal(1, 1, 40)})


@pytest.fixture(scope="module")
def spawned():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(timeout=120)


@pytest.mark.parametrize("name", JUDGES)
@pytest.mark.slow
def test_a_change_of_units_changes_only_the_units(name):
    def unitless(size, shift):
        def function(x):
            outputs = simulator((x - [0, shift, 0]) * [1, size, 1])
            return {key: size * (each + 100) for key, each in outputs.items()}

        inputs = tg.Inputs(UNIFORM | {"b": stats.uniform(shift, 1 / size)})
        found = study(name, function, inputs, lambda y: size * (y + 100))
        if name in ("inference", "limits", "robust", "pareto"):
            x = found.mean if name == "inference" else found.x
            return (x[..., :2] - [0, shift]) * [1, size]
        return getattr(found, {"shapley": "effects", "system": "probability"}.get(name, "total"))

    assert_close(unitless(1e-9, 1e12), unitless(1, 0), 1e-3)


@every_study
@pytest.mark.slow
def test_threads_processes_and_the_order_of_names_change_nothing(name, model, spawned):
    state = repr(np.random.get_state()), threadpoolctl.threadpool_info()  # noqa: NPY002
    alone = pickle.loads(pickle.dumps(model))
    alone.n_threads, mixed = 1, tg.Inputs(dict.fromkeys("cab", stats.uniform()))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(facts, [name] * 2, [model] * 2, [INPUTS, mixed]))
    assert results == [spawned(facts, name, alone, INPUTS)] * 2
    assert (repr(np.random.get_state()), threadpoolctl.threadpool_info()) == state  # noqa: NPY002


@every_study
def test_a_missing_input_is_named(name, model):
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        study(name, model, tg.Inputs(dict.fromkeys("ac", stats.uniform())))


@pytest.mark.parametrize("name", JUDGES)
def test_a_poor_model_is_reported(name, poor_model):
    with pytest.raises(tg.ReliabilityWarning, match="fits u badly"):
        study(name, poor_model)


@pytest.mark.parametrize("name", JUDGES)
@pytest.mark.slow
def test_inputs_beyond_the_runs_are_reported(name, model):
    with pytest.raises(tg.ReliabilityWarning, match="outside the training data, above all in c"):
        study(name, model, tg.Inputs(UNIFORM | {"c": stats.uniform(1.3, 0.1)}))


@pytest.mark.slow
def test_inputs_that_only_cheap_runs_reach_are_reported():
    model = fitted(X, simulator(X), fidelity=X[:, 1] < 0.25)
    with pytest.raises(tg.ReliabilityWarning, match=r"highest fidelity's part .* above all in b"):
        study("shapley", model)
    assert not study("shapley", model, tg.Inputs(UNIFORM | {"b": stats.uniform(0, 0.3)})).notes


@every_study
@pytest.mark.slow
def test_ctrl_c_leaves_the_model_and_the_host_as_they_were(name, model):
    before = model.predict(X).std.tolist(), threadpoolctl.threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            study(name, model)
    assert (model.predict(X).std.tolist(), threadpoolctl.threadpool_info()) == before


@pytest.mark.filterwarnings("ignore::tagi_cy.ReliabilityWarning")
@pytest.mark.parametrize("name", JUDGES)
@pytest.mark.slow
def test_singular_inputs_give_the_limit_of_regular_ones(name):
    def numbers(gap):
        cov = 0.02 * np.array([[1, 1 - gap, 0], [1 - gap, 1, 0], [0, 0, gap]])
        found = study(name, simulator, tg.Inputs.gaussian([0.5] * 3, cov, "abc"))
        keys = {"shapley": "effects", "grouped sobol": "total", "system": "probability"}
        return getattr(found, (keys | {"inference": "mean", "pareto": "values"}).get(name, "value"))

    assert_close(numbers(0), numbers(1e-6), 0.02)


@pytest.mark.slow
def test_a_result_of_a_model_whose_runs_failed_can_be_pickled():
    y = simulator(X) | {"k": np.where(X[:, 0] > 0.8, np.nan, 0)}
    failing = fitted(X, y, skip_failed=True)
    with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
        for function in tg.propagate, tg.sobol, tg.shapley:
            result = function(failing, INPUTS, tolerance=0.2)
            assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_an_inert_input_has_no_share_and_a_constant_output_takes_none(model):
    effects, indices = (study(name, model) for name in ("shapley", "grouped sobol"))
    assert effects.interval[0][:2, 2].max() < 1e-3
    assert indices.total_interval[0][:2, 1].max() < 1e-3
    assert_close(effects.effects, [[0.278, 0.722, 0], [0.789, 0.211, 0], [0, 0, 0]], 0.02)


@pytest.mark.parametrize("size", [1, 1e-9])
@pytest.mark.parametrize(
    ("output", "limit"),
    [(lambda a: 0 * a, 0), (lambda a: 0 * a, 0.1), (lambda a: np.maximum(a - 0.8, 0), 0)],
    ids=["constant on it", "constant within it", "hinge"],
)
def test_an_output_that_lies_flat_at_a_limit_does_not_stop_the_search(output, limit, size):
    def function(x):
        return simulator(x) | {"k": size * output(x[:, 0])}

    held = {"v": (None, 0.5), "k": (None, size * limit)}
    assert tg.minimize(function, INPUTS, output="u", constraints=held).value == pytest.approx(0.04)


def test_a_constant_output_does_not_meet_an_equation_by_being_small():
    with pytest.warns(tg.ReliabilityWarning, match="No design was found"):
        tg.minimize(simulator, tg.Inputs([0, 0, 0]), output="u", constraints={"k": (1e-9, 1e-9)})


@pytest.mark.slow
def test_a_constant_output_does_not_hide_a_rare_failure_of_the_others():
    found = tg.exceedance(
        lambda x: x * (np.arange(10) < 9), tg.Inputs([stats.norm()]), [6] * 9 + [1]
    )
    assert found.probability == pytest.approx(stats.norm.sf(6), rel=0.2)


def test_a_common_event_under_a_constraint_is_sampled_evenly():
    inputs = tg.Inputs(UNIFORM, constraints=[LinearConstraint([2, 0, 1], ub=2)])
    found = tg.exceedance(lambda x: x[:, 0], inputs, 0.6)
    assert found.error < 1e-3
    assert found.probability == pytest.approx(0.4**2 / 0.75, abs=1e-3)


TABLE = pd.DataFrame({"a": X[:, 0], "b": ["p", "q"] * 20, "c": np.arange(40) % 5, "d": 0.1})


@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.Inputs(UNIFORM, constraints=[LinearConstraint([1, 1, 1], 1, 1)]),
        lambda: tg.Inputs([stats.Uniform(a=1, b=2), tg.Categorical(["p", "q"]), "steel"]),
        lambda: tg.Inputs.gaussian([1, 2], [[1, 1], [1, 2]]),
        lambda: tg.Inputs.from_samples(TABLE),
        lambda: tg.Inputs.from_samples(TABLE[:2]),
    ],
)
def test_inputs_can_be_pickled(make):
    inputs = make()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(inputs)).sample(9), inputs.sample(9))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table_gives_the_same_and_is_left_alone(form, tmp_path):
    def results(table):
        prior = tg.Inputs([stats.norm()] * 3)
        posterior = tg.infer_inputs(lambda x: x, table, prior, 9, effective_size=100)
        return np.vstack([tg.Inputs.from_samples(table).box(), posterior.mean])

    plain = np.rint(9 * X[:9])
    given = FORMS[form](plain.copy(), tmp_path)
    assert_close(results(given), results(plain), 1e-9)
    np.testing.assert_array_equal(np.asarray(given, float), plain)


def test_what_has_labels_is_matched_by_them():
    shares = {"q": 0.9, "p": 0.1}
    for given in shares, pd.Series(shares), pd.Series([0.1, 0.9], [7, 3]):
        assert tg.Categorical(["p", "q"], given).probabilities.tolist() == [0.1, 0.9]
    inputs = tg.Inputs.gaussian(pd.Series({"b": 5, "a": 1}), np.zeros((2, 2)), ["a", "b"])
    assert inputs.typical().tolist() == [1, 5]
    settings = pd.DataFrame({"c": [0, 0], "b": [0.2, 0.6]})
    posterior = tg.infer_inputs(simulator, {"v": [0.52, 0.68]}, INPUTS, 0.01, fixed=settings)
    assert posterior.mean[0] == pytest.approx(0.5, abs=1e-3)


def infer(y=((1, 1, 0), (1, 1, 0)), noise_std=0.1, **options):
    return tg.infer_inputs(simulator, y, INPUTS, noise_std, **options)


def campaign(x):
    inputs = tg.Inputs({"kind": tg.Categorical(["p", "q"]), "a": stats.uniform()})
    return tg.run(lambda run: run["a"], inputs, 4, runs=(x, [1, 2]))


MISTAKES = {
    r"y has inf at row 1, column 1 \('v'\)": lambda: infer([[1, 1, 0], [1, np.inf, 0]]),
    r"noise_std has NaN at row 0, column 2 \('k'\)": lambda: infer(noise_std={"u": 1, "v": 1}),
    "fixed b has NaN at row 1": lambda: infer(fixed={"b": [0, np.nan]}),
    "threshold 'v' must be": lambda: tg.exceedance(simulator, INPUTS, {"u": 1, "v": np.nan}),
    r"table has NaN at row 2, column 1 \('b'\)": lambda: tg.Inputs.from_samples(
        TABLE[:3].assign(b=["p", "q", None])
    ),
    "mean has NaN at row 0, column 1": lambda: tg.Inputs.gaussian([0, np.nan], np.eye(2)),
    "marginal of input 'b' must": lambda: tg.Inputs({"a": 1, "b": stats.norm(0, -1)}),
    "input 0 .* does not vary, a finite number": lambda: tg.Inputs([stats.norm(2, 0)]),
    "semi-definite": lambda: tg.Inputs(UNIFORM, 1.8 * np.eye(3) - 0.8),
    r"are for \['p', 'r'\]": lambda: tg.Categorical(["p", "q"], pd.Series({"p": 0.5, "r": 0.5})),
    "Only the keys": lambda: tg.Categorical({"p": 0.9, "q": 0.1}),
    "labels or row numbers": lambda: tg.Categorical([1, 0], pd.Series([0.9, 0.1])),
    r"x has NaN at row 1, column 1 \('a'\)": lambda: campaign([["p", 0], ["q", np.nan]]),
    r"x has NaN at row 1, column 0 \('kind'\)": lambda: campaign([["p", 0], [None, 1]]),
    "b and c are correlated": lambda: tg.sobol(
        simulator, tg.Inputs(UNIFORM, [[1, 0, 0], [0, 1, 0.5], [0, 0.5, 1]]), groups=[["a", "b"]]
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_located(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_a_covariance_of_inputs_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"1,000,000 inputs would need 64,000\.0 GB"):
        tg.Inputs.from_samples(np.eye(2, 1_000_000))


@pytest.mark.slow
def test_a_campaign_makes_the_same_runs_in_any_units(tmp_path):
    def chosen(size, shift):
        def function(run):
            return size * ((run["a"] - 0.3) ** 2 + np.sin(3 * (run["b"] - shift) / size))

        inputs = tg.Inputs({"a": stats.uniform(), "b": stats.uniform(shift, size), "c": 2.5})
        options = {"first": 7, "workers": 1, "report": False}
        found = tg.run(function, inputs, 8, "minimum", tmp_path / str(size), **options)
        return (found.x[:, :2] - [0, shift]) / [1, size]

    assert_close(chosen(1e-9, 1e-7), chosen(1, 0), 1e-3)


@pytest.mark.parametrize("shares", [tg.sobol, pytest.param(tg.shapley, marks=pytest.mark.slow)])
def test_a_constant_output_does_not_upset_the_network_of_sines(shares):
    def function(x):
        return np.column_stack([np.sin(3 * x.sum(axis=1)), np.full(len(x), 0.1)])

    found = shares(function, tg.Inputs([stats.uniform()] * 8), tolerance=0.03)
    values = found.total if shares is tg.sobol else found.effects
    assert np.ptp(values[0]) < 0.06 < values[0].min() and not values[1].any()


@pytest.mark.parametrize("index", [None, ["c", "a", "b"]])
def test_a_covariance_is_matched_by_its_columns_whatever_its_index(index):
    cov = pd.DataFrame([[3.0, 0.5, 0], [0.5, 1, 0], [0, 0, 2]], index, ["c", "a", "b"])
    x = tg.Inputs.gaussian([0, 0, 0], cov, names=["a", "b", "c"]).sample(4096, "sobol")
    assert_close(np.cov(np.asarray(x).T), [[1, 0, 0.5], [0, 2, 0], [0.5, 0, 3]], 0.02)


def test_a_common_system_event_is_counted_on_few_points():
    taken = []

    def function(x):
        taken.append(len(x))
        return x

    found = tg.exceedance(function, tg.Inputs([stats.norm()] * 4), [2] * 4)
    assert abs(found.probability - (1 - stats.norm.cdf(2) ** 4)) < 1.5 * found.error < 1e-3
    assert sum(taken) < 300_000
