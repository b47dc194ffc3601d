"""Networks whose `fit` measures their error on rows that it sets aside, as `blind` describes."""

import functools
import operator
from abc import abstractmethod
from typing import ClassVar, Self

import numpy as np

from tagi_cy._core.blind import Split, calibration, set_aside
from tagi_cy._core.lack_of_fit import LackOfFit, box_of
from tagi_cy._core.layered import LayeredModel, TrainingSettings
from tagi_cy._core.propagation import OVERFLOW
from tagi_cy._kernels.core.parallel import threaded_work
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array, State


class CalibratedModel(LayeredModel):
    _shared_settings: ClassVar[tuple[str, ...]]  # that may change between fits, for copies too
    _shaped_share: ClassVar[float]  # of the error, that may follow the model's own variance

    def _start_calibration(self, calibrate: bool) -> None:
        self.calibrate = calibrate
        self._calibration: LackOfFit | None = None
        self._copies: list[CalibratedModel] = []  # each blind to a fold

    @abstractmethod
    def _uncalibrated(self, x: Array) -> tuple[Array, ...]:
        """The mean, the epistemic variance and the noise variance, each (n, Y)."""

    def _calibrates(self) -> bool:
        return self.calibrate

    def _row_work(self) -> float:
        """Of training on one row."""
        return 3 * self._plan.work

    def _copy(self) -> Self:
        return self._rebuilt(
            self._state() | {"calibrate": False, "calibration": None, "copies": []}
        )

    def _box(self) -> Array:
        assert self._columns.bounds is not None
        return box_of(self._columns.bounds, self._layers, self._shape)

    def _accept(self, settings: TrainingSettings) -> None:
        """Rows that are learned without a new calibration still extend the box."""
        before = self._columns.bounds
        super()._accept(settings)
        if self._calibration and np.any(before != self._columns.bounds):
            self._calibration = LackOfFit(self._calibration.scales, self._box())

    def _set_aside(self, settings: TrainingSettings) -> TrainingSettings:
        if not self._calibrates():
            self._calibration, self._copies = None, []
            return settings
        own, splits = set_aside(settings.runs, bool(self._copies))
        if own is not None:
            return settings._replace(runs=own.trained, splits=(own,))
        del self._copies[len(splits) :]
        self._copies += [self._copy() for _ in splits[len(self._copies) :]]
        for copy in self._copies:
            for name in (*self._shared_settings, "n_threads"):
                setattr(copy, name, getattr(self, name))
            copy._prepare(settings)
        return settings._replace(splits=tuple(splits))

    def _train_alone(self, settings: TrainingSettings, errors: Array) -> None:
        super()._train(settings, errors)

    def _train(self, settings: TrainingSettings, errors: Array) -> None:
        runs = settings.runs
        tasks = [functools.partial(self._train_alone, settings, errors)]
        for copy, split in zip(self._copies, settings.splits, strict=False):
            copy._epochs = self._epochs
            own = settings._replace(runs=split.trained, report=lambda rows: None)
            tasks.append(functools.partial(copy._train_alone, own, np.empty_like(errors)))
        if len(tasks) == 1:
            return tasks[0]()
        # Networks too small for threads of their own train side by side, unless that would keep
        # Ctrl-C waiting.
        work = self._row_work() * runs.n_total * len(errors)
        small = 3 * self._plan.work * (settings.batch_size + 4) < threaded_work < work < 3e10
        alone = runs.ranks.size == 1
        parallel_map(operator.call, tasks, settings.n_threads if small and alone else 1)

    def _conclude(self, settings: TrainingSettings) -> None:
        runs = settings.runs

        def test(judge: CalibratedModel, split: Split) -> Array:
            x, y = runs.x[split.held], runs.y[split.held].astype(float)
            own, _, noise = blind = self._uncalibrated(x)
            mean, var, _ = blind if judge is self else judge._uncalibrated(x)
            if runs.noise_std is not None:
                given = np.broadcast_to(runs.noise_std, runs.y.shape)[split.held] ** 2
                noise = np.maximum(noise - self._noise_level(), 0) + given
            return np.array([(y - mean) ** 2, (y - own) ** 2, var, noise, y])

        if not settings.splits:
            return
        judges = self._copies or [self]
        with np.errstate(over="ignore", invalid="ignore"):
            held = runs.ranks.together(
                lambda: np.hstack([*map(test, judges, settings.splits, strict=True)])
            )
            found = calibration(held, self._shaped_share, runs.ranks)
        if found is not None and not np.isfinite(found).all():
            raise FloatingPointError(OVERFLOW.format("float64"))
        self._calibration = None if found is None else LackOfFit(found, self._box())

    @abstractmethod
    def _noise_level(self) -> Array:
        """(Y,): the part of the noise variance that a given `noise_std` has set."""

    def _state(self) -> State:
        return super()._state() | {
            "calibrate": bool(self.calibrate),
            "calibration": self._calibration and self._calibration.state(),
            "copies": [copy._state() for copy in self._copies],
        }

    def _restore(self, state: State) -> Self:
        self._start_calibration(bool(state["calibrate"]))
        if (saved := state["calibration"]) is not None:
            self._calibration = LackOfFit.from_state(saved, self.n_inputs, self.n_outputs)
        self._copies = [self._rebuilt(copy | {"copies": []}) for copy in state["copies"]]
        if any(copy._plan.widths != self._plan.widths for copy in self._copies):
            raise ValueError("a copy of the network has other layers")
        return super()._restore(state)
