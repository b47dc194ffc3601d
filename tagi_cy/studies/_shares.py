"""What Sobol' indices and Shapley effects have in common: groups of inputs, and shares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tagi_cy._core.model import MOST_OUTPUTS
from tagi_cy._results import BY_POINTS
from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array
from tagi_cy.studies import _chaos, _waves
from tagi_cy.studies._chaos import Chaos
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._result import Result, Table
from tagi_cy.studies._sampling import GAVE_UP, REPLICATES, Rows
from tagi_cy.studies._waves import Waves

MOST_EVALUATIONS = 2**24
FIELD_COST = 16  # of a field's evaluation, in those of other models
type Groups = Mapping[str, Sequence[int | str]] | Sequence[Sequence[int | str]] | None
type Control = Chaos | Waves


def read_groups(groups: Groups, names: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The groups' names, and each input's group. An input that is in none makes its own. They
    come in the order of their first inputs."""
    owners: list[tuple[bool, str]] = [(False, name) for name in names]
    pairs = groups.items() if isinstance(groups, Mapping) else [(None, g) for g in groups or ()]
    for title, members in pairs:
        if isinstance(members, str) or not hasattr(members, "__len__") or len(members) == 0:
            raise ValueError(f"A group must be a list of inputs, not {members!r}.")
        places = [position(key, names, "A group's input") for key in members]
        for k in places:
            if owners[k][0]:
                raise ValueError(f"{names[k]} is in the groups twice.")
            owners[k] = True, str(title or " + ".join(names[j] for j in places))
    places_of = {owner: k for k, owner in enumerate(dict.fromkeys(owners))}
    titles = tuple(title for _, title in places_of)
    if len(set(titles)) < len(titles):
        raise ValueError("A group must not have the name of an input outside it.")
    return titles, np.array([places_of[owner] for owner in owners])


class Shares(Result):
    """Arrays inside are (..., Y)."""

    names: tuple[str, ...]
    method: str
    error: float
    _facts = "method", "error"

    def __init__(self, study: Study, groups: Groups, sample: Array, seed: int) -> None:
        self._study, self._seed, self.notes, self.failing = study, seed, study.notes, study.failing
        self.names, self._owners = read_groups(groups, study.input_names)
        self._members = self._owners == np.arange(len(self.names))[:, None]
        self._centre = study.mean(sample).mean(axis=0)

    def _shares(self, parts: Array, total: Array) -> Array:
        """A constant output, to rounding, has no shares."""
        varies = total > (1e-12 * self._centre) ** 2 + 1e-300
        return np.asarray(np.where(varies, parts / np.where(varies, total, 1), 0))

    def _control_for(self, mean: Rows, inputs: Inputs, importance: Array) -> Control | None:
        """A polynomial if one fits, and otherwise a network of sines. `importance` is (G, Y)."""
        if not inputs.independent or (n_outputs := len(self._centre)) > 8 * MOST_OUTPUTS:
            return None

        def runs(count: int) -> tuple[Array, Array]:
            u = unit_points(sobol_engine(len(inputs), [self._seed, REPLICATES]), count)
            return u, mean(inputs.from_unit(u)) - self._centre

        if (chaos := Chaos(*runs(_chaos.POINTS), importance[self._owners].max(axis=1))).fits:
            return chaos
        if len(inputs) > _waves.MOST_INPUTS or n_outputs > _waves.MOST_OUTPUTS:
            return None
        waves = Waves(inputs, *runs(_waves.POINTS), self._study.model.n_threads)
        return waves if waves.fits else None

    def _by_output(self, array: Array) -> Any:
        return self._study.shaped(np.moveaxis(array, -1, 0))

    def _widened(self, errors: Array, unseen: Array) -> Array:
        """Sampling has found the shares of only a part of the variance, 1/(1 + unseen). An error
        of one says that nothing is known of a share."""
        return np.asarray(np.minimum(errors * (1 + unseen), 1))

    def _interval(self, shares: Array, errors: Array, model_errors: Array | float) -> Array:
        """(2, ...)."""
        half = np.hypot(errors, model_errors)
        return np.asarray(np.clip([shares - half, shares + half], 0, 1))

    def _note_if_missed(self, error: float, tolerance: float, what: str = "Sampling") -> None:
        if self.method == BY_POINTS and error > tolerance:
            self._study.note(f"{what} reached an error of {error:.1e} only. {GAVE_UP}")

    def _table(self, kinds: Mapping[str, tuple[str, str]]) -> Table:
        """`kinds` has, by title, the names of the attribute and of its interval."""
        outputs, columns = self._study.output_names, dict[str, Any]()
        if self._study.is_field:
            whole = {
                title: getattr(self, f"aggregated_{name}") for title, (name, _) in kinds.items()
            }
            return Table("input", self.names, {t: a.round(4) for t, a in whole.items()})
        for title, (name, interval) in kinds.items():
            titles = title, f"{title} from", f"{title} to"
            columns |= zip(
                titles, np.round([getattr(self, name), *getattr(self, interval)], 4), strict=True
            )
        labels = [x if len(outputs) == 1 else f"{y}: {x}" for y in outputs for x in self.names]
        return Table("input", labels, columns)

    def _summary(self) -> str:
        method = f"Method: {self.method}; error {self.error:.1e}."
        if self._study.is_field:
            return f"Over all {len(self._centre):,} outputs. {method}"
        return f"{method} Intervals are at 95%."
