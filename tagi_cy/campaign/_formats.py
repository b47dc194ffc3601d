"""The files through which a solver gets its inputs and gives its outputs."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# Fortran drops the E of an exponent of three digits.
NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))(?:(?:[eEdD]|(?=[-+]\d{3}$))([-+]?\d+))?")
SPECIAL = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)


def number(text: str) -> float:
    if SPECIAL.fullmatch(text := text.strip()):
        return float(text)
    if not (match := NUMBER.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a number.")
    return float(f"{match[1]}e{match[2] or 0}")


def filled(template: str, values: Mapping[str, Any]) -> str:
    """With each {name} or {name:format} replaced. Other braces stay, as a solver's may."""
    names = "|".join(map(re.escape, values))
    pattern = re.compile(rf"\{{({names})(?::([^{{}}\n]*))?\}}")
    return pattern.sub(lambda match: format(values[match[1]], match[2] or ""), template)


def read_file(path: Path) -> dict[str, Any]:
    """By name: the entries of a JSON object, or the columns of a CSV table, of one row or many."""
    text = path.read_text("utf-8-sig")
    if path.suffix.lower() == ".json":
        found = json.loads(text)
        return found if isinstance(found, dict) else {"y": found}
    names, *rows = (row for row in csv.reader(text.splitlines(), skipinitialspace=True) if row)
    if not rows or any(len(row) != len(names) for row in rows):
        raise ValueError(f"{path.name} must have a header, and rows of as many cells.")
    return {name.strip(): Cells(cells) for name, *cells in zip(names, *rows, strict=True)}


class Cells(list[str]):
    """A column, which is read as numbers only if it is wanted."""

    def values(self) -> float | list[float]:
        return number(self[0]) if len(self) == 1 else list(map(number, self))


def read_pattern(path: Path, pattern: re.Pattern[str]) -> float:
    """The last match, since a solver may print every iteration."""
    if not (matches := pattern.findall(path.read_text("utf-8", "replace"))):
        raise ValueError(f"{path.name} has nothing like {pattern.pattern!r}.")
    return number(matches[-1])


def dakota_parameters(values: Mapping[str, Any], outputs: Sequence[str], run: int) -> str:
    """Dakota's standard format, asking for each response's value alone."""
    real = [(k, name) for k, (name, a) in enumerate(values.items(), 1) if isinstance(a, float)]
    lines: list[tuple[Any, str]] = [(len(values), "variables")]
    for name, value in values.items():
        lines.append((f"{value:.16e}" if isinstance(value, float) else value, name))
    lines += [(len(outputs), "functions"), *((1, f"ASV_{k}:{a}") for k, a in enumerate(outputs, 1))]
    lines.append((len(real), "derivative_variables"))
    lines += [(k, f"DVV_{j}:{name}") for j, (k, name) in enumerate(real, 1)]
    lines += [(0, "analysis_components"), (run, "eval_id"), (0, "metadata")]
    return "".join(f"{value!s:>43} {tag}\n" for value, tag in lines)


def dakota_results(path: Path, outputs: Sequence[str]) -> dict[str, float]:
    """Values in order, each with an optional label, before any derivatives in brackets. Labels
    count only if they are exactly the outputs' names."""
    words = path.read_text("utf-8", "replace").partition("[")[0].split()
    if words and words[0].casefold().startswith("fail"):
        raise ValueError("The driver reported a failure.")
    labels = [word for word in words if not (NUMBER.fullmatch(word) or SPECIAL.fullmatch(word))]
    values = [number(word) for word in words if word not in labels]
    if len(values) != len(outputs):
        raise ValueError(f"{path.name} has {len(values)} values, not {len(outputs)}.")
    found = dict(zip(labels if sorted(labels) == sorted(outputs) else outputs, values, strict=True))
    return {name: found[name] for name in outputs}
