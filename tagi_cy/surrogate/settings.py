"""The choices that a user may take out of a surrogate's hands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy import _validation as check
from tagi_cy._types import Array, State
from tagi_cy.layers import KINDS, Activation
from tagi_cy.layers._activations import checked_activation


def _widths(value: Any, name: str) -> tuple[int, ...]:
    widths = tuple(check.whole_number(width, name) for width in np.ravel(value).tolist())
    if not widths:
        raise ValueError(f"{name} needs the width of at least one layer.")
    return widths


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    return bool(value)


def _positive(value: Any, name: str) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive, not {value}.")
    return float(value)


def _scaling(value: Any, name: str) -> tuple[Array, Array]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (centre, scale).")
    centre, scale = (np.array(check.as_doubles(part, name), ndmin=1) for part in value)
    if not (np.isfinite(centre).all() and np.isfinite(scale).all() and np.all(scale > 0)):
        raise ValueError(f"{name} needs finite centres and positive scales.")
    return centre, scale


READERS: dict[str, Callable[[Any, str], Any]] = {
    "hidden": _widths,
    "members": lambda value, name: check.whole_number(value, name, most=1000),
    "warp": _flag,
    "prior_scale": _positive,
    "iterations": check.whole_number,
    "heteroscedastic": _flag,
    "x_scaling": _scaling,
    "y_scaling": _scaling,
}


@dataclass(frozen=True)
class Settings:
    """None means: chosen from the data. `Surrogate` documents each."""

    posterior: str
    hidden: tuple[int, ...] | None
    activation: Activation
    members: int | None
    warp: bool | None
    prior_scale: float | None
    iterations: int | None
    heteroscedastic: bool | None
    x_scaling: tuple[Array, Array] | None
    y_scaling: tuple[Array, Array] | None

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        """With plain Python values, so that they can be saved."""
        check.one_of(given["posterior"], "posterior", ("auto", "full", "last_layer", "diagonal"))
        checked_activation(given["activation"], "activation")
        settings = cls(
            **given
            | {
                name: read(given[name], name)
                for name, read in READERS.items()
                if given[name] is not None
            }
        )
        if settings.needs_full and settings.posterior not in ("auto", "full"):
            raise ValueError('members and warp=True apply to posterior="full" only.')
        return settings

    @property
    def needs_full(self) -> bool:
        return self.members is not None or bool(self.warp)

    def state(self) -> State:
        return vars(self) | {
            "activation": [type(self.activation).__name__, self.activation.settings()]
        }


def arguments_from_state(state: State) -> State:
    kind, settings = state["activation"]
    return state | {"activation": KINDS[kind](**settings)}
