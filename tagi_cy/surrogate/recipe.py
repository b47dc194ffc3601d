"""Which members a fit is given, from its size and its settings."""

from dataclasses import dataclass

from tagi_cy.surrogate.cross_fit import Entry
from tagi_cy.surrogate.diagonal import DiagonalTrainer
from tagi_cy.surrogate.hyperparameters import Covariance
from tagi_cy.surrogate.last_layer import LastLayerTrainer
from tagi_cy.surrogate.member import Trainer
from tagi_cy.surrogate.network import WORK, affordable_rows, count_parameters
from tagi_cy.surrogate.network_training import MOST_INPUTS, NetworkTrainer, widths_of
from tagi_cy.surrogate.process_training import ProcessTrainer
from tagi_cy.surrogate.settings import Settings
from tagi_cy.surrogate.wide import FEW

MOST_OUTPUTS = 200  # that each get members of their own
# The order of the kernel, and the number of directions. A simulator's output often follows one or
# two groups of its inputs, which after the warps are nearly linear combinations.
COVARIANCES = (0, 0), (2, 1), (3, 2)
# On a full grid of three levels, lengths and warps can be bent to fit the runs exactly, with no
# regard to what lies between. These come near to interpolating by parabolas instead.
COARSE = [Covariance(0, 0, warps=False, length=length) for length in (1.0, 2.0)]


@dataclass(frozen=True)
class Recipe:
    posterior: str
    n_folds: int  # 1 for a single share of many rows
    n_networks: int
    most_rows: int  # that a small network sees
    wide: bool  # whether one wide network serves all the outputs

    @classmethod
    def choose(cls, n: int, n_inputs: int, n_outputs: int, settings: Settings) -> Recipe:
        """No kind of member leaves as the rows or inputs grow, so there is no cliff. The small
        ones see a part of them, and the wide one joins to see them all."""
        posterior = settings.posterior
        if posterior == "auto":
            few = n_outputs <= MOST_OUTPUTS or not settings.fixes_outputs or settings.needs_full
            posterior = "full" if few else "last_layer"
        if posterior != "full":
            return cls(posterior, 5 if n < FEW else 1, 0, 0, wide=True)
        size, count = count_parameters(widths_of(0, n_inputs, settings)), 8 if n < 700 else 4
        most_rows = affordable_rows(size, WORK * min(1, 3 / n_outputs))
        wide = (n > most_rows or n_inputs > MOST_INPUTS) and not settings.plain
        n_folds = 1 if n > most_rows and n >= FEW else count
        return cls(posterior, n_folds, settings.members or count, most_rows, wide)

    def entries(
        self, guided: list[bool], n_full: int, coarse: bool, scarce: bool, settings: Settings
    ) -> list[Entry]:
        """A coarse grid leaves a network free to do anything between its levels, so it gets none
        unless they were asked for. Outputs past the first `n_full` get one process alone. A guided
        one also gets a process with no warps, and if runs are `scarce`, nothing else."""
        n_outputs, warps = len(guided), settings.warp is not False
        asked = bool(settings.hidden or settings.members)
        networks: list[tuple[Trainer, slice]] = []
        processes: list[tuple[Trainer, slice]] = []
        for k in range(n_outputs if self.posterior == "full" else 0):
            own, bare = slice(k, k + 1), guided[k] and scarce
            if k < n_full and (asked or not (coarse or bare)):
                networks.append((NetworkTrainer(self.most_rows, self.n_networks), own))
            usual = [Covariance(*pair, warps) for pair in COVARIANCES][0 if k < n_full else -1 :]
            usual = usual * (not bare) + [Covariance(0, 0, warps=False)] * guided[k]
            if not settings.plain:
                processes.append((ProcessTrainer(COARSE if coarse else usual), own))
        kinds = [pairs for pairs in (networks, processes) if pairs]
        if self.wide:
            wide = DiagonalTrainer() if self.posterior == "diagonal" else LastLayerTrainer()
            kinds.append([(wide, slice(0, n_outputs))])
        return [
            Entry(trainer, kind, own) for kind, pairs in enumerate(kinds) for trainer, own in pairs
        ]
