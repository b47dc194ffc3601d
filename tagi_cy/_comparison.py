"""Sets each rule of propagation, in both modes, against sampling, layer by layer."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._network import Network
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine, square_root
from tagi_cy._utils.types import RULES, Array
from tagi_cy.layers import Linear
from tagi_cy.layers._base import walk

SAMPLING = "sampling"
ERRORS = "mean", "std", "correlation"
BLOCK = 2**20  # units of one layer that are held at a time
ROWS_A_DRAW = 32  # that share one draw of a layer's parameters, unless it is a dense one


@dataclass(frozen=True, repr=False)
class RuleComparison:
    """What `compare_rules` found. It prints as a table.

    Each error is (methods, layers), a root mean square over the units and the points.

    Attributes
    ----------
    methods : tuple of str
        Each rule and mode, such as ``"exact, full"``, and last ``"sampling"``, whose errors are
        those of the reference itself.
    layers : tuple of str
        The network's layers.
    mean, std : ndarray
        The errors of the units' means and stds, over the root mean square of their sampled stds.
    correlation : ndarray
        The error of the correlations between units. A pair counts by the product of its variances.
        It is NaN for a layer that has no two units that vary.
    seconds : ndarray
        (methods,): the time for one point through the whole network.
    """

    methods: tuple[str, ...]
    layers: tuple[str, ...]
    mean: Array
    std: Array
    correlation: Array
    seconds: Array

    def __repr__(self) -> str:
        width = max(map(len, self.layers)) + 4

        def row(label: str, cells: Sequence[str]) -> str:
            return (f"{label:<{width}}" + "".join(f"{cell:>10}" for cell in cells)).rstrip()

        rules, modes = zip(*(method.partition(", ")[::2] for method in self.methods), strict=True)
        lines = [row("", rules), row("", modes)]
        for name in ERRORS:
            lines.append(f"error of {name}" + ("" if name == "correlation" else ", % of std"))
            scale, digits = (1, 4) if name == "correlation" else (100, 2)
            for index, errors in enumerate(scale * getattr(self, name).T):
                cells = ["" if np.isnan(error) else f"{error:.{digits}f}" for error in errors]
                lines.append(row(f"{index:>3} {self.layers[index]}", cells))
        lines += [
            "time a point",
            row("    ms", [f"{1e3 * s:,.{3 if s < 0.1 else 0}f}" for s in self.seconds]),
        ]
        return "\n".join(lines)


class _Units(NamedTuple):
    mean: Array  # (W,)
    cov: Array  # (W, W)

    def correlations(self) -> Array:
        std = np.sqrt(np.diag(self.cov))
        inverse = np.divide(1, std, out=np.zeros(len(std)), where=std > 0)
        return np.asarray(self.cov * inverse * inverse[:, None])

    def squared_errors(self, truth: _Units) -> list[float]:
        var = np.diag(truth.cov)
        if not var.any():
            return [0, 0, np.nan]
        share = var / var.sum()
        weights = np.outer(share, share) - np.diag(share**2)
        misses = np.sum(weights * (self.correlations() - truth.correlations()) ** 2)
        return [
            float(np.sum((self.mean - truth.mean) ** 2) / var.sum()),
            np.sum((np.sqrt(np.diag(self.cov)) - np.sqrt(var)) ** 2) / var.sum(),
            misses / weights.sum() if weights.any() else np.nan,
        ]


def _sampler(
    stage: Network | None, uncertain: bool, rng: np.random.Generator
) -> Callable[[Array], Array]:
    """A function from samples of a layer's inputs to samples of its outputs."""
    if stage is None:
        return lambda x: x
    if not (uncertain and stage._plan.var.any()):
        return stage.layerwise().network.draw(0)

    def dense(x: Array) -> Array:
        """Given its inputs, its outputs are independent Gaussians."""
        prediction = stage.predict(x)
        return prediction.at_score(rng.standard_normal(prediction.mean.shape), noise=False)

    def drawn(x: Array) -> Array:
        parts = np.split(x, range(ROWS_A_DRAW, len(x), ROWS_A_DRAW))
        return np.vstack([stage.draw(int(rng.integers(2**62)))(part) for part in parts])

    return dense if isinstance(stage.layers[0], Linear) else drawn


def _sampled(samplers: Sequence[Callable[[Array], Array]], blocks: Iterator[Array]) -> list[_Units]:
    """Sums are taken about each layer's first sample, so that they do not cancel."""
    origins: dict[int, Array] = {}
    sums: list[Any] = [0] * len(samplers)
    products, n = sums.copy(), 0
    for units in blocks:
        n += len(units)
        for k, sampler in enumerate(samplers):
            units = sampler(units)
            moves = units - origins.setdefault(k, units[0].copy())
            sums[k] += moves.sum(axis=0)
            products[k] += moves.T @ moves
    return [
        _Units(origins[k] + sums[k] / n, (products[k] - np.outer(sums[k], sums[k] / n)) / n)
        for k in range(len(samplers))
    ]


def _least_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def compare_rules(
    network: Network,
    mean: ArrayLike,
    cov: ArrayLike | None = None,
    *,
    std: ArrayLike | None = None,
    parameter_uncertainty: bool = True,
    samples: int = 2**16,
    seed: int = 0,
) -> RuleComparison:
    """Set each rule that the layers have, in both modes, against sampling, layer by layer.

    Parameters
    ----------
    network : Network
    mean, cov, std : array_like
        One or more Gaussian inputs, as for `Network.propagate`.
    parameter_uncertainty : bool
        Whether the parameters are drawn too, or are their means.
    samples : int
        For each point, rounded up to a power of two. The inputs are scrambled Sobol' points.
    seed : int
        Of the samples.

    Returns
    -------
    RuleComparison

    Examples
    --------
    >>> import tagi_cy as tg
    >>> net = tg.Network([tg.Linear(2, 20), tg.ReLU(), tg.Linear(20, 1)])
    >>> found = tg.compare_rules(net, [0.1, 0.2], std=0.5, parameter_uncertainty=False)
    >>> bool(found.std[found.methods.index("exact, full"), -1] < 0.001)
    True
    """
    if not isinstance(network, Network):
        raise TypeError(f"Rules are compared on a Network, not on a {type(network).__name__}.")
    half = 1 << (check.whole_number(samples, "samples", least=4, most=2**30) - 1).bit_length() - 1
    rng = np.random.default_rng(check.whole_number(seed, "seed", least=0))
    inputs, stages = network._gaussian(mean, cov, std), network._stages()
    if (n := len(inputs.mean)) == 0:
        raise ValueError("mean has no rows.")
    widths = [network.n_inputs, *(stage.n_outputs for stage in stages if stage)]
    require_memory(80.0 * sum(w * w for w in widths), "The layers' covariances", "Use fewer units.")
    block = min(half, 1 << max(BLOCK // max(widths), 1).bit_length() - 1)
    samplers = [_sampler(stage, parameter_uncertainty, rng) for stage in stages]
    propagate = functools.partial(
        network.propagate, parameter_uncertainty=parameter_uncertainty, tolerance=None
    )
    methods: dict[str, Any] = {
        f"{rule}, {mode}": functools.partial(propagate, rule=rule, covariance=mode)
        for rule in RULES
        if all(rule in layer.rules for layer in walk(network.layers))
        for mode in ("diagonal", "full")
    }

    def blocks(centre: Array, root: Array) -> Iterator[Array]:
        engine = sobol_engine(len(centre), rng.integers(2**62))
        return (centre + normal_points(engine, block) @ root for _ in range(half // block))

    squares, sampling = np.zeros((len(methods) + 1, len(stages), len(ERRORS))), 0.0
    for row, centre in enumerate(inputs.mean.astype(float)):
        own = row % len(inputs.var)
        given = np.diag(inputs.var[own]) if inputs.cov is None else inputs.cov[own]
        # The root of the correlations, so that inputs in unlike units keep their precision.
        root = square_root(_Units(centre, given).correlations()) * np.sqrt(np.diag(given))
        start = time.perf_counter()
        halves = list(zip(*(_sampled(samplers, blocks(centre, root)) for _ in "ab"), strict=True))
        sampling += time.perf_counter() - start
        truths = [_Units((a.mean + b.mean) / 2, (a.cov + b.cov) / 2) for a, b in halves]
        for k, method in enumerate(methods.values()):
            squares[k] += [
                _Units(layer.mean[0], layer.cov[0]).squared_errors(truth)
                for layer, truth in zip(
                    method(centre[None], given, layers=True).layers, truths, strict=True
                )
            ]
        # A half is as far from the mean of both as that is from the truth.
        squares[-1] += [
            a.squared_errors(truth) for (a, _), truth in zip(halves, truths, strict=True)
        ]
    seconds = [_least_time(functools.partial(f, mean, cov, std=std)) for f in methods.values()]
    errors = np.sqrt(squares / n).transpose(2, 0, 1)
    return RuleComparison(
        *((*methods, SAMPLING), tuple(_label(layer) for layer in network.layers)),
        *(errors[0], errors[1], errors[2], np.array([*seconds, sampling]) / n),
    )


def _label(layer: object) -> str:
    text = repr(layer)
    return text if len(text) <= 30 else type(layer).__name__
