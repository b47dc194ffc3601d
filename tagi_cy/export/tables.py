"""A model's numbers as the C declarations that the templates expect."""

import textwrap
from typing import Any

import numpy as np

from tagi_cy._core.categories import codes_of
from tagi_cy._core.compile import is_dense
from tagi_cy._core.cubature import checked_tolerance, direction_numbers
from tagi_cy._core.propagation import Propagator
from tagi_cy._network import Network
from tagi_cy._results import BY_POINTS
from tagi_cy._utils.types import RULES, Array, State
from tagi_cy.layers import Activation, Layer, Linear
from tagi_cy.surrogate import Surrogate
from tagi_cy.surrogate.member import Description

MOST_NUMBERS = 20_000_000
MOST_PROPAGATED = 2048  # outputs of a surrogate, whose covariance costs their square a point
NO_NET = "{0, 0, 0, 0, NULL, 0}"
# The fields of the templates' Model and Member, in order. A name's default is NULL, or follows =.
MODEL = """
    n_rows=0 n_out=0 n_groups=0 n_columns=0 widest=0 scratch=0 lower n_guides=0 guides loadings
    offset shares_noise=0 x_centre x_inverse x_floor n_indicators=0 indicators y_centre y_scale
    y_limits n_nodes=0 nodes node_weights epistemic flat noise noise_head n_members=0 members
    inverse_reach disagreement=0 n_bulges=0 n_products=0 bulges products gap_variances shape=net
    shape_slopes shape_means n_codes=0 codes by_layers=0 is_network=0 is_uncertain=1 is_calibrated=0
    tolerance=0 bits=0 directions
"""
MEMBER = """
    kind=0 group=0 first=0 width=0 weight variance_weight n_in=0 n_all=0 chosen rest net=net size=0
    factor warps=0 kappas floor=0 ceiling=0 shift=0 scale=0 n_bases=0 bases variances trend order=0
    rank=0 n_centres=0 origin metric centres weights whitening signal=0 misfit=0
"""


def numbers(values: Any) -> str:
    """With every digit, six to a line."""
    words = list(map(repr, np.asarray(values, float).ravel().tolist()))
    return ",\n    ".join(", ".join(words[k : k + 6]) for k in range(0, len(words), 6))


def _braced(*items: Any) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


class Tables:
    """`sizes` has the templates' constants. `work` is all the scratch that a prediction needs, and
    `propagate_work` all that a propagation does."""

    def __init__(self, model: Network | Surrogate, tolerance: float | None) -> None:
        self.declarations: list[str] = []
        self.sizes, self.count, self.scratch = {"tape": 0, "extra": 0}, 0, 0
        x, y = self.n_inputs, _ = model.n_inputs, model.n_outputs
        fields = (
            self._network(model, tolerance)
            if isinstance(model, Network)
            else model._fitted.description()
        )
        if tolerance is not None or isinstance(model, Surrogate):
            directions = direction_numbers(x, tolerance := checked_tolerance(tolerance))
            fields |= {"tolerance": tolerance, "bits": len(directions)}
            fields["directions"] = directions.T[: x + 1]
        codes = [(k, code) for k, labels in model.categories.items() for code in codes_of(labels)]
        self.model = self._model(fields | {"n_codes": len(codes), "codes": np.array(codes)})
        self.work = self.sizes["tape"] + self.sizes["extra"] + self.scratch
        self.propagate_work = self.work + x * (x + 2)
        if y <= MOST_PROPAGATED or isinstance(model, Network):
            self.propagate_work += y * (69 + 3 * x + 2 * y)
        if isinstance(model, Network):
            wide = max(model._plan.widths)
            self.propagate_work = max(self.propagate_work, wide * (16 + 2 * wide + x + 512))
        if self.propagate_work >= 2**31:
            raise ValueError("The model is too wide to export: its scratch would pass 16 GB.")

    def source(self) -> str:
        return "\n".join([*self.declarations, f"static const Model MODEL = {self.model};"])

    def _struct(self, layout: str, given: dict[str, Any]) -> str:
        lines, left = [], dict(given)
        for name, _, default in (word.partition("=") for word in layout.split()):
            value = left.pop(name, {"": "NULL", "net": NO_NET}.get(default, default))
            if isinstance(value, np.ndarray):
                value = self._array(value) if value.size else "NULL"
            lines.append(
                f"{self._whole(value) if isinstance(value, Network) else value} /* {name} */"
            )
        assert not left, left
        return "{\n" + textwrap.indent(",\n".join(lines), "    ") + "\n}"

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

    def _layer(self, layer: Layer, width: int) -> str:
        if isinstance(layer, Activation):
            return _braced(
                layer.family.upper(), width, width, getattr(layer, "slope", 0), "NULL, NULL"
            )
        assert isinstance(layer, Linear)
        means = np.vstack([layer.weight_mean.T, layer.bias_mean])
        var = np.vstack([layer.weight_var.T, layer.bias_var])
        variances = self._array(var) if var.any() else "NULL"
        return _braced("DENSE", width, layer.n_outputs, 0, self._array(means), variances)

    def _whole(self, network: Network) -> str:
        widths, rows = [network.n_inputs], []
        for layer in network.layers:
            rows.append(self._layer(layer, widths[-1]))
            widths += layer.output_shape((widths[-1],))
        self._at_least(tape=8 * max(widths) * len(widths))
        table = self._declare("Layer", ",\n    ".join(rows))
        return _braced(len(rows), widths[0], widths[-1], max(widths), table, RULES[network.rule])

    def _at_least(self, **sizes: int) -> None:
        self.sizes |= {name: max(self.sizes[name], size) for name, size in sizes.items()}

    def _member(self, description: Description, n_inputs: int, seat: State) -> str:
        kind, network, fields = description
        given = {"kind": kind, "n_in": n_inputs, "width": len(seat["weight"])} | fields | seat
        self._at_least(extra=int(fields.get("size", 0)))
        return self._struct(MEMBER, given | ({"net": network} if network else {}))

    def _model(self, fields: State) -> str:
        """From a part's description, whose `members` are pairs of their own and their seat's. Its
        scratch follows that of the part below."""
        if (lower := fields.pop("lower", None)) is not None:
            fields["lower"] = self._declare("Model", self._model(lower.description()))
            self.scratch += lower.widths[1] * self.n_inputs
        rows, y, members = fields["n_rows"], len(fields["y_scale"]), fields.pop("members", [])
        widths = [len(seat["weight"]) for _, seat in members]
        if members:
            structs = (self._member(description, rows, seat) for description, seat in members)
            fields["members"] = self._declare("Member", ",\n    ".join(structs))
        groups, widest = len(fields.get("inverse_reach", ())), max(widths, default=0)
        fields |= {"n_out": y, "n_groups": groups, "n_columns": sum(widths), "widest": widest}
        fields |= {"n_members": len(members), "scratch": self.scratch}
        self.scratch += (3 + widest) * rows + 2 * sum(widths) + (4 * groups + 6) * y
        return self._struct(MODEL, fields)

    def _network(self, network: Network, tolerance: float | None) -> dict[str, Any]:
        for index, layer in enumerate(network.layers):
            if not is_dense([layer]):
                raise ValueError(
                    f"Only dense networks can be exported, and layer {index} is {layer}."
                )
        x, y = np.ones(network.n_inputs), np.ones(network.n_outputs)
        member = Description("DIAGONAL", network, {}), {"weight": y, "variance_weight": y}
        fields: State = {"n_rows": len(x), "members": [member], "inverse_reach": 0 * y[None]}
        fields |= {"x_centre": 0 * x, "x_inverse": x, "x_floor": 0 * x}
        fields |= {"y_centre": 0 * y, "y_scale": y}
        if (head := network._head) is not None:
            fields["noise_head"] = self._declare("Layer", self._layer(head, head.n_inputs))
        factor, added = (y, 0 * y) if (found := network._lack_of_fit()) is None else found
        plan = network._wide_plan()
        method = Propagator(plan, RULES[network.rule], True, True, tolerance, found).method
        fields |= {"by_layers": sum((method(bool(k)) != BY_POINTS) << k for k in range(2))}
        fields |= {"is_network": 1, "is_uncertain": int(plan.var.any())}
        fields |= {"is_calibrated": int(found is not None)}
        return fields | {"epistemic": factor, "flat": added, "noise": network._noise[:, 0]}
