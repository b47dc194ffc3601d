"""The variance that some Gaussian inputs explain, for a network of at most one hidden layer."""

from collections.abc import Sequence

import numpy as np

from tagi_cy._core.model import FixedNetwork
from tagi_cy._network import Network
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.layers import Layer, Linear, Residual
from tagi_cy.studies._checks import Study
from tagi_cy.studies._fixed_network import fixed_network
from tagi_cy.studies._inputs import Inputs

MOST_INPUTS = 512  # beyond which its covariances cost more than sampling


def _doubled(layers: Sequence[Layer]) -> list[Layer]:
    """Two copies side by side."""
    twins = list(layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, Residual):
            twins[index] = Residual(_doubled(layer.layers), _doubled(layer.shortcut))
        elif isinstance(layer, Linear):
            twin = twins[index] = Linear(2 * layer.n_inputs, 2 * layer.n_outputs)
            twin.weight_mean = np.kron(np.eye(2), layer.weight_mean)
            twin.bias_mean = np.tile(layer.bias_mean, 2)
    return twins


class ClosedForm:
    """Var E[Y | X_u] is the covariance of two copies of the network that share the inputs u, and
    draw the others given those. The copies' inputs then covary by Σ_·u Σ_uu⁺ Σ_u·.

    `error` bounds a share's error, from the network's distance to the model.
    """

    def __init__(self, network: FixedNetwork, gap: float, mean: Array, cov: Array) -> None:
        self.pair = Network(_doubled(network.layers), input_shape=(2 * len(mean),))
        self.mean, self.cov, self.error = np.tile(mean, 2), cov, 2 * gap + 1e-12
        self.std = np.sqrt(np.diag(cov))
        self.variance = self.explained(np.ones((1, len(mean)), bool))[0]

    @classmethod
    def of(cls, study: Study, inputs: Inputs, tolerance: float) -> ClosedForm | None:
        if len(inputs) > MOST_INPUTS or (moments := inputs.gaussian_moments()) is None:
            return None
        exact = fixed_network(study, inputs, tolerance / 2, most_hidden=1)
        return exact and cls(*exact, *moments)

    def _shared(self, subsets: np.ndarray) -> Array:
        masked = self.cov * subsets[:, None]
        if np.count_nonzero(self.cov) == np.count_nonzero(self.std):
            return np.asarray(masked)
        masked /= (unit := np.where(self.std > 0, self.std, 1))
        inverse = np.linalg.pinv(masked * (subsets / unit)[..., None], 1e-12, hermitian=True)
        return np.asarray(masked @ inverse @ masked.swapaxes(1, 2))

    def explained(self, subsets: np.ndarray) -> Array:
        """(subsets, Y), for subsets given as rows of booleans."""
        rows = []
        for part in check.slabs(len(subsets), 2 * self.cov.size + self.pair.n_outputs**2):
            shared = self._shared(subsets[part])
            own = np.broadcast_to(self.cov, shared.shape)
            mean, cov = np.tile(self.mean, (len(own), 1)), np.block([[own, shared], [shared, own]])
            moments = self.pair.propagate(mean, cov, parameter_uncertainty=False)
            rows.append(np.diagonal(moments.cov, self.pair.n_outputs // 2, 1, 2))
        return np.vstack(rows)
