"""The TOML file that gives each input's distribution."""

import math
import tomllib
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from scipy import stats

from tagi_cy._utils.validation import real_number
from tagi_cy.cli.tables import find, key
from tagi_cy.studies import Categorical, Inputs

MOST_BYTES = 2**24


def _families() -> dict[str, tuple[tuple[str, ...], Callable[..., Any]]]:
    def lognormal(mean: float, std: float) -> Any:
        ratio = 1 + (std / mean) ** 2
        return stats.lognorm(math.copysign(math.log(ratio) ** 0.5, std), scale=mean / ratio**0.5)

    def triangular(low: float, mode: float, high: float) -> Any:
        return stats.triang((mode - low) / (high - low), low, high - low)

    return {
        "uniform": (("low", "high"), lambda low, high: stats.uniform(low, high - low)),
        "integer": (("low", "high"), lambda low, high: stats.randint(low, high + 1)),
        "normal": (("mean", "std"), stats.norm),
        "lognormal": (("mean", "std"), lognormal),
        "triangular": (("low", "mode", "high"), triangular),
    }


def _marginal(entry: Any, is_categorical: bool) -> Any:
    if isinstance(entry, str | bool) and is_categorical:
        return entry
    if isinstance(entry, dict) and "categories" in entry:
        if set(entry) - {"categories", "probabilities"}:
            raise ValueError("categories go with probabilities, and nothing else")
        return Categorical(entry["categories"], entry.get("probabilities"))
    if not isinstance(entry, dict):
        return real_number(entry, "a fixed input", -1e308)
    name = str(entry.get("distribution", "")).strip().lower()
    values = {k: real_number(v, k, -1e308) for k, v in entry.items() if k != "distribution"}
    if name in (families := _families()):
        needed, make = families[name]
        if set(values) != set(needed):
            raise ValueError(
                f"{name} takes {' and '.join(needed)}, not {' and '.join(values) or 'nothing'}"
            )
        marginal = make(*(values[k] for k in needed))
    elif isinstance(family := getattr(stats, name, None), stats.rv_continuous):
        needed = (*(family.shapes or "").replace(",", " ").split(), "loc", "scale")
        if not set(needed[:-2]) <= set(values) <= set(needed):
            raise ValueError(f"{name} takes {', '.join(needed)}")
        marginal = family(**values)
    else:
        raise ValueError(
            f"distribution must be {', '.join(families)} or a name in scipy.stats, not {name!r}"
        )
    with np.errstate(all="ignore"):
        if not math.isfinite(marginal.median()):
            raise ValueError(f"{values} describes no {name} distribution")
    return marginal


def _correlation(pairs: Any, names: Sequence[str], path: Path) -> Any:
    matrix, seen = np.eye(len(names)), set()
    for pair in pairs if isinstance(pairs, list) else [pairs]:
        if not (isinstance(pair, list) and len(pair) == 3 and type(pair[2]) in (int, float)):
            raise ValueError(f'{path}: each correlation is like ["a", "b", 0.5], not {pair!r}.')
        i, j = sorted(find(str(name), names, "The model") for name in pair[:2])
        if i == j or (i, j) in seen:
            raise ValueError(f"{path}: the correlation {pair!r} repeats an input or a pair.")
        seen.add((i, j))
        matrix[i, j] = matrix[j, i] = pair[2]
    if not np.linalg.eigvalsh(matrix).min() > -1e-10:
        raise ValueError(f"{path}: no inputs can have these correlations together.")
    return matrix


def read_inputs(path: Path, names: Sequence[str], categorical: Container[int] = ()) -> Inputs:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over 16 MiB, so it is no list of distributions.")
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    entries = document.get("inputs")
    if not isinstance(entries, dict) or set(document) - {"inputs", "correlations"}:
        raise ValueError(
            f"{path} must have an [inputs] table, and at most `correlations` above it."
        )
    if any(key(name) == "correlations" for name in entries.keys() - set(names)):
        raise ValueError(f"{path}: `correlations` belongs above the [inputs] table.")
    marginals: dict[int, Any] = {}
    for name, entry in entries.items():
        if (position := find(name, names, "The model")) in marginals:
            raise ValueError(f"{path} describes {names[position]!r} twice.")
        try:
            marginals[position] = _marginal(entry, position in categorical)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ValueError(f"{path}, input {name!r}: {str(error).rstrip('.')}.") from None
    if missing := [name for k, name in enumerate(names) if k not in marginals]:
        raise ValueError(f"{path} has no distribution for {', '.join(map(repr, missing))}.")
    pairs = document.get("correlations", [])
    return Inputs(
        {name: marginals[k] for k, name in enumerate(names)}, _correlation(pairs, names, path)
    )
