import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import assert_close, runs, toy_data

import tagi_cy as tg
from tagi_cy.sklearn import TAGIClassifier, TAGIRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = toy_data(80)


def mlp(kind=MLPRegressor, **settings):
    return kind(hidden_layer_sizes=(7, 5), max_iter=5, random_state=0, **settings)


@parametrize_with_checks([TAGIRegressor(members=2, iterations=12), TAGIClassifier()])
@pytest.mark.slow
def test_the_estimators_keep_scikit_learns_rules(estimator, check):
    check(estimator)


def test_the_regressor_is_a_surrogate():
    x, y = runs(40)
    mean, std = TAGIRegressor(iterations=9, random_state=3).fit(x, y).predict(x, return_std=True)
    p = tg.Surrogate(iterations=9, seed=3).fit(x, y).predict(x)
    np.testing.assert_array_equal([mean, std], [p.mean, p.std])


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("y", [Y, Y[:, 0]], ids=["two outputs", "flat"])
def test_an_imported_mlp_predicts_the_same(activation, y):
    model = mlp(activation=activation).fit(X, y)
    p = tg.from_sklearn(model).predict(X)
    assert_close(p.mean, model.predict(X), 1e-13)
    assert not p.std.any()


@pytest.mark.parametrize(
    "scaler",
    [
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.MinMaxScaler(),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(),
    ],
    ids=repr,
)
def test_scalers_are_folded_in_and_names_kept(scaler):
    frame = pd.DataFrame(50 * X + 7, columns=list("abc"))
    model = make_pipeline(scaler, TransformedTargetRegressor(mlp(), transformer=scaler)).fit(
        frame, 9 * Y + 4
    )
    net = tg.from_sklearn(model)
    assert len(net.layers) == 5
    assert_close(net.predict(frame[list("cba")]).mean, model.predict(frame), 1e-12)


def test_an_imported_mlp_propagates_as_samples_do():
    model = MLPRegressor(
        hidden_layer_sizes=(30,), activation="tanh", max_iter=5, random_state=0
    ).fit(X, Y)
    values = model.predict(tg.Inputs.gaussian(X[0], 4 * np.eye(3)).sample(2**16, "sobol"))
    assert_close(tg.from_sklearn(model).propagate(X[0], std=2).cov[0], np.cov(values.T), 1e-3)


def test_a_binary_classifier_gives_its_probability():
    model = mlp(MLPClassifier).fit(X, Y[:, 0] > 0)
    assert_close(tg.from_sklearn(model).predict(X).mean, model.predict_proba(X)[:, 1], 1e-13)


def test_a_searched_classifier_of_several_classes_after_a_pca():
    pipeline = make_pipeline(
        preprocessing.StandardScaler(), PCA(2, whiten=True), mlp(MLPClassifier)
    )
    search = GridSearchCV(pipeline, {"mlpclassifier__activation": ["relu", "tanh"]}, cv=2)
    frame = pd.DataFrame(30 * X + 5, columns=list("abc"))
    net = tg.from_sklearn(search.fit(frame, np.arange(80) % 3))
    assert_close(net.predict(frame[list("cab")]).mean, search.predict_proba(frame), 1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"func": np.log, "inverse_func": np.exp},
        {"func": np.log1p, "inverse_func": np.expm1},
        {"func": np.log10, "inverse_func": lambda z: 10**z},
        {
            "transformer": make_pipeline(preprocessing.FunctionTransformer(np.log, np.exp), PCA(2)),
            "check_inverse": False,
        },
    ],
    ids=["log", "log1p", "log10", "modes of logarithms"],
)
def test_transformed_targets(options):
    model = TransformedTargetRegressor(mlp(), **options).fit(X, np.exp(3 * Y))
    assert_close(tg.from_sklearn(model).predict(X).mean, model.predict(X), 1e-12)


def test_what_would_be_another_network_is_refused():
    class Clipped(MLPRegressor):
        def predict(self, X):
            return super().predict(X).clip(0)

    with pytest.raises(ValueError, match="differs from the model"):
        tg.from_sklearn(mlp(Clipped).fit(X, Y))
    with pytest.raises(ValueError, match="square"):
        roots = TransformedTargetRegressor(mlp(), func=np.sqrt, inverse_func=np.square)
        tg.from_sklearn(roots.fit(X, Y + 2))
    with pytest.raises(ValueError, match="PowerTransformer"):
        tg.from_sklearn(make_pipeline(preprocessing.PowerTransformer(), mlp()).fit(X, Y))
    with pytest.raises(ValueError, match="not fitted"):
        tg.from_sklearn(mlp())


def test_an_onnx_file_from_skl2onnx(tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    for y, activation in (Y, "tanh"), (Y[:, :1].ravel(), "relu"):
        model = make_pipeline(preprocessing.StandardScaler(), mlp(activation=activation)).fit(X, y)
        exported = skl2onnx.to_onnx(model, X[:1].astype(np.float32))
        (tmp_path / "mlp.onnx").write_bytes(exported.SerializeToString())
        mean = tg.from_onnx(tmp_path / "mlp.onnx").predict(X).mean
        assert_close(mean, model.predict(X).reshape(80, -1), 1e-6)
