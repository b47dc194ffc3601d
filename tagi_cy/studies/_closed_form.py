"""The variance that some Gaussian inputs explain, for a network of at most one hidden layer."""

import numpy as np

from tagi_cy._core.model import FixedNetwork
from tagi_cy._network import Network
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.layers import Layer, Linear, Rescale
from tagi_cy.layers._branches import rewritten
from tagi_cy.studies._checks import Study
from tagi_cy.studies._fixed_network import fixed_network
from tagi_cy.studies._inputs import Inputs

MOST_INPUTS = 512  # beyond which its covariances cost more than sampling


def _doubled(layer: Layer) -> list[Layer]:
    """Two copies side by side."""
    if not isinstance(layer, Linear | Rescale):
        return [layer]
    weights = layer.weight_mean if isinstance(layer, Linear) else np.diag(layer.weight_mean)
    twin = Linear(2 * weights.shape[1], 2 * len(weights))
    twin.weight_mean, twin.bias_mean = np.kron(np.eye(2), weights), np.tile(layer.bias_mean, 2)
    return [twin]


class ClosedForm:
    """Var E[Y | X_u] is the covariance of two copies of the network that share the inputs u, and
    draw the others given those. The copies' inputs then covary by Σ_·u Σ_uu⁺ Σ_u·.

    `error` bounds a share's error, from the network's distance to the model.
    """

    def __init__(self, network: FixedNetwork, gap: float, mean: Array, cov: Array) -> None:
        self.pair = Network(rewritten(network.layers, _doubled), input_shape=(2 * len(mean),))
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
