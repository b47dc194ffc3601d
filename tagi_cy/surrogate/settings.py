"""The choices that a user may take out of a surrogate's hands."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Names, State
from tagi_cy.layers import KINDS, Activation
from tagi_cy.layers._activations import checked_activation

OPEN = -math.inf, math.inf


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


def _ends(pair: Any, name: str) -> list[float | None]:
    if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (low, high), or a dict of pairs by output.")
    if any(end is not None and not isinstance(end, numbers.Real) for end in pair):
        raise TypeError(f"Each end of {name} must be a number or None, not {pair!r}.")
    low, high = (
        float(open_ if end is None else end) for end, open_ in zip(pair, OPEN, strict=True)
    )
    if not low < high:
        raise ValueError(f"{name} needs a low end below the high one, not {pair!r}.")
    return [end if math.isfinite(end) else None for end in (low, high)]


def _bounds(value: Any, name: str) -> list[list[Any]]:
    """As [output, low, high], where None is every output or an open end."""
    if not isinstance(value, Mapping):
        return [[None, *_ends(value, name)]]
    rows = []
    for key, pair in value.items():
        if not isinstance(key, str):
            key = check.whole_number(key, f"A key of {name}", least=0)
        rows.append([key, *_ends((None, None) if pair is None else pair, f"{name}[{key!r}]")])
    return rows


READERS: dict[str, Callable[[Any, str], Any]] = {
    "hidden": _widths,
    "members": lambda value, name: check.whole_number(value, name, most=1000),
    "warp": _flag,
    "prior_scale": _positive,
    "iterations": check.whole_number,
    "heteroscedastic": _flag,
    "x_scaling": _scaling,
    "y_scaling": _scaling,
    "output_bounds": _bounds,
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
    output_bounds: list[list[Any]] | None

    @classmethod
    def checked(cls, **given: Any) -> Settings:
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

    @property
    def plain(self) -> bool:
        """Whether the mean is to be one dense network of the given widths."""
        return self.hidden is not None and self.warp is False

    @property
    def fixes_outputs(self) -> bool:
        """Whether the members are to predict the outputs themselves, and no basis of them."""
        return self.posterior != "auto" or self.plain or self.y_scaling is not None

    def bounds(self, n_outputs: int, names: Names) -> Array:
        """(2, Y), infinite where an end is open."""
        table = np.repeat(np.array(OPEN)[:, None], n_outputs, axis=1)
        for key, *ends in self.output_bounds or ():
            if key in (names or ()):
                key = (names or ()).index(key)
            elif key is not None and (isinstance(key, str) or key >= n_outputs):
                known = f"{list(names[:20])} or " if names else ""
                raise ValueError(
                    f"output_bounds names {key!r}, but the outputs are {known}0 to {n_outputs - 1}."
                )
            for side, end in enumerate(ends):
                table[side, slice(None) if key is None else key] = (
                    OPEN[side] if end is None else end
                )
        return table

    def state(self) -> State:
        return vars(self) | {
            "activation": [type(self.activation).__name__, self.activation.settings()]
        }


def arguments_from_state(state: State) -> State:
    kind, settings = state["activation"]
    bounds = {key: ends for key, *ends in state["output_bounds"] or ()}
    return state | {
        "activation": KINDS[kind](**settings),
        "output_bounds": bounds.get(None, bounds or None),
    }
