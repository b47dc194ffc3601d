"""Categorical and integer inputs."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import assert_close

import tagi_cy as tg

STIFFNESS = {"steel": 3.0, "brass": 1.0, "tin": 2.0}
MARGINALS = {
    "load": stats.uniform(1, 1),
    "material": tg.Categorical(STIFFNESS),
    "coated": tg.Categorical([True, False]),
    "plies": stats.randint(2, 6),
}
INPUTS = tg.Inputs(MARGINALS)


def frame(n, seed=0):
    return pd.DataFrame(INPUTS.sample(n, seed=seed), columns=INPUTS.names).astype(
        {"load": float, "material": str, "coated": bool, "plies": int}
    )


def sag(x):
    return (
        x["load"] / x["material"].map(STIFFNESS) + 0.3 * x["coated"] + 0.1 * (x["plies"] - 4) ** 2
    ).to_numpy()


X, NEW = frame(48), frame(300, 1)


def quick(x, y, **options):
    return tg.Surrogate(iterations=3).fit(x, y, **options)


@pytest.fixture(scope="module")
def model():
    return tg.Surrogate(iterations=24).fit(X, sag(X))


def test_text_booleans_and_integers_are_learned(model):
    assert model.categories == {1: ("brass", "steel", "tin"), 2: (False, True)}
    assert model.integer_inputs == (3,)
    scores = model.validate(NEW, sag(NEW))
    assert scores.q2 > 0.999
    assert scores.coverage > 0.88
    assert "whole values of plies" in model.cross_validation.notes[0]
    assert model.predict(NEW.assign(plies=2.5)).std.min() > 5 * np.median(scores.std)
    assert not model.jacobian(NEW)[..., 1:3].any()


def test_every_form_of_a_row_predicts_the_same(model):
    row = NEW.iloc[[0]].assign(material="tin", coated=True)
    cells = row.iloc[0].tolist()
    codes = np.array([cells[0], 2, 1, cells[3]])
    forms = row.iloc[0], cells, [cells], row.to_numpy(), codes, row.astype({"material": "category"})
    for form in (*forms, row.iloc[:, ::-1]):
        assert model.predict_mean(form) == model.predict_mean(row)


@pytest.mark.slow
def test_polars_and_other_types_give_the_same_model():
    pl, expected = pytest.importorskip("polars"), quick(X, sag(X)).predict_mean(NEW)
    plain, new = (pl.DataFrame(each.to_dict("list")) for each in (X, NEW))
    typed = [
        plain.with_columns(pl.col("material").cast(kind))
        for kind in (pl.Categorical, pl.Enum(list(STIFFNESS)))
    ]
    for x in plain, *typed, X.convert_dtypes():
        assert_close(quick(x, sag(X)).predict_mean(new), expected, 1e-12)


def test_numbers_of_a_category_type_stand_for_themselves():
    x = pd.DataFrame({"grade": pd.Categorical([10, 30, 20] * 6), "a": np.linspace(0, 1, 18)})
    model = quick(x, x["a"] + np.tile([0, 1, 5], 6))
    assert_close(model.predict_mean([[20, 0.5], [30, 0.5]]), np.array([5.5, 1.5]), 0.01)
    with pytest.raises(ValueError, match=r"'grade' of x has 15.0 at row 0"):
        model.predict([15, 0.5])


@pytest.mark.parametrize("value", ["gold", 1])
def test_an_unseen_category_is_refused_by_name(model, value):
    with pytest.raises(
        ValueError, match=f"'material' of x has {value!r} at row 0.*'brass', 'steel'"
    ):
        model.predict(NEW.assign(material=value))


def test_an_update_may_add_a_category():
    model, gold = quick(X, sag(X)), NEW[:8].assign(material="gold")
    model.update(gold, 10 + gold["load"])
    assert model.categories[1] == ("brass", "steel", "tin", "gold")
    assert_close(model.predict_mean(gold), 10 + gold["load"], 0.02)


def test_labels_of_runs_stray_words_and_missing_cells():
    with pytest.raises(ValueError, match="'name' of x has 48 categories in 48 rows"):
        quick(X.assign(name=[f"run {k}" for k in range(48)]), sag(X))
    with pytest.raises(ValueError, match="'load' of x has 'failed' among numbers"):
        quick(X.assign(load=["failed", *X["load"][1:]]), sag(X))
    holed = X.assign(material=[None, *X["material"][1:]])
    with pytest.raises(ValueError, match=r"NaN at row 0, column 1 \('material'\)"):
        quick(holed, sag(X))
    assert quick(holed, sag(X), skip_failed=True).n_skipped == 1


def test_one_design_for_every_category_is_not_scored_on_its_twins():
    rng = np.random.default_rng(0)
    x = (
        pd.DataFrame(np.tile(rng.random((25, 3)), (3, 1)))
        .add_prefix("x")
        .assign(kind=np.repeat(list("abc"), 25))
    )
    assert (
        quick(
            x, np.tile(rng.normal(size=25), 3) + 1e-3 * np.repeat(range(3), 25)
        ).cross_validation.q2
        < 0.4
    )


@pytest.mark.slow
def test_studies_keep_to_the_categories(model):
    uneven = tg.Inputs(MARGINALS | {"material": tg.Categorical(["tin", "steel"], [0.25, 0.75])})
    expected = 1.5 * (0.25 / 2 + 0.75 / 3) + 0.15 + 0.15
    assert tg.propagate(model, uneven).mean == pytest.approx(expected, abs=0.005)
    variance = np.var(sag(frame(20_000)))
    assert tg.sobol(model, INPUTS).first[2] == pytest.approx(0.15**2 / variance, abs=0.01)
    chance = tg.exceedance(model, INPUTS, 1.5).probability
    assert chance == pytest.approx(np.mean(sag(frame(20_000)) > 1.5), abs=0.01)
    best = tg.minimize(model, INPUTS)
    assert best.x.tolist() == [pytest.approx(1), "steel", False, 4]
    assert "steel" in repr(best)
    for goal in "error", "minimum":
        runs = tg.suggest(model, uneven, 4, goal)
        assert set(runs[:, 1]) <= {"tin", "steel"}
        assert set(runs[:, 3]) <= {2, 3, 4, 5}
        assert model.predict_mean(runs).shape == (4,)
    known = {"material": "tin", "coated": False, "plies": 4}
    assert tg.infer_inputs(model, 0.8, INPUTS, 0.01, fixed=known).mean[0] == pytest.approx(
        1.6, abs=0.02
    )
    moments = model.propagate([1.5, "tin", False, 4], std=[0.1, 0, 0, 0])
    assert moments.std[0, 0] == pytest.approx(0.05, rel=0.05)
    ticks = tg.plot.prediction(model, "material", ax=Figure().subplots()).get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["brass", "steel", "tin"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"material": stats.uniform()}, "material is categorical"),
        ({"material": "gold"}, "'gold' is none of the categories of material"),
        ({"load": tg.Categorical(["low", "high"])}, "takes numbers for load"),
    ],
)
def test_a_marginal_of_the_wrong_kind_is_refused(model, change, message):
    with pytest.raises(ValueError, match=message):
        tg.propagate(model, tg.Inputs(MARGINALS | change))


@pytest.mark.parametrize("given", [(["a", "a"],), ("ab",), ([],), (["a", "b"], [0.5, 0.6])])
def test_a_bad_categorical_is_refused(given):
    with pytest.raises(ValueError, match="must be"):
        tg.Categorical(*given)
