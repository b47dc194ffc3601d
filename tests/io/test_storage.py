import copy
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import dense, flat_parameters, toy_data

import tagi_cy as tg

X, Y = toy_data(60)


def through_file(model, folder):
    model.save(folder / "model.tagi")
    return tg.load(folder / "model.tagi")


COPIES = {
    "file": through_file,
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, _: copy.deepcopy(model),
}


@pytest.fixture
def saved(tmp_path):
    dense([3, 4, 2]).fit(X, Y, epochs=1).save(tmp_path / "model.tagi")
    return tmp_path / "model.tagi"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members.pop("model.json"))
    change(document, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in ({"model.json": json.dumps(document)} | members).items():
            archive.writestr(name, content)


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("heteroscedastic", [False, True])
def test_a_copy_predicts_and_resumes_identically(way, heteroscedastic, dtype, tmp_path):
    layers = [tg.Linear(3, 9), tg.LeakyReLU(0.3), tg.Linear(9, 4), tg.GELU(), tg.Linear(4, 1)]
    net = tg.Network(layers, rule="linear", dtype=dtype, seed=7, heteroscedastic=heteroscedastic)
    net.fit(pd.DataFrame(X, columns=["a", "β", '"c"']), pd.Series(Y[:, 0], name="y"), epochs=3)
    twin = COPIES[way](net, tmp_path)
    assert (repr(twin), twin.input_names, twin.output_names) == (repr(net), net.input_names, ("y",))
    np.testing.assert_array_equal(twin.history, net.history)
    np.testing.assert_array_equal(twin.bounds, net.bounds)
    np.testing.assert_array_equal(twin.predict(X).std, net.predict(X).std, strict=True)
    expected = net.fit(X, Y[:, 0], epochs=2).predict(X).std
    assert np.any(twin.predict(X).std != expected)
    np.testing.assert_array_equal(twin.fit(X, Y[:, 0], epochs=2).predict(X).std, expected)


def test_an_untrained_network_is_saved_too(tmp_path):
    net = dense([3, 4, 2])
    np.testing.assert_array_equal(
        flat_parameters(through_file(net, tmp_path)), flat_parameters(net)
    )


@pytest.mark.slow
def test_damage_gives_a_clear_error_or_the_same_model(saved):
    content, expected = saved.read_bytes(), flat_parameters(tg.load(saved))
    for length in range(0, len(content), 97):
        saved.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated or damaged"):
            tg.load(saved)
    for position in range(0, len(content), 11):
        saved.write_bytes(content[:position] + b"\xf3" + content[position + 1 :])
        try:
            np.testing.assert_array_equal(flat_parameters(tg.load(saved)), expected)
        except ValueError as error:
            assert "truncated or damaged" in str(error)


def test_foreign_and_newer_files_are_named_as_such(saved, tmp_path):
    np.savez(tmp_path / "other.npz", x=X)
    with pytest.raises(ValueError, match="not a tagi_cy model"):
        tg.load(tmp_path / "other.npz")
    rewrite(saved, lambda document, _: document.update(version=99))
    with pytest.raises(ValueError, match="version 99, from a newer tagi_cy"):
        tg.load(saved)


def test_absurd_declarations_are_refused(saved):
    huge = {"n_inputs": 10**7, "n_outputs": 10**7}
    rewrite(saved, lambda document, _: document["model"]["layers"][0].update(settings=huge))
    with pytest.raises(ValueError, match="weight_mean is not an array of the shape"):
        tg.load(saved)
    rewrite(saved, lambda _, members: members.update({"model.json": "[" * 10**6}))
    with pytest.raises(ValueError, match="damaged"):
        tg.load(saved)


def test_loading_runs_no_code(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "payload.npy", np.array([Payload()]), allow_pickle=True)
    payload = {"arrays/0.npy": (tmp_path / "payload.npy").read_bytes()}
    rewrite(saved, lambda _, members: members.update(payload))
    with pytest.raises(ValueError, match="not a plain array"):
        tg.load(saved)
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    def full_disk(_descriptor):
        raise OSError("No space left on device")

    content = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        dense([1, 1]).save(saved)
    assert saved.read_bytes() == content
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions")
def test_saving_again_keeps_a_private_file_private(saved):
    saved.chmod(0o600)
    dense([1, 1]).save(saved)
    assert (saved.stat().st_mode & 0o777, tg.load(saved).n_inputs) == (0o600, 1)


SAVED = Path(__file__).parents[1] / "saved"
PREDICTIONS = json.loads((SAVED / "predictions.json").read_text())


def opened(name):
    path = SAVED / name
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else tg.load(path)


@pytest.mark.parametrize("again", [False, True], ids=["as it is", "saved again"])
@pytest.mark.parametrize("name", PREDICTIONS)
def test_files_of_every_format_version_predict_as_when_they_were_saved(name, again, tmp_path):
    expected = PREDICTIONS[name]
    model, x = through_file(opened(name), tmp_path) if again else opened(name), expected["x"]
    if isinstance(model, tg.Classifier):
        np.testing.assert_allclose(model.predict_proba(x)[0], expected["probabilities"], 1e-9)
        return
    # Normal draws are made in float32, whose last bits depend on the instruction set.
    tolerance, p = 1e-5 if hasattr(model, "sample") else 1e-9, model.predict(x)
    np.testing.assert_allclose(
        [p.mean[0], p.std[0]], [expected["mean"], expected["std"]], tolerance
    )


@pytest.mark.parametrize(
    "name", ["1-full.tagi", "1-last_layer.tagi", "1-plane.tagi", "1-surrogate.pickle"]
)
def test_a_surrogate_of_version_1_goes_on_learning(name):
    model = opened(name)
    x, before = model.bounds.mean(axis=0), model.cross_validation
    y = model.predict_mean(x)
    noise = 0.1 if model._fitted.noise_known else None
    assert (before.mean, list(before.outliers)) == (None, [])
    assert model.update(x, y, noise).cross_validation.n_rows == before.n_rows + 1
    assert np.all(abs(model.predict_mean(x) - y) < 3 * before.rmse)


def test_a_newer_pickle_is_refused():
    rebuild, (state, version), _ = dense([1, 1]).__reduce__()
    with pytest.raises(ValueError, match=f"version {version + 1}, from a newer tagi_cy"):
        rebuild(state, version + 1)


def test_every_kind_of_model_has_a_saved_file():
    assert {type(opened(name)).__name__ for name in PREDICTIONS} == set(tg._storage.KINDS)


def test_wide_layers_draw_the_weights_that_saved_models_drew():
    layers = [tg.Linear(70, 300), tg.ReLU(), tg.Linear(300, 150), tg.ReLU(), tg.Linear(150, 1)]
    samples = tg.BayesByBackprop(layers, dtype="float64").sample(np.linspace(-1, 1, 70)[None], 3)
    np.testing.assert_allclose(samples.ravel(), [0.1988719, -0.2934423, -0.1074814], atol=1e-5)
