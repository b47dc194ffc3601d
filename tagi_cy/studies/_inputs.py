"""The inputs' joint distribution."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats
lazy from scipy.special import ndtri
lazy from scipy.stats import qmc

from tagi_cy._core.categories import Categories
from tagi_cy._core.model import Model
from tagi_cy._core.propagation import read_covariance
from tagi_cy._utils import validation as check
from tagi_cy._utils.design import Design
from tagi_cy._utils.points import normal_points, sobol_engine, square_root, unit_points
from tagi_cy._utils.types import Array, Names
from tagi_cy.studies._categorical import Categorical
from tagi_cy.studies._joint import fit_joint, require_matrices
from tagi_cy.studies._marginal import Marginal
from tagi_cy.studies._restriction import Linear, Restriction

PILOT = 4096
LEAST_ACCEPTED = 1e-3


@final
class Inputs:
    """Marginals joined by a Gaussian copula, and held to linear constraints.

    Parameters
    ----------
    marginals : list, or dict by name
        Of scipy.stats distributions, `Categorical` and `Empirical` ones, and fixed values.
    correlation : array_like, optional
        (X, X), of their normal scores. Without it they are independent.
    constraints : list of scipy.optimize.LinearConstraint, optional
        With a coefficient for each marginal, in their order. The distribution is then the one
        given that these hold, so uniform fractions that sum to one are uniform over the blends.

    Examples
    --------
    >>> from scipy.optimize import LinearConstraint
    >>> blend = tg.Inputs([stats.uniform()] * 3, constraints=[LinearConstraint([1, 1, 1], 1, 1)])
    >>> np.allclose(blend.sample(5).sum(axis=1), 1)
    True
    """

    def __init__(
        self,
        marginals: Sequence[Any] | Mapping[str, Any],
        correlation: ArrayLike | None = None,
        *,
        constraints: Any = (),
    ) -> None:
        self.names: Names = None
        self._coded = False  # whether samples have a model's numbers in place of labels
        if isinstance(marginals, Mapping):
            self.names, marginals = tuple(marginals), list(marginals.values())
        self.marginals = [
            m if isinstance(m, Marginal) else Marginal(m, f"The marginal of input {key!r}")
            for key, m in zip(self.names or itertools.count(), marginals, strict=False)
        ]
        width = check.whole_number(len(self.marginals), "The number of marginals")
        # The normal scores are shift + u · factor, for independent standard normal u.
        self._shift: Array = np.zeros(width)
        self._factor: Array | None = None
        if correlation is not None:
            matrix = read_covariance(correlation, 1, width, self.names)[0]
            if not np.allclose(np.diag(matrix), 1, atol=1e-6):
                raise ValueError("correlation must have ones on its diagonal.")
            if np.abs(matrix - np.diag(np.diag(matrix))).max() > 0:
                self._factor = square_root(matrix)
        self.linear = Linear.read(constraints, width) if constraints else None
        self._region: Callable[[Array], np.ndarray] | None = None
        self._checked()

    @classmethod
    def gaussian(
        cls, mean: ArrayLike, cov: ArrayLike, names: Sequence[str] | None = None
    ) -> Inputs:
        """A multivariate Gaussian.

        Parameters
        ----------
        mean : array_like of shape (X,)
            A series gives the names, or is matched to them.
        cov : array_like of shape (X, X)
            It may be singular.
        names : sequence of str, optional
            The inputs' names.

        Returns
        -------
        Inputs
        """
        labels = tuple(getattr(mean, "keys", tuple)() if names is None else names)
        given = labels if labels and all(isinstance(label, str) for label in labels) else None
        centre = check.as_doubles(check.by_name(mean, "mean", given), "mean").ravel()
        if given and len(set(given)) != len(centre):
            raise ValueError(f"names must be {len(centre)} different names.")
        check.require_finite(centre[None], "mean", given)
        matrix = read_covariance(cov, 1, len(centre), given)[0]
        std = np.sqrt(np.diag(matrix))
        correlation = matrix / np.outer(*[np.where(std > 0, std, 1)] * 2)
        np.fill_diagonal(correlation, 1)
        marginals = list(map(Marginal.gaussian, centre.tolist(), std.tolist(), strict=True))
        return cls(marginals, correlation)._with(names=given)

    @classmethod
    def from_samples(cls, table: Any) -> Inputs:
        """The distribution of measured inputs.

        Parameters
        ----------
        table : array_like or data frame
            (n, X). Columns of text, booleans or a category type are categorical.

        Returns
        -------
        Inputs
            `Empirical` marginals, the Gaussian copula of their ranks, and any linear equation that
            all the rows meet. A dependence that is not monotonic is lost.
        """
        names, marginals, correlation, equations = fit_joint(table)
        return cls(marginals, correlation)._with(names=names).on(equations)

    @classmethod
    def from_model(cls, model: Model) -> Inputs:
        """Uniform over a model's training runs, with their categories, integers and equations.

        Parameters
        ----------
        model : Model
        """
        if (bounds := model.bounds) is None:
            raise ValueError("The model has no training data to go by.")
        if attempts := model.attempts:
            bounds = np.quantile(np.vstack([bounds, attempts.x]), [0, 1], axis=0)
        marginals = [stats.uniform(a, b - a) if b > a else a for a, b in bounds.T.tolist()]
        for k in model.integer_inputs:
            marginals[k] = stats.randint(np.ceil(bounds[0, k]), np.floor(bounds[1, k]) + 1)
        for k, labels in model.categories.items():
            marginals[k] = Categorical(labels)
        inputs = cls(marginals)._with(names=model.input_names)
        return inputs.on(model.equations)

    def _with(self, **changes: Any) -> Inputs:
        result = copy.copy(self)
        vars(result).update(changes)
        for cached in "_restriction", "_ceiling":
            vars(result).pop(cached, None)
        return result

    def _checked(self) -> Inputs:
        if self.linear is not None:
            self.sample(1)
        return self

    def on(self, equations: Array | None) -> Inputs:
        """Held to those as well, each given by its coefficients and its right-hand side."""
        if equations is None or len(equations) == 0:
            return self
        added = Linear(equations[:, :-1], equations[:, -1], equations[:, -1])
        return self._with(linear=Linear.joined(self.linear, added))._checked()

    def within(self, region: Callable[[Array], np.ndarray] | None) -> Inputs:
        """Given that a test of the rows x holds. It replaces any earlier one."""
        return self._with(_region=region)

    def __len__(self) -> int:
        return len(self.marginals)

    @property
    def restricted(self) -> bool:
        """Whether points need the weights of `weighted`."""
        return self.linear is not None or self._region is not None

    @property
    def independent(self) -> bool:
        return self._factor is None and not self.restricted

    def linked(self) -> np.ndarray:
        """(X, X): which pairs are correlated, or stand in one constraint."""
        used = np.zeros((0, len(self))) if self.linear is None else abs(self.linear.matrix)
        pairs = (abs(self.copula()[1]) > 1e-12) | (used.T @ used > 0)
        varies = np.ptp(self.box(), axis=0) > 0
        return np.asarray(pairs & varies & varies[:, None])

    def copula(self) -> tuple[Array, Array]:
        """The mean and covariance of the normal scores."""
        require_matrices(len(self), 3)
        factor = np.eye(len(self)) if self._factor is None else self._factor
        return self._shift, factor.T @ factor

    def gaussian_moments(self) -> tuple[Array, Array] | None:
        """The mean and covariance, if the inputs are Gaussian."""
        if self.restricted or not all(marginal.affine for marginal in self.marginals):
            return None
        require_matrices(len(self), 2)
        mean, std = np.array([marginal.affine for marginal in self.marginals]).T
        root = np.diag(std) if self._factor is None else self._factor * std
        return mean + std * self._shift, root.T @ root

    @functools.cached_property
    def _restriction(self) -> Restriction | None:
        return self.linear and Restriction(self.marginals, self.linear)

    def order(self) -> np.ndarray:
        """The one in which `weighted` draws best."""
        return self._restriction.order if self._restriction else np.arange(len(self))

    def at_scores(self, scores: Array) -> Array:
        x = np.empty(scores.shape)
        for k, marginal in enumerate(self.marginals):
            x[..., k] = marginal.value(scores[..., k])
        return x

    def weighted(self, u: Array, order: np.ndarray | None = None) -> tuple[Array, Array]:
        """The inputs (n, X) at independent standard normal points (n, X), and their log weights.
        With an `order`, each input depends on its own and the earlier ones' coordinates alone."""
        restriction, root = self._restriction, None
        logs: Array = np.zeros(len(u))
        if order is None and restriction:
            order = restriction.order
        if order is not None and self._factor is not None:
            root = np.linalg.cholesky(self.copula()[1][np.ix_(order, order)] + jitter(len(self)))
        if order is not None and restriction:
            x, logs = restriction.weighted(u, order, self._shift, root)
        elif order is not None and root is not None:
            x = self.at_scores(self._shift + (u[:, order] @ root.T)[:, np.argsort(order)])
        else:
            x = self.at_scores(u if self._factor is None else self._shift + u @ self._factor)
        return x, logs if self._region is None else np.where(self._region(x), logs, -np.inf)

    @functools.cached_property
    def _ceiling(self) -> tuple[float, float]:
        """The greatest log weight, and the share of points that rejection then keeps."""
        logs = self.weighted(normal_points(sobol_engine(len(self), 0), PILOT))[1]
        if logs.max() == -np.inf or (share := np.exp(logs - logs.max()).mean()) < LEAST_ACCEPTED:
            cause = "constraints leave" if self._region is None else "failing runs leave"
            raise ValueError(
                f"The {cause} almost none of the inputs' probability. Narrow the marginals."
            )
        return float(logs.max()), float(share)

    def _accepted(self, n: int, points: Callable[[int], Array]) -> Array:
        """The first n that pass rejection, which takes the last coordinate of uniform points."""
        (ceiling, share), parts, marks = self._ceiling, [], np.empty(0)
        size = 1 << int(min(max(1.2 * n / share, 64), 2**19 / len(self) + 1)).bit_length()
        while np.sum(marks > ceiling) < n:
            u = points(size)
            x, logs = self.weighted(ndtri(u[:, :-1]))
            ceiling, own = max(ceiling, float(logs.max())), logs - np.log(u[:, -1])
            parts.append(x[own > ceiling])
            marks = np.append(marks, own[own > ceiling])
        return np.asarray(np.vstack(parts)[marks > ceiling][:n])

    def from_unit(self, levels: Array) -> Array:
        """The inputs (n, X) at independent uniform coordinates, between 0 and 1. Restricted ones
        have no such map, and the levels then only seed as many random draws."""
        if self.restricted:
            return self._design(len(levels), "random", hash(tuple(levels[0].tolist())) % 2**63)
        if self._factor is not None:
            return self.weighted(ndtri(levels))[0]
        x = np.empty(levels.shape)
        for k, marginal in enumerate(self.marginals):
            x[:, k] = marginal.quantile(levels[:, k])
        return x

    def weighted_unit(self, levels: Array) -> tuple[Array, Array | None]:
        """The same, with weights if they are restricted. Points of no weight are left out."""
        if not self.restricted:
            return self.from_unit(levels), None
        x, logs = self.weighted(ndtri(levels))
        return x[logs > -np.inf], np.exp(logs[logs > -np.inf] - self._ceiling[0])

    def typical(self) -> Array:
        """(X,): the medians, or under a restriction the likely point that is nearest to them."""
        if not self.restricted:
            return np.asarray(self.weighted(np.zeros((1, len(self))))[0][0])
        x = self._design(256, "sobol", 0)
        moves = abs(x - np.median(x, axis=0)) / (x.std(axis=0) + 1e-300)
        return np.asarray(x[moves.sum(axis=1).argmin()])

    def box(self) -> Array:
        """The range in which the studies of design choose each input.

        Returns
        -------
        ndarray of shape (2, X)
            Its support, or its 0.1% and 99.9% points where that is endless.
        """
        return np.transpose([marginal.ends for marginal in self.marginals])

    @property
    def categorical(self) -> dict[int, Categorical]:
        """Those marginals, by position."""
        return {
            k: m.given for k, m in enumerate(self.marginals) if isinstance(m.given, Categorical)
        }

    def labelled(self, x: Array) -> Any:
        """Rows with labels in place of their codes: an array of objects, unless all are numbers."""
        if all(type(a) in (int, float) for m in self.categorical.values() for a in m.labels):
            return x
        result = x.astype(object)
        for k, marginal in self.categorical.items():
            labels = np.array(marginal.labels, object)[marginal.probabilities > 0]
            result[:, k] = labels[(x[:, k, None] == marginal.codes).argmax(axis=1)]
        return result

    def coded_for(self, categories: Categories, names: Sequence[str]) -> Inputs:
        """With the numbers that stand for the labels in a model of those categories."""
        marginals = list(self.marginals)
        for k, (marginal, name) in enumerate(zip(self.marginals, names, strict=True)):
            given = marginal.given
            if k in categories:
                if marginal.affine and not marginal.affine[1]:
                    given = Categorical([given])
                elif not isinstance(given, Categorical) and 0 < marginal.count <= 1000:
                    values = marginal.across((np.arange(marginal.count) + 0.5) / marginal.count)
                    shares = np.diff(marginal.level(values), prepend=0)
                    given = Categorical(values, shares / shares.sum())
                if not isinstance(given, Categorical):
                    raise ValueError(
                        f"{name} is categorical, so its marginal must be a Categorical."
                    )
                marginals[k] = Marginal(given.coded_as(categories[k], name))
            elif isinstance(given, Categorical) and any(isinstance(a, str) for a in given.labels):
                raise ValueError(f"The model takes numbers for {name}, not {given}.")
        return self._with(marginals=marginals, _coded=True)

    def sample(
        self, n: int, method: Literal["lhs", "sobol", "random"] = "lhs", *, seed: int = 0
    ) -> Any:
        """A design.

        Parameters
        ----------
        n : int
        method : {"lhs", "sobol", "random"}
            A Latin hypercube, scrambled Sobol' points, or plain random ones. Under constraints,
            "lhs" gives Sobol' points too.
        seed : int

        Returns
        -------
        ndarray
            (n, X), of objects if there are categories of text or booleans. If the inputs have
            names, a model matches its columns by them.
        """
        x = self._design(n, method, seed)
        return x if self._coded else Design.of(self.labelled(x), self.names)

    def _design(self, n: int, method: str, seed: int) -> Array:
        check.one_of(method, "method", ("lhs", "sobol", "random"))
        n, rng = check.whole_number(n, "n"), np.random.default_rng(seed)
        if self.restricted and method == "random":
            return self._accepted(n, lambda size: rng.uniform(1e-12, 1, (size, len(self) + 1)))
        if self.restricted:
            return self._accepted(
                n, functools.partial(unit_points, sobol_engine(len(self) + 1, rng))
            )
        if method == "random":
            return self.weighted(rng.normal(size=(n, len(self))))[0]
        if method == "lhs":
            return self.from_unit(unit_points(qmc.LatinHypercube(len(self), seed=rng), n))
        points = unit_points(sobol_engine(len(self), rng), 1 << (n - 1).bit_length())
        return self.from_unit(points[:n])

    def in_order(self, names: Sequence[str]) -> Inputs:
        check.require_columns(own := self.names or (), names, "inputs")
        places = {name: k for k, name in enumerate(own)}
        order, factor, linear = [places[name] for name in names], self._factor, self.linear
        if factor is not None:
            factor = square_root(factor[:, order].T @ factor[:, order])
        if linear is not None:
            for k in np.setdiff1d(np.flatnonzero(linear.matrix.any(axis=0)), order):
                raise ValueError(f"A constraint involves {own[k]!r}, which the model lacks.")
            linear = linear._replace(matrix=linear.matrix[:, order])
        marginals, shift = [self.marginals[k] for k in order], self._shift[order]
        return self._with(
            names=tuple(names), marginals=marginals, linear=linear, _shift=shift, _factor=factor
        )

    def joined(self, other: Inputs) -> Inputs:
        """With more named inputs after these, independent of them and with no constraints."""
        added, factor, linear = (0, len(other)), self._factor, self.linear
        if factor is not None:
            factor = np.pad(factor, added) + np.diag(np.pad(np.ones(len(other)), (len(self), 0)))
        return self._with(
            names=(*(self.names or ()), *(other.names or ())),
            marginals=self.marginals + other.marginals,
            linear=linear and linear._replace(matrix=np.pad(linear.matrix, [(0, 0), added])),
            _shift=np.pad(self._shift, added),
            _factor=factor,
        )

    def given(self, values: Mapping[int, float], informs: Collection[int]) -> Inputs:
        """With the inputs at these positions fixed. Those in `informs` condition the others."""
        known, shift, factor = list(informs), self._shift, self._factor
        marginals = list(self.marginals)
        for k, value in values.items():
            marginals[k] = marginals[k].fixed_at(float(value))
        if factor is not None and known:
            scores = np.array([self.marginals[k].score(values[k]) for k in known])
            cov = factor.T @ factor
            gain = cov[:, known] @ np.linalg.pinv(cov[np.ix_(known, known)])
            shift = shift + gain @ (scores - shift[known])
            factor = square_root(cov - gain @ cov[known])
        return self._with(marginals=marginals, _shift=shift, _factor=factor)

    def __repr__(self) -> str:
        kind = "independent" if self._factor is None else "correlated"
        kind = "constrained" if self.linear else kind
        return f"Inputs({len(self)} {kind}{': ' + ', '.join(self.names) if self.names else ''})"


def jitter(width: int) -> Array:
    """What gives a singular correlation a Cholesky factor."""
    return 1e-11 * np.eye(width)
