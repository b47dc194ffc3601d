"""posterior="full": a few small networks an output, with all parameters conditioned jointly."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np
from scipy.linalg import block_diag

from tagi_cy import _validation as check
from tagi_cy._limits import require_memory
from tagi_cy._runtime import thread_count
from tagi_cy._types import Array, State
from tagi_cy.surrogate.cross_fit import CrossFit, Unseen
from tagi_cy.surrogate.ensemble import Ensemble
from tagi_cy.surrogate.layerwise import side_by_side
from tagi_cy.surrogate.member import Architecture, Member, Rows, count_parameters
from tagi_cy.surrogate.posterior import (
    LEAST_NOISE,
    Data,
    Draw,
    HeldOut,
    Job,
    Layered,
    Posterior,
    Reweigh,
)
from tagi_cy.surrogate.settings import Settings

# Members alternate between these hidden layers. Wider ones were slower and no more accurate.
HIDDEN = (16, 12), (12, 10, 8)
# The factor on J Σ Jᵀ that gives 95% coverage on a typical noise-free test function.
USUAL_SCALE = 0.55


@dataclass(frozen=True)
class Recipe:
    """The members and the steps that a fit of one output is given."""

    designs: tuple[tuple[int, ...], ...]  # each member's widths
    steps: int
    work: float

    @classmethod
    def choose(cls, n: int, n_inputs: int, settings: Settings) -> "Recipe":
        count = settings.members or (8 if n < 700 else 4)
        designs = tuple((n_inputs, *(settings.hidden or HIDDEN[k % 2]), 1) for k in range(count))
        sizes = [count_parameters(widths) for widths in designs]
        step_work = sum(n * size * min(n, size) + min(n, size) ** 3 for size in sizes)
        steps = settings.iterations or (144 if n < 700 else 120)
        return cls(designs, steps, float(steps * step_work))

    def architectures(self, settings: Settings) -> list[Architecture]:
        warps = settings.warp is not False
        built = {
            widths: Architecture(widths, settings.activation, warps) for widths in set(self.designs)
        }
        return [built[widths] for widths in self.designs]


def _rows_by_output(data: Data, levels: Array) -> list[Rows]:
    weights = np.broadcast_to(np.sqrt(data.precisions(levels)), data.y.shape)
    return [Rows(data.x, y.copy(), w.copy()) for y, w in zip(data.y.T, weights.T, strict=True)]


def _held_out(parts: Sequence[Unseen]) -> HeldOut:
    mean, var, noise = (np.transpose(arrays) for arrays in zip(*parts, strict=True))
    # A fit that reaches the floor on the noise is exact, and its variances are that floor's.
    usual = np.where(noise > 3 * LEAST_NOISE, USUAL_SCALE, 0)
    return HeldOut(np.arange(len(mean)), mean, var, noise, usual)


@final
@dataclass(frozen=True)
class FullPosterior(Posterior):
    name = "full"
    least_block = 512

    ensembles: tuple[Ensemble, ...]
    data: Data  # an update relinearises at the old rows too
    levels: Array

    @classmethod
    def fit(cls, data: Data, job: Job, reweigh: Reweigh) -> tuple[Self, HeldOut]:
        (n, n_inputs), n_outputs = data.x.shape, data.y.shape[1]
        recipe, levels = Recipe.choose(n, n_inputs, job.settings), data.noise_levels()
        size = max(count_parameters(widths) for widths in recipe.designs)
        require_memory(
            8.0 * size * (thread_count(job.n_threads) * (n + 3 * size) + n_outputs * size),
            f"The full posterior of {size:,} parameters on {n:,} rows",
            'Use posterior="last_layer" or fewer hidden units.',
        )
        designs = recipe.architectures(job.settings)
        fits = [
            CrossFit(rows, designs, recipe.steps, job.stage(k, n_outputs), data.known * levels[k])
            for k, rows in enumerate(_rows_by_output(data, levels))
        ]
        data = reweigh(_held_out([fit.weigh_members() for fit in fits]))
        ensembles, parts = zip(
            *map(CrossFit.finish, fits, _rows_by_output(data, levels)), strict=True
        )
        return cls(ensembles, data, levels), _held_out(parts)

    def with_old_rows(self, data: Data) -> Data:
        old = self.data
        noise = (
            None if data.noise is None or old.noise is None else np.vstack([old.noise, data.noise])
        )
        return Data(np.vstack([old.x, data.x]), np.vstack([old.y, data.y]), noise, data.known)

    def updated(self, data: Data, job: Job) -> Self:
        joined = self.with_old_rows(data)
        steps = 3 * int(np.clip(30 * len(data.x) / len(self.data.x), 2, 20))
        ensembles = (
            ensemble.updated(rows, steps, job)
            for ensemble, rows in zip(
                self.ensembles, _rows_by_output(joined, self.levels), strict=True
            )
        )
        return replace(self, ensembles=tuple(ensembles), data=joined)

    def moments(self, x: Array) -> tuple[Array, Array]:
        means, variances = zip(*(ensemble.moments(x) for ensemble in self.ensembles), strict=True)
        return np.transpose(means), np.transpose(variances)

    def mean(self, x: Array) -> Array:
        return np.transpose([ensemble.mean(x) for ensemble in self.ensembles])

    def jacobian(self, x: Array) -> Array:
        return np.stack([ensemble.jacobian(x) for ensemble in self.ensembles], axis=1)

    def difference_var(self, a: Array, b: Array) -> Array:
        return np.transpose([ensemble.difference_var(a, b) for ensemble in self.ensembles])

    def layerwise(self) -> Layered:
        members = (member for ensemble in self.ensembles for member in ensemble.members)
        stacks, bends = zip(*(member.unpacked() for member in members), strict=True)
        mixing = block_diag(*(ensemble.weights[:, None] for ensemble in self.ensembles))
        table = np.array(bends)
        warps = (table[:, :-1].flatten(), table[:, -1].flatten()) if table.any() else None
        return Layered(
            side_by_side(stacks, self.ensembles[0].members[0].architecture.activation),
            mixing,
            warps,
        )

    def draw(self, rng: np.random.Generator) -> Draw:
        draws = [ensemble.draw(rng) for ensemble in self.ensembles]
        return lambda x: (self.mean(x), np.transpose([draw(x) for draw in draws]))

    @property
    def widths(self) -> tuple[int, int]:
        return self.data.x.shape[1], len(self.ensembles)

    def describe(self) -> str:
        members = self.ensembles[0].members
        shapes = sorted({"-".join(map(str, member.architecture.widths)) for member in members})
        return f"{len(members)} members of {', '.join(shapes)}"

    def state(self) -> State:
        def of(member: Member) -> State:
            design = member.architecture
            return vars(member) | {"architecture": [list(design.widths), design.warps]}

        return {
            "ensembles": [
                vars(e) | {"members": [of(member) for member in e.members]} for e in self.ensembles
            ],
            "data": vars(self.data),
            "levels": self.levels,
        }

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Self:
        """The kernels trust these shapes, so every one is checked."""
        build = functools.cache(lambda w, warps: Architecture(w, settings.activation, warps))
        stored, n_outputs = state["data"], len(state["ensembles"])
        n, n_inputs = stored["x"].shape

        def member(of: State) -> Member:
            widths, warps = tuple(of["architecture"][0]), bool(of["architecture"][1])
            if len(widths) < 3 or (widths[0], widths[-1]) != (n_inputs, 1):
                raise ValueError("a member's layers do not fit the data")
            size = count_parameters(widths) - (not warps) * (n_inputs + 1)
            theta, std = (check.shaped(of[key], key, (size,)) for key in ("theta", "prior_std"))
            factor = of["factor"]
            if factor is not None:
                factor = check.shaped(factor, "factor", (size, size))
            noise, damping = float(of["noise"]), float(of["damping"])
            return Member(build(widths, warps), theta, std, noise, damping, factor)

        ensembles = tuple(
            Ensemble(
                tuple(map(member, e["members"])),
                check.shaped(e["weights"], "weights", (len(e["members"]),)),
                e["least_noise"],
            )
            for e in state["ensembles"]
        )
        noise = stored["noise"]
        data = Data(
            check.shaped(stored["x"], "x", (n, n_inputs)),
            check.shaped(stored["y"], "y", (n, n_outputs)),
            None if noise is None else check.shaped(noise, "noise", (n, n_outputs)),
            bool(stored["known"]),
        )
        return cls(ensembles, data, check.shaped(state["levels"], "levels", (n_outputs,)))
