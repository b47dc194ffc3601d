"""What test_mpi.py runs on every rank. Each case raises if it fails."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support import (
    IMAGE_NETWORKS,
    SAMPLED,
    assert_close,
    dense,
    everything,
    runs,
    small_sampled,
    toy_data,
)

import tagi_cy as tg
from tagi_cy._runtime.ranks import Ranks

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
X, Y = toy_data(100)


def shards(counts):
    return np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])


def assert_same_everywhere(model, x):
    results = WORLD.allgather(model.predict(x).std)
    np.testing.assert_array_equal(results[1:], results[:-1])


def steps_equal_those_on_the_joined_batch():
    makers = [
        lambda: dense([3, 20, 2]),
        lambda: dense([3, 20, 9, 2], tg.GELU(), heteroscedastic=True),
        *(lambda kind=kind: small_sampled(kind) for kind in SAMPLED),
    ]
    for counts, batch_size in ([16] * SIZE, 8), ([5, 27, 12][:SIZE], 8), ([0, 9, 3][:SIZE], 1):
        parts = shards(counts)
        for make in makers:
            shared, alone, mine = make(), make(), parts[RANK]
            shared.partial_fit(X[mine], Y[mine], None, batch_size, comm=WORLD)
            for first in range(0, max(counts), batch_size):
                rows = np.concatenate([part[first : first + batch_size] for part in parts])
                alone._n_rows = sum(counts) - len(rows)  # the prior is weighed against all the rows
                alone.partial_fit(X[rows], Y[rows], None, len(rows))
            assert_same_everywhere(shared, X)
            shared._noise_share = alone._noise_share = None  # which each call measures on its rows
            p, q = shared.predict(X), alone.predict(X)
            for name in "mean", "epistemic_var", "noise_var":
                assert_close(getattr(p, name), getattr(q, name), 1e-8)
            np.testing.assert_array_equal(shared.bounds, alone.bounds)


def known_noise_stays_with_its_rows():
    mine, std = shards([0, 70, 30] if SIZE == 3 else [70, 30])[RANK], np.linspace(0.1, 1, 100)
    shared = dense([3, 20, 2]).fit(X[mine], Y[mine], std[mine], 3, 100, comm=WORLD)
    alone = dense([3, 20, 2]).fit(X, Y, std, 3, 100)
    assert_close(shared.predict(X).std, alone.predict(X).std, 1e-10)
    assert_close(shared.history, alone.history, 1e-10)


def batch_normalisation_ends_the_same_everywhere():
    (shape, layers), (x, y) = IMAGE_NETWORKS["residual"], toy_data(60, 24)
    net = tg.Network(layers, input_shape=shape).fit(
        x[RANK::SIZE], y[RANK::SIZE], epochs=2, comm=WORLD
    )
    assert_same_everywhere(net, x)


def local_steps_learn_nearly_as_well():
    (x, y), (new_x, new_y), errors = toy_data(2000), toy_data(500, seed=1), []
    mine = shards([500, 1500, 0][:SIZE])[RANK]
    for steps in 1, 8:
        net = dense([3, 30, 2]).fit(x[mine], y[mine], epochs=3, comm=WORLD, local_steps=steps)
        errors.append(np.sqrt(np.mean((net.predict(new_x).mean - new_y) ** 2)))
        assert_same_everywhere(net, X)
    assert errors[0] != errors[1] < 1.3 * errors[0]


def a_small_surrogate_is_that_of_one_process():
    x, y = runs(60, noise=0.05)
    mine = shards([45, 15, 0][:SIZE])[RANK]
    for posterior in "full", "last_layer":
        shared, alone = (tg.Surrogate(posterior, iterations=9) for _ in range(2))
        shared.fit(x[mine], y[mine], comm=WORLD)
        assert_close(shared.predict(x).std, alone.fit(x, y).predict(x).std, 1e-8)


def large_surrogates_are_scaled_and_calibrated_on_all_rows():
    (x, y), new = runs(4000, noise=0.2), runs(2000, 1, noise=0.2)
    mine = np.argsort(x[:, 0])[shards([1000, 3000, 0][:SIZE])[RANK]]
    for posterior, noise in ("last_layer", None), ("diagonal", 8.0):
        model = tg.Surrogate(posterior, hidden=24, iterations=5, heteroscedastic=noise is None)
        scores = model.fit(x[mine], y[mine], noise, comm=WORLD).validate(*new)
        assert scores.q2 > 0.8
        assert 0.9 < scores.coverage < 0.985
        assert_close(model._fitted.encoder.scaling.scale / x.std(axis=0), np.ones(3), 1e-9)
        assert_same_everywhere(model, x[:9])


def a_mixed_committee_names_a_bad_run_by_its_row_among_all_ranks():
    x, y = runs(2600, noise=0.02)
    x[:, 1], y[2000] = np.round(x[:, 1] / 2), -9999
    mine = shards([1000, 1600, 0][:SIZE])[RANK]
    with (
        mock.patch("tagi_cy.surrogate.recipe.WORK", 1e6),
        mock.patch("tagi_cy.surrogate.hyperparameters.STEPS", 6),
    ):
        model = tg.Surrogate(iterations=3, hidden=6).fit(x[mine], y[mine], comm=WORLD)
    held = model.cross_validation
    assert (held.outliers, held.mean.shape, len(held.notes)) == ([2000], (2600,), 1)
    scored = ~np.isnan(held.mean) & (y > 0)
    assert np.sqrt(np.mean((held.mean - y)[scored] ** 2)) == pytest.approx(held.rmse)
    assert_same_everywhere(model, x[:9])


def a_field_takes_categories_fidelities_and_gradients_that_only_some_ranks_have():
    x, y, more = everything()
    order = np.lexsort([x["kind"].to_numpy(str), more["fidelity"]])
    mine = order[shards([12, len(x) - 12, 0][:SIZE])[RANK]]

    def fitted(rows, comm):
        own = {name: values[rows] for name, values in more.items()}
        return tg.Surrogate(iterations=3).fit(x.iloc[rows], y[rows], **own, comm=comm)

    shared, alone = fitted(mine, WORLD), fitted(order, None)
    assert (shared.categories, shared.fidelities) == (alone.categories, (0, 1))
    assert_close(shared.predict_mean(x), alone.predict_mean(x), 0.01)
    assert_same_everywhere(shared, x[:9])


def propagation_is_spread():
    net = dense([3, 20, 2])
    for n in 1, 50:
        shared, alone = (net.propagate(X[:n], std=abs(X[:n]), comm=comm) for comm in (WORLD, None))
        assert_close(shared.cov, alone.cov, 1e-13)
        assert_close(shared.cross_cov, alone.cross_cov, 1e-13)


def a_mistake_on_one_rank_raises_on_all():
    odd, bad = RANK == SIZE - 1, X.copy()
    bad[3, 1] = np.nan
    for model in dense([3, 4, 2]), small_sampled(tg.Ensemble), tg.Surrogate():
        with pytest.raises(ValueError, match="NaN at row 3, column 1"):
            model.fit(bad if odd else X, Y, comm=WORLD)
        with pytest.raises(ValueError, match=r"shape|numbers of inputs"):
            model.fit(X[:, : 3 - odd], Y, comm=WORLD)
        with pytest.raises(ValueError, match="whether noise_std is None"):
            model.fit(X, Y, 0.1 if odd else None, comm=WORLD)
        with pytest.raises(ValueError, match="no rows"):
            model.fit(X[:0], Y[:0], comm=WORLD)
    with pytest.raises(ValueError, match="differ in the model"):
        dense([3, 4, 2], seed=RANK).fit(X, Y, comm=WORLD)
    with pytest.raises(TypeError, match="batch_size must be a whole number"):
        dense([3, 4, 2]).fit(X, Y, batch_size=0.5 if odd else 4, comm=WORLD)
    with pytest.raises(FloatingPointError):
        dense([3, 4, 2], dtype="float32").fit(X * (1e30 if odd else 1), Y, 0.1, comm=WORLD)


def an_error_that_takes_more_than_a_message_keeps_its_family():
    with pytest.raises(UnicodeError, match="can't decode"):
        Ranks(WORLD).together((b"\xff" if RANK == 1 else b"").decode)


def sums_are_taken_in_the_order_of_the_ranks():
    for n in 1, 5, 100_003:
        terms = np.random.default_rng(n).lognormal(0, 9, (SIZE, n))
        np.testing.assert_array_equal(Ranks(WORLD).total(terms[RANK]), sum(terms))


def ranks_share_the_cores():
    assert WORLD.allreduce(Ranks(WORLD).threads(None)) <= max(SIZE, os.cpu_count())
    assert Ranks(WORLD).threads(5) == 5


def a_checkpoint_resumes():
    path, x, y = Path(sys.argv[1], "net.tagi"), X[RANK::SIZE], Y[RANK::SIZE]
    dense([3, 9, 2]).fit(x, y, epochs=2, comm=WORLD, checkpoint=path)
    resumed = dense([3, 9, 2]).fit(x, y, epochs=5, comm=WORLD, checkpoint=path)
    whole = dense([3, 9, 2]).fit(x, y, epochs=5, comm=WORLD)
    np.testing.assert_array_equal(resumed.predict(X).std, whole.predict(X).std)


CASES = [
    steps_equal_those_on_the_joined_batch,
    known_noise_stays_with_its_rows,
    batch_normalisation_ends_the_same_everywhere,
    local_steps_learn_nearly_as_well,
    a_small_surrogate_is_that_of_one_process,
    large_surrogates_are_scaled_and_calibrated_on_all_rows,
    a_mixed_committee_names_a_bad_run_by_its_row_among_all_ranks,
    a_field_takes_categories_fidelities_and_gradients_that_only_some_ranks_have,
    propagation_is_spread,
    a_mistake_on_one_rank_raises_on_all,
    an_error_that_takes_more_than_a_message_keeps_its_family,
    sums_are_taken_in_the_order_of_the_ranks,
    ranks_share_the_cores,
    a_checkpoint_resumes,
]

if __name__ == "__main__":
    for case in CASES:
        case()
    finished = WORLD.allreduce(1)
    if RANK == 0:
        print(f"{finished} ranks passed")
