"""The distribution of a categorical input."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np

from tagi_cy._core.categories import Label, as_label, code_of, codes_of, ordered
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array


def _in_order(probabilities: Any, labels: Sequence[Label]) -> Any:
    """A dict or a series is read by label, unless the series' index holds row numbers."""
    if not hasattr(probabilities, "items"):
        return probabilities
    keys, is_dict = list(map(as_label, probabilities.keys())), isinstance(probabilities, Mapping)
    numbered = not is_dict and all(type(key) is int for key in keys)
    if len(keys) != len(labels) or set(keys) != set(labels):
        if numbered:
            return probabilities
        raise ValueError(f"probabilities are for {keys[:20]}, not for {list(labels[:20])}.")
    if numbered and keys != list(labels):
        raise ValueError(
            "The index of probabilities could be the labels or row numbers. Pass a dict or a list."
        )
    by_label = dict(zip(keys, (share for _, share in probabilities.items()), strict=True))
    return [by_label[label] for label in labels]


@final
class Categorical:
    """A marginal of `Inputs` that takes one of some labels.

    Parameters
    ----------
    labels : iterable of str, bool or numbers
        The categories.
    probabilities : array_like, optional
        One for each, summing to one. By default they are equal. A dict, or a series that is
        indexed by the labels, is matched to them.

    Examples
    --------
    >>> inputs = tg.Inputs({"material": tg.Categorical(["steel", "brass"], [0.8, 0.2])})
    >>> sorted(inputs.sample(5)[:, 0])
    ['brass', 'steel', 'steel', 'steel', 'steel']
    """

    def __init__(self, labels: Iterable[Any], probabilities: Any = None) -> None:
        given = [] if isinstance(labels, str) else list(map(as_label, labels))
        self.labels: tuple[Label, ...] = tuple(label for label in given if label is not None)
        if not 0 < len(given) == len(set(self.labels)):
            raise ValueError(
                f"labels must be a list of different words or numbers, not {labels!r}."
            )
        even = np.full(len(given), 1 / len(given))
        if probabilities is None:
            values = list(labels.values()) if isinstance(labels, Mapping) else []
            if all(isinstance(a, float) for a in values) and abs(sum(values) - 1) < 1e-6:
                raise ValueError(
                    "Only the keys of a dict are labels. If its values are their probabilities, "
                    "pass it as those too; otherwise pass a list."
                )
            probabilities = even
        shares = check.as_doubles(_in_order(probabilities, self.labels), "probabilities")
        check.require_non_negative(shares, "probabilities")
        if shares.shape != even.shape or abs(shares.sum() - 1) > 1e-6:
            raise ValueError(f"probabilities must be {len(given)} numbers that sum to one.")
        self.probabilities = shares / shares.sum()
        self._known = self.known()
        self._codes = self._among(self._known, "")

    def known(self) -> tuple[Label, ...]:
        """The labels in the order that a model keeps them in."""
        return tuple(ordered(self.labels))

    def _among(self, known: Sequence[Label], name: str) -> Array:
        return np.array([code_of(label, known, name) for label in self.labels])

    def coded_as(self, known: Sequence[Label], name: str) -> Categorical:
        """With the numbers that a model of those categories has for the labels."""
        result = copy.copy(self)
        result._known, result._codes = tuple(known), self._among(known, name)
        return result

    def only(self, code: float) -> Categorical | float:
        """The one category that has that code, or else the number itself."""
        labels = [
            a for a, own in zip(self._known, codes_of(self._known), strict=True) if own == code
        ]
        return Categorical(labels).coded_as(self._known, "") if labels else code

    @property
    def codes(self) -> Array:
        """The numbers that stand for the labels that can occur."""
        return self._codes[self.probabilities > 0]

    def ppf(self, level: Array) -> Array:
        edges = np.cumsum(self.probabilities[self.probabilities > 0])[:-1]
        return self.codes[np.searchsorted(edges, level, side="right")]

    def cdf(self, value: Array) -> Array:
        """It matches `ppf` only if the codes ascend."""
        return np.asarray((self._codes <= np.asarray(value)[..., None]) @ self.probabilities)

    def middle(self, code: float) -> float:
        """The level in the middle of that category's share."""
        middles = np.cumsum(self.probabilities) - self.probabilities / 2
        return float(middles[np.argmax(self._codes == code)])

    def support(self) -> tuple[float, float]:
        return float(self.codes.min()), float(self.codes.max())

    def __repr__(self) -> str:
        return f"Categorical({list(self.labels)})"
