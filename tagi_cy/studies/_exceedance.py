"""The probability that outputs pass their thresholds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, override

import numpy as np
lazy from scipy import optimize

from tagi_cy._core.model import Model
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine
from tagi_cy._utils.types import Array, Indices
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._function import Function
from tagi_cy.studies._importance import Found, estimate, rare_points
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._responses import spread
from tagi_cy.studies._result import Result, Table
from tagi_cy.studies._sampling import REPLICATES, resampled
from tagi_cy.studies._subsets import CHAIN

POINTS = 2**14  # a level
PILOT = 1024  # points that show whether an event is rare
DRAWS = 80
MOST_MODES = 8  # of a series system, that are each sampled alone
FAR = 1e9  # stds, which stand for endlessly many
type Key = int | str


@dataclass(frozen=True, repr=False)
class Exceedance(Result):
    """The result of `exceedance`.

    Attributes
    ----------
    probability : float
    interval : pair of float
        At 95%, from epistemic uncertainty, an open border of failed runs, and sampling error.
    error : float
        The sampling error alone, at 95%.
    point : ndarray or None
        (X,): the most likely failing inputs, which are the nearest to the medians in normal
        scores. None if no inputs were found to fail.
    reliability_index : float
        That distance.
    """

    probability: float
    interval: tuple[float, float]
    error: float
    event: str
    point: Any
    reliability_index: float
    names: tuple[str, ...]
    failing: float
    notes: list[str]
    _facts = "event", "probability", "interval", "error", "reliability_index"

    @override
    def table(self) -> Table:
        point = [np.nan] * len(self.names) if self.point is None else self.point
        return Table("input", self.names, {"most likely failing point": point})

    @override
    def _summary(self) -> str:
        low, high = self.interval
        return (
            f"P({self.event})  {self.probability:.3g}\n95% interval    {low:.3g} to {high:.3g}\n"
            f"sampling error  {self.error:.2g}"
        )

    def __repr__(self) -> str:
        point = ["", self.table().text()] * (self.point is not None)
        return "\n".join([self._summary(), *point, *self.notes])


def finite_threshold(threshold: Any, name: str = "threshold") -> float:
    if not np.isfinite(check.as_doubles(threshold, name)).all() or np.ndim(threshold):
        raise ValueError(f"{name} must be a finite number, not {threshold}.")
    return float(threshold)


def _read_thresholds(given: Any, output: Key | None, names: Sequence[str]) -> dict[int, float]:
    if not hasattr(given, "keys") and np.ndim(given) == 0:
        return {position(output, names, "output"): finite_threshold(given)}
    if output is not None:
        raise ValueError("output goes with one threshold. Several are a dict by output.")
    if not hasattr(given, "keys") and len(given) != len(names):
        raise ValueError(f"A list of thresholds needs one for each of {len(names):,} outputs.")
    pairs = list(given.items() if hasattr(given, "keys") else enumerate(given))
    found = {
        position(key, names, "A threshold's output"): finite_threshold(t, f"threshold {key!r}")
        for key, t in pairs
    }
    if not 0 < len(found) == len(pairs):
        raise ValueError("The thresholds must name one or more different outputs.")
    return found


@dataclass(frozen=True)
class _Margins:
    """Of x: (n, modes), in stds, and positive where a mode fails. In a short series each output is
    a mode; any other system is one."""

    study: Study
    outputs: Indices
    thresholds: Array
    scales: Array  # negative where to fail is to fall below
    constants: Array  # NaN for an output that varies
    series: bool
    score: float = 0  # of the model's uncertainty, towards failure

    @classmethod
    def of(
        cls, study: Study, inputs: Inputs, limits: dict[int, float], signs: Array, series: bool
    ) -> _Margins:
        study, outputs = study.focused(np.array([*limits]))
        thresholds = np.array([*limits.values()])
        y = study.mean(inputs.sample(256, "random"))[:, outputs]
        varies = np.ptp(y, axis=0) > 0
        scales = signs * np.where(varies, y.std(axis=0), spread(y, thresholds))
        return cls(study, outputs, thresholds, scales, np.where(varies, np.nan, y[0]), series)

    @property
    def n_modes(self) -> int:
        return len(self.outputs) if self.series and len(self.outputs) <= MOST_MODES else 1

    def from_outputs(self, y: Array) -> Array:
        """An output that rests at a constant is endlessly many stds from its threshold, so it
        hides no other's way towards failure."""
        y = y.reshape(len(y), -1)[:, self.outputs]
        each = (y - self.thresholds) / self.scales
        each = np.where(y == self.constants, np.where(each > 0, FAR, -FAR), each)
        if self.n_modes > 1:
            return np.asarray(each)
        return np.asarray((np.max if self.series else np.min)(each, axis=1, keepdims=True))

    def __call__(self, x: Array) -> Array:
        if self.score == 0:
            return self.from_outputs(self.study.mean(x))
        scores = np.zeros(self.study.model.n_outputs)
        scores[self.outputs] = self.score * np.sign(self.scales)
        return self.from_outputs(self.study.model.predict(x).at_score(scores, noise=False))

    def of_modes(self, chosen: np.ndarray) -> _Margins:
        """Those alone, which is cheaper."""
        if self.n_modes == 1:
            return self
        study, outputs = self.study.focused(self.outputs[chosen])
        own = self.thresholds[chosen], self.scales[chosen], self.constants[chosen]
        return _Margins(study, outputs, *own, self.series, self.score)


def _failing_points(
    margins: _Margins, inputs: Inputs, n: int, seeds: list[list[int]]
) -> list[Found]:
    """For each seed, the points at which some mode fails.

    Levels of the greatest margin could follow one mode and lose another that is steeper. So each
    is sampled alone, and a point at which several fail is shared among them.

    A level's chains cost 2n evaluations for each mode. If one level would do, 2n Sobol' points
    for all the modes are about as accurate.
    """

    def counted(seed: list[int]) -> Found:
        u = normal_points(sobol_engine(len(inputs), seed), 2 * n)
        u = u[margins(inputs.weighted(u)[0]).max(axis=1) > 0]
        return Found(u, np.full(len(u), 0.5 / n))

    def of_mode(k: int) -> list[Found]:
        own, others = margins.of_modes(modes == k), margins.of_modes(modes != k)

        def shared(u: Array, weights: Array) -> Found:
            if len(modes) > 1 and len(u):
                weights = weights / (1 + np.sum(others(inputs.weighted(u)[0]) > 0, axis=1))
            return Found(u, weights)

        found = rare_points(lambda x: own(x)[:, 0], inputs, n, [[*seed, k] for seed in seeds])
        margins.study.report(0.6 * (k + 1) / len(modes))
        return [shared(*each) for each in found]

    if not inputs.restricted:
        pilot = margins(inputs.sample(PILOT, "sobol"))
        if np.mean(pilot.max(axis=1) > 0) >= CHAIN**-2:
            return [counted(seed) for seed in seeds]
    modes = np.arange(margins.n_modes)
    return list(map(Found.joined, *map(of_mode, range(len(modes))), strict=True))


def _nearest(margin: Callable[[Array], Array], inputs: Inputs, u: Array) -> Array:
    """Hasofer and Lind's design point, from the likeliest few of the failing points u."""
    steps = 1e-5 * np.vstack([np.eye(width := u.shape[1]), -np.eye(width)])

    def cost(points: Array) -> Array:
        return np.asarray(np.sum(points**2, axis=1) / 2 - inputs.weighted(points)[1])

    def at(points: Array) -> Array:
        return margin(inputs.weighted(np.atleast_2d(points).clip(-10, 10))[0])

    found = np.vstack([u[np.argsort(cost(u))[:4]], np.zeros(width)])
    for start in found[: 4 * (width <= 500)]:
        limit: Any = {"type": "ineq", "fun": lambda v: at(v) - 1e-9}
        limit["jac"] = lambda v: np.subtract(*np.split(at(v + steps), 2)) / 2e-5
        result = optimize.minimize(  # type: ignore[call-overload]
            lambda v: (v @ v / 2, v), start, jac=True, method="SLSQP", constraints=limit, tol=1e-9
        )
        # It may stop just short of the border, so points on its way back to the start count too.
        found = np.vstack([found, result.x + np.outer([0, 1e-6, 1e-4, 1e-2], start - result.x)])
    found = found[np.isfinite(found).all(axis=1)]
    return np.asarray(found[np.argmin(np.where(at(found) > 0, cost(found), np.inf))])


def exceedance(
    model: Model | Function,
    inputs: Inputs,
    threshold: float | Mapping[Any, float] | Sequence[float],
    *,
    below: bool | Collection[Key] = False,
    output: Key | None = None,
    system: Literal["any", "all"] = "any",
    seed: int = 0,
    progress: bool = True,
) -> Exceedance:
    """The probability that noise-free outputs pass their thresholds, down to about 1e-10.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
    threshold : float, dict by output name or position, or one for each output
    below : bool, or list of outputs
        Whether to fail is to fall below the threshold, or the outputs for which it is.
    output : int or str, optional
        The one that a single threshold is for.
    system : {"any", "all"}
        A series system fails if any output does, and a parallel one if all do.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Exceedance

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> result = tg.exceedance(lambda x: 3 * x[:, 0] + 4 * x[:, 1], inputs, 20)
    >>> print(f"{result.probability:.0e}, {result.reliability_index:.1f}")
    3e-05, 4.0
    """
    check.one_of(system, "system", ("any", "all"))
    with Study.running("Exceedance", model, inputs, progress) as (study, inputs):
        names = study.output_names
        limits = _read_thresholds(threshold, output, names)
        lower = set(limits if below else ())
        if isinstance(below, Collection):
            keys = [below] if isinstance(below, str) else below
            if not (lower := {position(key, names, "below") for key in keys}) <= set(limits):
                raise ValueError("below names an output that has no threshold.")
        terms = [f"{names[k]} {'<' if k in lower else '>'} {t:g}" for k, t in limits.items()]
        event = (" or " if system == "any" else " and ").join(
            terms[:8] + ["..."] * (len(terms) > 8)
        )
        signs = np.array([-1.0 if k in lower else 1.0 for k in limits])
        margins = _Margins.of(study, inputs, limits, signs, system == "any")
        return _result(margins, inputs, seed, event)


def _epistemic(margins: _Margins, inputs: Inputs, seed: int, probability: float) -> Array:
    """The 95% range over posterior draws, each within every plausible border of failed runs.
    Hardly any fails outside a wider region. Comparing each with the mean function on the same
    points cancels that region's sampling error."""
    study, sizes = margins.study, np.ones(1)
    if study.has_border:
        inputs = inputs.within(lambda x: study.regions(x).any(axis=1))
        sizes = study.regions(inputs.sample(4096, "sobol")).mean(axis=0).clip(1 / 4096)
    wider = replace(margins, score=3)
    u, weights = _failing_points(wider, inputs, 2**12, [[seed, REPLICATES]])[0]
    if len(u) == 0 and probability > 0:  # only scouts find it, and they need several seeds
        u, weights = _failing_points(wider, inputs, 2**12, [[seed, 0], [seed, 1]])[0]
    if len(u) == 0:
        return np.full(2, probability)
    some = slice(None, None, 1 + len(u) // (1024 if study.is_field else 4096))
    x, shares = inputs.weighted(u[some])[0], []
    weights = study.regions(x).T * weights[some] * weights.sum() / weights[some].sum()
    weights /= sizes[:, None]
    for y in study.drawn(x, seed, DRAWS):
        shares.append(weights @ (margins.from_outputs(y).max(axis=1) > 0))
        study.report(0.6 + 0.4 * len(shares) / DRAWS)
    base = weights[0] * (margins(x).max(axis=1) > 0)
    unit = probability / base.sum() if np.count_nonzero(base) >= 100 else 1
    return np.asarray(unit * np.quantile(shares, [0.025, 0.975], method="weibull"))


def _result(margins: _Margins, inputs: Inputs, seed: int, event: str) -> Exceedance:
    study, seeds = margins.study, [[seed, k] for k in range(REPLICATES)]
    replicates = _failing_points(margins, inputs, POINTS, seeds)
    probability, error = estimate(replicates)
    found, weights = max(replicates, key=lambda each: len(each.points))
    # Sobol' points are so even that all replicates may count alike, to within one point.
    probability, error = min(probability, 1.0), max(error, probability / POINTS)
    low, high = (
        [probability] * 2 if study.is_exact else _epistemic(margins, inputs, seed, probability)
    )
    interval = (
        max(probability - float(np.hypot(max(probability - low, 0), error)), 0),
        min(probability + float(np.hypot(max(high - probability, 0), error)), 1),
    )
    point, distance = None, np.inf
    if len(found):
        likely = found[resampled(np.log(weights + 1e-300), PILOT, np.random.default_rng(seed))]
        study.check_range(inputs.weighted(likely)[0], "the inputs that pass the threshold")
        u = _nearest(lambda x: margins(x).max(axis=1), inputs, found)
        point, distance = inputs.labelled(inputs.weighted(u[None])[0])[0], float(u @ u) ** 0.5
    names = tuple(study.input_names)
    return Exceedance(
        probability, interval, error, event, point, distance, names, study.failing, study.notes
    )
