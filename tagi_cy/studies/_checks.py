"""What every study does first: match the inputs to the model, and say if it cannot be trusted."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tagi_cy._core.attempts import Attempts
from tagi_cy._core.constraints import hold, in_words
from tagi_cy._core.model import Model, ReliabilityWarning
from tagi_cy._core.runs import Columns
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._utils.progress import progress_bar
from tagi_cy._utils.types import Array, Indices
from tagi_cy.studies._failures import Border, Chance, failure_chance
from tagi_cy.studies._function import STEP, Exact, Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._space import Space

PROBES = 512
DRAWN_NUMBERS = 2**22
OUR_FILES = os.path.dirname(__file__), contextlib.__file__[:-1]  # a warning points past these
# A note is due if that share of the inputs lies beyond the runs by that much of their range.
OUTSIDE = (0.25, 0.1, "far outside"), (0.05, 0.5, "outside")
# Costly runs are few, and cheap ones are there to reach beyond them, so there both must be large.
OUTSIDE_COSTLY = 0.25, 0.5, "far outside the highest fidelity's part of"
LEAST_Q2 = 0.8
FIELD_SHARE = 0.9  # of a field's outputs, for which a tolerance or a score must hold


def position(key: int | str | None, names: Sequence[str], what: str) -> int:
    if key is None and len(names) == 1:
        return 0
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and 0 <= key < len(names):
        return int(key)
    raise ValueError(f"{what} must be one of {list(names[:20])} or its position, not {key!r}.")


def _as_model(function: Function, inputs: Inputs) -> Exact:
    """It is tried at likely inputs, and across their box."""
    categories = {k: marginal.known() for k, marginal in inputs.categorical.items()}
    inputs = inputs.coded_for(categories, inputs.names or [""] * len(inputs))
    space, support = Space(inputs), np.transpose([m.support for m in inputs.marginals])
    probes = np.vstack([inputs.sample(PROBES + 1, "random"), space.spread(PROBES, None)])
    steps, columns = (
        STEP * space.ranges * space.smooth,
        Columns(inputs.names, categories=categories),
    )
    return Exact(function, probes, steps, support, inputs.labelled, columns)


def _unreported(share: float) -> None:
    pass


@dataclass
class Study:
    """A model, with two-dimensional results whatever its y was, and the notes made on it."""

    model: Model
    input_names: Sequence[str]
    output_names: Sequence[str]
    notes: list[str]
    judges: bool  # whether a poor model is worth a note
    is_field: bool
    costly_bounds: Array | None  # of the runs of the highest fidelity, if there are others
    failing: float = 0  # the share of the inputs' probability
    failure_chance: Chance | None = None
    learned_from: tuple[Attempts, tuple[int, ...]] | None = None  # that chance, unless exact
    least_failure_chances: tuple[float, ...] = 0, 0  # plain, and cautious
    report: Callable[[float], None] = _unreported  # of the work that is done

    def __getstate__(self) -> dict[str, Any]:
        """A result may keep its study. The bar and a learned chance hold closures, so a copy
        goes without the one and learns the other again."""
        chance = None if self.learned_from else self.failure_chance
        return vars(self) | {"report": _unreported, "failure_chance": chance}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.learned_from:
            self.failure_chance = failure_chance(*self.learned_from)

    @classmethod
    @contextlib.contextmanager
    def running(
        cls,
        title: str,
        model: Model | Function,
        inputs: Inputs,
        progress: bool,
        *,
        judge: bool = True,
        ranges: bool = True,
    ) -> Iterator[tuple[Study, Inputs]]:
        """The study and its matched inputs, under a progress bar. `ranges` is whether to note
        inputs that lie outside the training data."""
        if not isinstance(inputs, Inputs):
            raise TypeError(
                f"Describe the inputs with tagi_cy.Inputs, not {type(inputs).__name__}."
            )
        if callable(model) and not isinstance(model, Model):
            model = _as_model(model, inputs)
        study, done = cls.of(model, judge), 0.0
        # The user's own function keeps its BLAS threads.
        threads = contextlib.nullcontext() if study.is_exact else serial_blas
        with progress_bar(100, "%", progress, title) as report, threads:

            def advance(share: float) -> None:
                nonlocal done
                if done < 1:  # a result's later work shows nothing
                    report(int(100 * (done := max(done, min(share, 0.99)))))

            study.report = advance
            inputs = study.match(inputs)
            if ranges:
                study.check_range(inputs.sample(PROBES, "random"), "the inputs")
            yield study, inputs
            done = 1

    @property
    def is_exact(self) -> bool:
        return isinstance(self.model, Exact)

    @classmethod
    def of(cls, model: Any, judge: bool = True) -> Study:
        if not isinstance(model, Model):
            kind = type(model).__name__
            raise TypeError(f"A study needs a tagi_cy model or a function, not {kind}.")
        costly = model.kept_runs() if len(model.fidelities) > 1 else None
        study = cls(
            model,
            model.input_names or [f"x{k}" for k in range(model.n_inputs)],
            model.output_names or [f"y{k}" for k in range(model.n_outputs)],
            [],
            judge,
            model._is_field,
            None if costly is None else np.quantile(costly.x, [0, 1], axis=0),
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
        warnings.warn(text, ReliabilityWarning, skip_file_prefixes=OUR_FILES)

    def match(self, inputs: Inputs) -> Inputs:
        """In the model's order and codes, on its runs' plane, and where its simulator works."""
        if inputs.names and self.model.input_names:
            inputs = inputs.in_order(self.model.input_names)
        if len(inputs) != self.model.n_inputs:
            raise ValueError(f"The model has {self.model.n_inputs} inputs, not {len(inputs)}.")
        self.input_names = inputs.names or self.input_names
        inputs = self._on_plane(inputs.coded_for(self.model.categories, self.input_names))
        return self._where_it_works(inputs)

    def _on_plane(self, inputs: Inputs) -> Inputs:
        equations, bounds = self.model.equations, self.model.bounds
        if bounds is None or len(equations) == 0:
            return inputs
        broken = equations[~hold(equations, inputs.sample(PROBES, "random"), bounds)]
        if len(broken) == 0:
            return inputs
        fact = "Every training run has " + ", ".join(in_words(e, self.input_names) for e in broken)
        try:
            inputs = inputs.on(broken)
        except ValueError:
            raise ValueError(f"{fact}, which these inputs cannot meet.") from None
        self.note(f"{fact}. The model knows nothing elsewhere, so the inputs are held to that.")
        return inputs

    def _where_it_works(self, inputs: Inputs) -> Inputs:
        model = self.model
        if isinstance(model, Exact) and model.fails:
            self.failure_chance = model.failure_chance
        elif attempts := model.attempts:
            self.learned_from = attempts, tuple(model.categories)
            chance = self.failure_chance = failure_chance(*self.learned_from)
            self.least_failure_chances = tuple(
                float(chance(attempts.x, a).min()) for a in (False, True)
            )
        if self.failure_chance is None:
            return inputs
        x = inputs.within(None).sample(8 * PROBES, "sobol")
        self.failing = float(self.failure_chance(x, False).mean())
        if self.judges and self.failing >= 0.0005:
            unsure = np.mean(abs(self.success(x) - 0.5) < 0.25)
            self.note(
                f"The simulator fails on about {self.failing:.1%} of the inputs' probability, "
                "where the model knows nothing."
                + f" On {unsure:.0%} its runs leave it open."
                * bool(unsure >= 0.005)
            )
        return inputs.within(self.works)

    def success(self, x: Array, cautious: bool = True) -> Array:
        """(n,): the chance that a run works, over the best chance anywhere. Failures that come at
        random, as on a faulty cluster, thus rule nothing out."""
        if self.failure_chance is None:
            return np.ones(len(x))
        best = 1 - self.least_failure_chances[cautious]
        return np.minimum((1 - self.failure_chance(x, cautious)) / best, 1)

    def works(self, x: Array) -> np.ndarray:
        return self.success(x, cautious=False) >= 0.5

    @property
    def has_border(self) -> bool:
        """Whether the failures are learned from runs, which leave their border somewhat open."""
        return isinstance(self.failure_chance, Border)

    def regions(self, x: Array) -> np.ndarray:
        """(n, R): where it works by the likeliest border, and then by each plausible one."""
        if not isinstance(self.failure_chance, Border):
            return self.works(x)[:, None]
        return np.column_stack([self.works(x), self.failure_chance.regions(x)])

    def check_range(self, x: Array, what: str) -> None:
        if len(x) == 0 or not self.judges:
            return
        rules = [(self.model.bounds, *rule) for rule in OUTSIDE]
        for bounds, margin, most, where in [*rules, (self.costly_bounds, *OUTSIDE_COSTLY)]:
            if bounds is None:
                continue
            beyond = np.maximum(bounds[0] - x, x - bounds[1]) - 1e-12 * abs(bounds).max(axis=0)
            outside = beyond > margin * (bounds[1] - bounds[0])
            if (share := outside.any(axis=1).mean()) > most:
                name = self.input_names[outside.sum(axis=0).argmax()]
                return self.note(
                    f"{share:.0%} of {what} lie {where} the training data, above all in {name}."
                )

    def mean(self, x: Array) -> Array:
        return self.model.predict_mean(x).reshape(len(x), -1).astype(float, copy=False)

    def drawn(self, x: Array, seed: int, count: int) -> Iterator[Array]:
        """Each of that many draws, from that seed on."""
        for seeds in self.seeds_together(seed, count, len(x)):
            yield from self.model.draws(seeds)(x).reshape(len(seeds), len(x), -1)

    def seeds_together(self, seed: int, count: int, n_rows: int) -> Iterator[range]:
        """In parts whose draws at that many rows fit in memory."""
        size = max(DRAWN_NUMBERS // (n_rows * self.model.n_outputs + 1), 1)
        return (range(seed, seed + count)[k : k + size] for k in range(0, count, size))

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
