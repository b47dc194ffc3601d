import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from support import SAMPLED, dense, small_sampled

import tagi_cy as tg
from tagi_cy.architectures import INPUT_SHAPES, image_layers

NAMES = np.array(["brittle", "ductile", "mixed"])


def labelled(n, seed=0):
    """Rows, labels, and the probabilities that they were drawn with."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    truth = softmax(x @ [[2, -2, 0], [0, 1, -2]], axis=1)
    return x, NAMES[(truth.cumsum(axis=1) < rng.uniform(size=(n, 1))).sum(axis=1)], truth


def classifier(kind):
    if kind is tg.Network:
        return tg.Classifier(dense([2, 19, 3]))
    return tg.Classifier(small_sampled(kind, 2, 3, learning_rate=0.005))


@pytest.mark.parametrize("kind", [tg.Network, *SAMPLED])
def test_probabilities_are_calibrated_and_close_to_the_truth(kind, tmp_path):
    model, (x, labels, truth) = classifier(kind).fit(*labelled(6000)[:2]), labelled(6000, 1)
    probabilities, scores = model.predict_proba(x), model.validate(x, labels)
    assert np.mean(abs(probabilities - truth)) < 0.04
    assert scores.calibration_error < 0.04
    assert scores.accuracy == np.mean(model.predict(x) == labels)
    chosen = probabilities[np.arange(6000), np.searchsorted(NAMES, labels)]
    assert scores.log_likelihood == pytest.approx(np.log(chosen).mean())

    total, epistemic, aleatory = model.entropy(x[:50])
    np.testing.assert_allclose(total, -np.sum(probabilities * np.log(probabilities), 1)[:50])
    np.testing.assert_allclose(total, epistemic + aleatory)
    assert model.entropy([[0, 30.0]]).epistemic > 0 < epistemic.min()

    model.save(tmp_path / "model.tagi")
    for twin in tg.load(tmp_path / "model.tagi"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(twin.predict_proba(x), probabilities)
        assert twin.predict(x[:1]) == model.predict(x[:1])


def test_the_calibration_error_sees_overconfidence():
    x, labels, _ = labelled(3000)
    model = classifier(tg.Network).fit(x, labels)
    model.temperature = 1e-6
    scores = model.validate(x, labels)
    assert scores.calibration_error == pytest.approx(1 - scores.accuracy, abs=0.06)


@pytest.mark.parametrize("names", [[7, -1, 100], [0.5, 2.5, 1e9], ["é", "=1", " "]], ids=str)
def test_any_labels_come_back_as_they_went_in(names):
    x = np.repeat(3 * np.eye(3)[:, :2], 20, axis=0)
    labels = [name for name in names for _ in range(20)]
    for given in labels, pd.Series(labels, dtype="category"), pd.DataFrame({"y": labels}):
        assert classifier(tg.Network).fit(x, given).predict(x).tolist() == labels


def test_bad_labels_are_refused():
    x, labels, _ = labelled(30)
    with pytest.raises(ValueError, match="not fitted"):
        classifier(tg.Network).predict(x)
    with pytest.raises(ValueError, match="3 outputs, but there are 2 different"):
        classifier(tg.Network).fit(x, labels == "mixed")
    with pytest.raises(ValueError, match="row 4 has None"):
        classifier(tg.Network).fit(x[:5], [*"abca", None])
    with pytest.raises(ValueError, match="30 rows, and there are 29"):
        classifier(tg.Network).fit(x, labels[1:])
    with pytest.raises(ValueError, match="'molten' is not one of"):
        classifier(tg.Network).fit(x, labels).validate(x[:1], ["molten"])


@pytest.mark.parametrize("kind", [tg.Network, *SAMPLED])
@pytest.mark.parametrize("name", INPUT_SHAPES)
@pytest.mark.slow
def test_each_network_of_the_paper_takes_a_step_with_each_method(name, kind):
    own = {tg.Ensemble: {"members": 2}, tg.Hypermodel: {"index_size": 1, "passes": 1}}.get(kind, {})
    layers = image_layers(name, variational=kind is tg.VariationalNetwork)
    net = kind(layers, input_shape=INPUT_SHAPES[name], dtype="float32", **own)
    x = np.random.default_rng(0).normal(size=(2, *INPUT_SHAPES[name]))
    before = net.layers[-1].arrays["bias_mean"].copy()
    tg.Classifier(net, classes=range(10)).fit(x, [3, 5], epochs=1)
    change = net.layers[-1].arrays["bias_mean"] - before
    assert np.isfinite(change).all()
    assert change[[3, 5]].sum() > change.mean() * 2
