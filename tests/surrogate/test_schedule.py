"""Trainers share their rounds of tasks."""

import numpy as np
import pytest
from support import assert_close, toy_data

import tagi_cy as tg
from tagi_cy.surrogate import data, schedule
from tagi_cy.surrogate.linear_posterior import condition_weights
from tagi_cy.surrogate.schedule import each, together


def doubling(start, n_rounds):
    values = [start] * (1 + start % 3)
    for _ in range(n_rounds):
        values = yield from each(lambda value: 2 * value, values)
    return values


@pytest.mark.parametrize("most", [1, 3, 32])
def test_each_trainer_gets_its_own_results_however_long_it_runs(most, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_TOGETHER", most)
    lengths = np.random.default_rng(0).integers(0, 5, 40).tolist()
    results = data.Job(None, 0, 3).run(together(map(doubling, range(40), lengths, strict=True)))
    assert results == [[k * 2**n] * (1 + k % 3) for k, n in enumerate(lengths)]


def test_outputs_members_and_folds_are_scheduled_together(monkeypatch):
    sizes, plain = [], data.parallel_map
    monkeypatch.setattr(
        data, "parallel_map", lambda f, items, n: sizes.append(len(items)) or plain(f, items, n)
    )
    tg.Surrogate(iterations=3).fit(*toy_data(30, 3, 4))
    assert sizes[0] == 4 * (8 + 8)


def test_many_rows_are_conditioned_on_in_parts():
    rng = np.random.default_rng(0)
    features, y, root = rng.normal(size=(12_000, 40)), rng.normal(size=12_000), rng.random(12_000)
    scaled = features * (root := 0.02 * root)[:, None]
    covariance = np.linalg.inv(np.eye(40) + scaled.T @ scaled)
    mean, factor = condition_weights(lambda part: (features[part], y[part]), root, 40, 2)
    assert_close(factor.T @ factor, covariance, 1e-12)
    assert_close(mean, covariance @ scaled.T @ (root * y), 1e-12)
