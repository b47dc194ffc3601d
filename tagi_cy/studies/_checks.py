"""What every study does first: match the inputs to the model, and say if it cannot be trusted."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tagi_cy._core.model import Model, ReliabilityWarning
from tagi_cy._utils.types import Array, Indices
from tagi_cy.studies._inputs import Inputs

LEAST_Q2 = 0.8
MOST_OUTPUTS = 2048  # of any model, beyond which they count as a field
FIELD_SHARE = 0.9  # of its outputs, for which a tolerance or a score must hold


def position(key: int | str | None, names: Sequence[str], what: str) -> int:
    if key is None and len(names) == 1:
        return 0
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and 0 <= key < len(names):
        return int(key)
    raise ValueError(f"{what} must be one of {list(names[:20])} or its position, not {key!r}.")


@dataclass
class Study:
    """A model, with two-dimensional results whatever its y was, and the notes made on it."""

    model: Model
    input_names: Sequence[str]
    output_names: Sequence[str]
    notes: list[str]
    judges: bool  # whether a poor model is worth a note
    is_field: bool

    @classmethod
    def of(cls, model: Model, judge: bool = True) -> Study:
        if not isinstance(model, Model):
            raise TypeError(f"A study needs a tagi_cy model, not {type(model).__name__}.")
        study = cls(
            model,
            model.input_names or [f"x{k}" for k in range(model.n_inputs)],
            model.output_names or [f"y{k}" for k in range(model.n_outputs)],
            [],
            judge,
            model.n_outputs > MOST_OUTPUTS or model.narrowed(np.arange(1)) is not None,
        )
        q2 = model.expected_q2()
        if judge and q2 is not None and -study.worst(-q2) < LEAST_Q2:
            name = study.output_names[int(q2.argmin())]
            more = f", and {np.sum(q2 < LEAST_Q2) - 1:,} more outputs," if study.is_field else ""
            study.note(
                f"The model fits {name}{more} badly: its cross-validated Q2 is {q2.min():.2f}."
            )
        return study

    def worst(self, values: Array) -> float:
        """The greatest of an array whose last axis is the outputs. A field nearly always has some
        outputs that hardly vary, so there it is an upper quantile over them."""
        each = values.reshape(-1, values.shape[-1]).max(axis=0)
        return float(np.quantile(each, FIELD_SHARE) if self.is_field else each.max())

    def focused(self, outputs: Indices) -> tuple[Study, Indices]:
        """A study that is cheaper if only those outputs are wanted, and their places in it."""
        if (model := self.model.narrowed(outputs)) is None:
            return self, outputs
        names = [self.output_names[k] for k in outputs.tolist()]
        return replace(self, model=model, output_names=names), np.arange(len(outputs))

    def on_output(self, key: int | str | None) -> tuple[Study, int]:
        study, places = self.focused(np.array([position(key, self.output_names, "output")]))
        return study, int(places[0])

    def note(self, text: str) -> None:
        self.notes.append(text)
        warnings.warn(text, ReliabilityWarning, stacklevel=4)

    def match(self, inputs: Inputs) -> Inputs:
        if not isinstance(inputs, Inputs):
            raise TypeError(
                f"Describe the inputs with tagi_cy.Inputs, not {type(inputs).__name__}."
            )
        if inputs.names and self.model.input_names:
            inputs = inputs.in_order(self.model.input_names)
        if len(inputs) != self.model.n_inputs:
            raise ValueError(f"The model has {self.model.n_inputs} inputs, not {len(inputs)}.")
        self.input_names = inputs.names or self.input_names
        inputs = inputs.coded_for(self.model.categories, self.input_names)
        self.check_range(inputs.sample(256, "random"), "the inputs")
        return inputs

    def check_range(self, x: Array, what: str) -> None:
        if (bounds := self.model.bounds) is None or len(x) == 0 or not self.judges:
            return
        margin = 0.05 * (bounds[1] - bounds[0]) + 1e-12 * abs(bounds).max(axis=0)
        outside = (x < bounds[0] - margin) | (x > bounds[1] + margin)
        if (share := outside.any(axis=1).mean()) > 0.5:
            name = self.input_names[outside.sum(axis=0).argmax()]
            self.note(f"{share:.0%} of {what} lie outside the training data, above all in {name}.")

    def mean(self, x: Array) -> Array:
        return self.model.predict_mean(x).reshape(len(x), -1).astype(float, copy=False)

    def moments(self, x: Array) -> tuple[Array, ...]:
        """The mean, the epistemic variance and the noise variance."""
        p = self.model.predict(x)
        return tuple(
            a.reshape(len(x), -1).astype(float) for a in (p.mean, p.epistemic_var, p.noise_var)
        )

    def at_score(self, x: Array, score: Array | float, noise: bool) -> Array:
        """The outputs at a standard normal score, which is one number or one a row."""
        scores = np.reshape(score, -1 if self.model.flat else (-1, 1))
        return self.model.predict(x).at_score(scores, noise).reshape(len(x), -1).astype(float)

    def shaped(self, array: Array, axis: int = 0) -> Any:
        """Without its axis of outputs, if the model's y was one-dimensional."""
        return np.take(array, 0, axis) if self.model.flat else array


def table(corner: str, labels: Sequence[str], columns: dict[str, Any], *footer: str) -> str:
    """Aligned text, with a row for each of the first 50 labels."""
    width = max(len(label) for label in (corner, *labels[:50]))
    values = zip(*(np.ravel(column)[:50] for column in columns.values()), strict=True)
    lines = [f"{corner:<{width}}" + "".join(f"{name:>15}" for name in columns)]
    lines += [
        f"{label:<{width}}"
        + "".join(f"{v!s:>15}" if isinstance(v, str | bool) else f"{v:15.5g}" for v in row)
        for label, row in zip(labels, values, strict=False)
    ]
    return "\n".join(lines + [f"and {len(labels) - 50:,} more"] * (len(labels) > 50) + list(footer))
