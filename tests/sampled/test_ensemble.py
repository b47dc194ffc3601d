import numpy as np
import pytest

import tagi_cy as tg


@pytest.mark.parametrize("failed", [False, True])
def test_it_learns_the_same_from_its_priors_kept_outputs(failed, monkeypatch):
    x = np.random.default_rng(0).normal(size=(50, 12))
    y = np.tanh(x[:, :2])
    y[7] = np.nan if failed else 0

    def fitted():
        net = tg.Ensemble([tg.Linear(12, 9), tg.ReLU(), tg.Linear(9, 2)], members=5)
        return net.fit(x, y, epochs=3, skip_failed=True).sample(x, 5)

    kept = fitted()
    monkeypatch.setattr(tg.Ensemble, "_prior_outputs", lambda *_: None)
    np.testing.assert_allclose(kept, fitted(), 0, 1e-12)
