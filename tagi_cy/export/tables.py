"""A model's numbers as the C declarations that the templates expect."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from tagi_cy._compile import dense_layers, is_dense
from tagi_cy._network import Network
from tagi_cy._types import RULES, Array
from tagi_cy.layers import Activation, Layer, Linear
from tagi_cy.surrogate import Surrogate
from tagi_cy.surrogate.cubature import DOUBT_POINTS, fixed_points
from tagi_cy.surrogate.diagonal import DiagonalPosterior
from tagi_cy.surrogate.full import FullPosterior
from tagi_cy.surrogate.last_layer import LastLayerPosterior
from tagi_cy.surrogate.layerwise import Stack

MOST_NUMBERS = 20_000_000
NO_NET = "{0, 0, 0, 0, NULL, 0}"
# The fields of the template's Model, in order, as they are when unused.
FIELDS = {
    **dict.fromkeys(("x_centre", "x_inverse", "y_centre", "y_scale"), "NULL"),
    **dict.fromkeys(("epistemic", "flat", "noise"), "NULL"),
    **{"net": NO_NET, "noise_head": "NULL", "n_bases": "0", "bases": "NULL", "variances": "NULL"},
    "plane": "NULL",
    **{"n_members": "0", "members": "NULL"},
    **{"shape": NO_NET, "shape_slopes": "NULL", "shape_means": "NULL"},
    **{"n_pairs": "0", "n_doubt_points": "0", "points": "NULL"},
}


def numbers(values: Any) -> str:
    """With every digit, six to a line."""
    words = list(map(repr, np.asarray(values, float).ravel().tolist()))
    return ",\n    ".join(", ".join(words[k : k + 6]) for k in range(0, len(words), 6))


def _braced(*items: Any) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


class Tables:
    """`tape` is the scratch that the largest network needs, `work` all that a prediction does, and
    `propagate_work` all that a propagation does."""

    def __init__(self, model: Network | Surrogate) -> None:
        self.declarations: list[str] = []
        self.fields: dict[str, Any] = dict(FIELDS)
        self.tape = self.extra = self.count = 0
        x, y = model.n_inputs, model.n_outputs
        if isinstance(model, Network):
            self._network(model)
        else:
            self._surrogate(model)
        self.work = self.tape + self.extra
        self.propagate_work = self.work + x * (x + 2) + 3 * y
        if isinstance(model, Network):
            wide = max(model._plan.widths)
            self.propagate_work = max(self.propagate_work, wide * (16 + 2 * wide + x + 512))
        if self.propagate_work >= 2**31:
            raise ValueError("The model is too wide to export: its scratch would pass 16 GB.")

    def source(self) -> str:
        fields = ",\n".join(f"{value} /* {name} */" for name, value in self.fields.items())
        model = f"static const Model MODEL = {{\n{textwrap.indent(fields, '    ')}\n}};"
        return "\n".join([*self.declarations, model])

    def _declare(self, kind: str, items: str) -> str:
        name = f"TABLE_{len(self.declarations)}"
        self.declarations.append(f"static const {kind} {name}[] = {{\n    {items}\n}};")
        return name

    def _array(self, values: Array) -> str:
        self.count += values.size
        if self.count > MOST_NUMBERS:
            raise ValueError(f"The model has over {MOST_NUMBERS:,} numbers, too many to compile.")
        if not np.isfinite(values).all():
            raise ValueError("The model has a parameter that is NaN or infinite.")
        return self._declare("double", numbers(values))

    def _set(self, **arrays: Array) -> None:
        self.fields |= {name: self._array(values) for name, values in arrays.items()}

    def _layer(self, layer: Layer, width: int, means: Array | None = None) -> str:
        """Given `means`, a dense layer has those and no variances."""
        if isinstance(layer, Activation):
            return _braced(
                layer.family.upper(), width, width, getattr(layer, "slope", 0), "NULL, NULL"
            )
        assert isinstance(layer, Linear)
        var = np.zeros(1)
        if means is None:
            means = np.vstack([layer.weight_mean.T, layer.bias_mean])
            var = np.vstack([layer.weight_var.T, layer.bias_var])
        variances = self._array(var) if var.any() else "NULL"
        return _braced("DENSE", width, layer.n_outputs, 0, self._array(means), variances)

    def _net(
        self, layers: Sequence[Layer], width: int, rule: str, stack: Stack | None = None
    ) -> str:
        widths, rows = [width], []
        for index, layer in enumerate(layers):
            rows.append(self._layer(layer, widths[-1], stack[index // 2] if stack else None))
            widths += layer.output_shape((widths[-1],))
        self.tape = max(self.tape, 8 * max(widths) * len(widths))
        table = self._declare("Layer", ",\n    ".join(rows))
        return _braced(len(layers), width, widths[-1], max(widths), table, RULES[rule])

    def _whole(self, network: Network) -> str:
        return self._net(network.layers, network.n_inputs, network.rule)

    def _network(self, network: Network) -> None:
        for index, layer in enumerate(network.layers):
            if not is_dense([layer]):
                raise ValueError(
                    f"Only dense networks can be exported, and layer {index} is {layer}."
                )
        x, y = np.ones(network.n_inputs), np.ones(network.n_outputs)
        self._set(x_centre=0 * x, x_inverse=x, y_centre=0 * y, y_scale=y, epistemic=y)
        self._set(flat=0 * y, noise=network._noise[:, 0])
        self.fields["net"] = self._whole(network)
        if (head := network._head) is not None:
            self.fields["noise_head"] = self._declare("Layer", self._layer(head, head.n_inputs))

    def _surrogate(self, model: Surrogate) -> None:
        fitted, activation = model._fitted, model._settings.activation
        posterior, calibration = fitted.posterior, fitted.calibration
        self._set(x_centre=fitted.inputs.centre, x_inverse=fitted.inputs.inverse)
        self._set(y_centre=fitted.outputs.centre, y_scale=fitted.outputs.scale)
        self._set(epistemic=calibration.epistemic, flat=calibration.flat, noise=calibration.noise)
        if (shape := calibration.shape) is not None:
            self.fields["shape"] = self._whole(shape.network)
            self._set(shape_slopes=shape.slopes, shape_means=shape.means)
        points = np.split(fixed_points(model.n_inputs), 2)[0]
        self.fields |= {"n_pairs": len(points), "n_doubt_points": DOUBT_POINTS}
        self._set(points=points)
        if isinstance(posterior, DiagonalPosterior):
            self.fields["net"] = self._whole(posterior.network)
        elif isinstance(posterior, LastLayerPosterior):
            bases, variances, _ = posterior.output
            self.fields["net"] = self._fixed(posterior.stack, activation)
            self.fields["n_bases"], self.extra = len(bases), 2 * posterior.features.size
            self._set(bases=bases, variances=variances)
            if posterior.plane is not None:
                self._set(plane=posterior.plane.matrix)
        else:
            assert isinstance(posterior, FullPosterior)
            self._members(posterior, activation)

    def _fixed(self, stack: Stack, activation: Activation) -> str:
        widths = [len(stack[0]) - 1, *(matrix.shape[1] for matrix in stack)]
        return self._net(dense_layers(widths, activation), widths[0], "linear", stack)

    def _members(self, posterior: FullPosterior, activation: Activation) -> None:
        rows = []
        for output, ensemble in enumerate(posterior.ensembles):
            for index, member in enumerate(ensemble.members):
                (stack, bends), size = member.unpacked(), len(member.theta)
                doubt, factor, self.extra = 0, "NULL", max(self.extra, size)
                if member.factor is not None:
                    doubt = ensemble.settled_weights[index]
                    factor = self._array((member.factor * member.prior_std)[np.tril_indices(size)])
                net, weights = (
                    self._fixed(stack, activation),
                    numbers([ensemble.weights[index], doubt]),
                )
                warps = int(member.architecture.warps)
                rows.append(_braced(net, output, size, weights, warps, self._array(bends), factor))
        self.fields |= {
            "n_members": len(rows),
            "members": self._declare("Member", ",\n    ".join(rows)),
        }
