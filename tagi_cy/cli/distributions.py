"""The TOML file that gives each input's distribution."""

import math
import tomllib
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from scipy import optimize, stats

from tagi_cy._utils.validation import real_number
from tagi_cy.cli.numbers import read_numbers
from tagi_cy.cli.sources import decoded
from tagi_cy.cli.tables import find, key, read_table
from tagi_cy.studies import Categorical, Empirical, Inputs

MOST_BYTES = 2**24
LISTS = "correlations", "constraints"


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


def _marginal(entry: Any, is_categorical: bool, folder: Path) -> Any:
    if isinstance(entry, str | bool) and is_categorical:
        return entry
    if isinstance(entry, dict) and "categories" in entry:
        if set(entry) - {"categories", "probabilities"}:
            raise ValueError("categories go with probabilities, and nothing else")
        return Categorical(entry["categories"], entry.get("probabilities"))
    if isinstance(entry, dict) and "samples" in entry:
        if set(entry) == {"samples", "column"} and isinstance(entry["samples"], str):
            table = read_table(
                folder / entry["samples"], [name := str(entry["column"])], None, "utf-8"
            )
            return Empirical(read_numbers(table, [find(name, table.names, table.path)], None))
        if len(entry) > 1 or not isinstance(entry["samples"], list):
            raise ValueError("samples are a list of numbers, or a table's file with its column")
        return Empirical(entry["samples"])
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
    elif isinstance(family := getattr(stats, name, None), stats.rv_continuous | stats.rv_discrete):
        shapes = (family.shapes or "").replace(",", " ").split()
        needed = (*shapes, "loc", *["scale"] * isinstance(family, stats.rv_continuous))
        if not set(shapes) <= set(values) <= set(needed):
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
        i, j = sorted(find(str(name), names, path) for name in pair[:2])
        if i == j or (i, j) in seen:
            raise ValueError(f"{path}: the correlation {pair!r} repeats an input or a pair.")
        seen.add((i, j))
        matrix[i, j] = matrix[j, i] = pair[2]
    if not np.linalg.eigvalsh(matrix).min() > -1e-10:
        raise ValueError(f"{path}: no inputs can have these correlations together.")
    return matrix


def _constraint(entry: Any, names: Sequence[str], path: Path) -> Any:
    terms = entry.get("sum") if isinstance(entry, dict) else None
    ends = set(entry) - {"sum"} if isinstance(terms, dict | list) else None
    if not terms or ends not in ({"equals"}, {"low"}, {"high"}, {"low", "high"}):
        raise ValueError(
            f'{path}: a constraint is like {{ sum = ["a", "b"], equals = 1 }} or '
            f"{{ sum = {{ a = 2, b = -1 }}, low = 0, high = 5 }}, not {entry!r}."
        )
    row = np.zeros(len(names))
    for name in terms:
        factor = terms[name] if isinstance(terms, dict) else 1
        row[find(str(name), names, path)] += real_number(factor, f"{path}: a factor", -1e308)
    given = {end: real_number(entry[end], f"{path}: {end}", -1e308) for end in ends or ()}
    low, high = given.get("low", -math.inf), given.get("high", math.inf)
    return optimize.LinearConstraint(row, given.get("equals", low), given.get("equals", high))


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over 16 MiB, so it is no list of distributions.")
    text = decoded(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None


def read_inputs(
    path: Path,
    names: Sequence[str],
    categorical: Container[int] = (),
    optional: Container[str] = (),
) -> Inputs:
    """For a model of those columns. A campaign's study file serves too."""
    document = read_toml(path)
    if set(document) - {"inputs", *LISTS} and "simulator" not in document:
        raise ValueError(
            f"{path} must have an [inputs] table, and at most `correlations` and `constraints` "
            "above it."
        )
    return inputs_in(document, path, names, categorical, optional)


def inputs_in(
    document: dict[str, Any],
    path: Path,
    names: Sequence[str] = (),
    categorical: Container[int] = range(2**31),
    optional: Container[str] = (),
) -> Inputs:
    if not (entries := document.get("inputs")) or not isinstance(entries, dict):
        raise ValueError(f"{path} must have an [inputs] table.")
    names = names or [name for name in entries if key(name) not in LISTS]
    for name in set(map(key, entries.keys() - set(names))) & set(LISTS):
        raise ValueError(f"{path}: `{name}` belongs above the [inputs] table.")
    marginals: dict[str, Any] = {}
    for name, entry in entries.items():
        if names[position := find(name, names, "The model")] in marginals:
            raise ValueError(f"{path} describes {names[position]!r} twice.")
        try:
            marginals[names[position]] = _marginal(entry, position in categorical, path.parent)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ValueError(f"{path}, input {name!r}: {str(error).rstrip('.')}.") from None
    if missing := [name for name in names if name not in marginals and name not in optional]:
        raise ValueError(f"{path} has no distribution for {', '.join(map(repr, missing))}.")
    names, given = [name for name in names if name in marginals], document.get("constraints", [])
    return Inputs(
        {name: marginals[name] for name in names},
        _correlation(document.get("correlations", []), names, path),
        constraints=[
            _constraint(a, names, path) for a in (given if isinstance(given, list) else [given])
        ],
    )
