"""A model's numbers as the structures of the C runtime: in source text, or in memory."""

import ctypes
import functools
import textwrap
from abc import ABC, abstractmethod
from typing import Any, final

import numpy as np

from tagi_cy._core.categories import codes_of
from tagi_cy._core.compile import is_dense
from tagi_cy._core.cubature import checked_tolerance, direction_numbers
from tagi_cy._core.propagation import Propagator
from tagi_cy._kernels.ops.activation import FAMILIES
from tagi_cy._kernels.simd.baseline import logistic_mixture
from tagi_cy._network import Network
from tagi_cy._results import BY_POINTS
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import RULES, State
from tagi_cy.layers import Activation, Layer, Linear, Rescale
from tagi_cy.surrogate import Surrogate
from tagi_cy.surrogate.member import Description

MOST_NUMBERS = 20_000_000
MOST_PROPAGATED = 2048  # outputs of a surrogate, whose covariance costs their square a point
MEMBER_KINDS = "DIAGONAL", "LAST_LAYER", "NETWORK", "PROCESS"
# Each structure's fields, in order. They are pointers, or after a colon a size_t (n), an int (i), a
# double (d) or a Net. What is not given is zero.
LAYOUTS = {
    "Layer": "kind:i n_in:n n_out:n n_rows:n slope:d scale:d w v",
    "Net": "n_layers:n n_in:n n_out:n widest:n layers rule:i",
    "Member": """
        kind:i group:n first:n width:n weight variance_weight n_in:n n_all:n chosen rest net:Net
        size:n factor warps:i kappas floor:d ceiling:d shift:d scale:d n_bases:n bases variances
        trend order:i rank:n n_centres:n origin metric centres weights whitening signal:d misfit:d
    """,
    "Model": """
        n_rows:n n_out:n n_groups:n n_columns:n widest:n scratch:n lower n_guides:n guides loadings
        offset sharing x_centre x_inverse x_floor n_indicators:n indicators y_centre y_scale
        y_limits n_nodes:n nodes node_weights epistemic flat noise noise_head n_members:n members
        inverse_reach disagreement:d extent growth least_var:d n_bulges:n n_products:n bulges
        products gap_variances shape:Net shape_slopes shape_means n_codes:n codes by_layers:i
        is_network:i is_uncertain:i is_calibrated:i tolerance:d bits:n directions
    """,
}


def _fields(kind: str) -> dict[str, str]:
    return dict(word.partition(":")[::2] for word in LAYOUTS[kind].split())


class Tables(ABC):
    """`sizes` has the templates' constants. `work` is all the scratch that a prediction needs, and
    `propagate_work` all that a propagation does."""

    def __init__(self, model: Network | Surrogate, tolerance: float | None) -> None:
        self.parts: list[Any] = []  # all that the model points to
        self.sizes, self.scratch = {"tape": 0, "extra": 0}, 0
        x, y = self.n_inputs, _ = model.n_inputs, model.n_outputs
        fields = (
            self._network(model, tolerance)
            if isinstance(model, Network)
            else model._fitted.description() | {"is_uncertain": 1}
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

    @abstractmethod
    def _packed(self, kind: str, values: State) -> Any:
        """A structure, from all its fields."""

    @abstractmethod
    def _table(self, kind: str, items: Any) -> Any:
        """A pointer to those structures, or to an array of doubles."""

    def _struct(self, kind: str, given: State) -> Any:
        values, left = {}, dict(given)
        for name, type_ in _fields(kind).items():
            value = left.pop(name, None)
            if type_ == "Net":
                value = self._whole(value) if value else self._struct("Net", {})
            elif isinstance(value, np.ndarray):
                if not np.isfinite(value).all():
                    raise ValueError("The model has a parameter that is NaN or infinite.")
                value = self._table("double", value.astype(float).ravel()) if value.size else None
            elif type_:
                value = (float if type_ == "d" else int)(value or 0)
            values[name] = value
        assert not left, left
        return self._packed(kind, values)

    def _layer(self, layer: Layer, width: int) -> Any:
        fields: State = {"kind": len(FAMILIES), "n_in": width, "n_out": width}
        if isinstance(layer, Activation):
            fields |= layer.constants() | {"kind": FAMILIES.index(layer.family)}
            if layer.family in ("sigmoid", "tanh", "softplus", "silu"):
                fields["steps"] = np.transpose(logistic_mixture())
            rows = fields.pop("steps", np.empty(0))
            return self._struct("Layer", fields | {"n_rows": len(rows), "w": rows})
        assert isinstance(layer, Linear | Rescale)
        fields["n_out"] = len(layer.bias_mean)
        require_memory(40.0 * width * fields["n_out"], "A layer's matrix", "Use fewer units.")
        spread: Any = np.transpose if isinstance(layer, Linear) else np.diag
        means = np.append(spread(layer.weight_mean), [layer.bias_mean], 0)
        var = np.append(spread(layer.weight_var), [layer.bias_var], 0)
        return self._struct("Layer", fields | {"w": means, "v": var if var.any() else None})

    def _whole(self, network: Network) -> Any:
        widths, rows = [network.n_inputs], []
        for layer in network.layers:
            rows.append(self._layer(layer, widths[-1]))
            widths += layer.output_shape((widths[-1],))
        self._at_least(tape=8 * max(widths) * len(widths))
        fields = {"n_layers": len(rows), "n_in": widths[0], "n_out": widths[-1]}
        fields |= {"widest": max(widths), "rule": RULES[network.rule]}
        return self._struct("Net", fields | {"layers": self._table("Layer", rows)})

    def _at_least(self, **sizes: int) -> None:
        self.sizes |= {name: max(self.sizes[name], size) for name, size in sizes.items()}

    def _member(self, description: Description, n_inputs: int, seat: State) -> Any:
        kind, network, fields = description
        given = {"kind": MEMBER_KINDS.index(kind), "n_in": n_inputs, "width": len(seat["weight"])}
        self._at_least(extra=int(fields.get("size", 0)))
        return self._struct("Member", given | fields | seat | {"net": network})

    def _model(self, fields: State) -> Any:
        """From a part's description, whose `members` are pairs of their own and their seat's. Its
        scratch follows that of the part below."""
        if (lower := fields.pop("lower", None)) is not None:
            fields["lower"] = self._table("Model", [self._model(lower.description())])
            self.scratch += lower.widths[1] * self.n_inputs
        rows, y, members = fields["n_rows"], len(fields["y_scale"]), fields.pop("members", [])
        widths = [len(seat["weight"]) for _, seat in members]
        if members:
            structs = [self._member(description, rows, seat) for description, seat in members]
            fields["members"] = self._table("Member", structs)
        groups, widest = len(fields.get("inverse_reach", ())), max(widths, default=0)
        fields |= {"n_out": y, "n_groups": groups, "n_columns": sum(widths), "widest": widest}
        fields |= {"n_members": len(members), "scratch": self.scratch}
        self.scratch += (3 + widest) * rows + 2 * sum(widths) + (4 * groups + 6) * y
        return self._struct("Model", fields)

    def _network(self, network: Network, tolerance: float | None) -> dict[str, Any]:
        for index, layer in enumerate(network.layers):
            if not is_dense([layer]) or (isinstance(layer, Rescale) and network.input_shape[1:]):
                raise ValueError(
                    f"Only dense networks can be exported, and layer {index} is {layer}."
                )
        x, y = np.ones(network.n_inputs), np.ones(network.n_outputs)
        member = Description("DIAGONAL", network, {}), {"weight": y, "variance_weight": y}
        fields: State = {"n_rows": len(x), "members": [member], "inverse_reach": 0 * y[None]}
        fields |= {"x_centre": 0 * x, "x_inverse": x, "x_floor": 0 * x}
        fields |= {"y_centre": 0 * y, "y_scale": y}
        if (head := network._head) is not None:
            fields["noise_head"] = self._table("Layer", [self._layer(head, head.n_inputs)])
        fields |= {"epistemic": y, "flat": 0 * y}
        if (found := network._lack_of_fit()) is not None:
            fields |= {"epistemic": found.factor, "flat": found.constant, "growth": found.growth}
            fields |= {"extent": np.column_stack([*found.box, 0 * x]), "is_calibrated": 1}
        plan = network._wide_plan()
        method = Propagator(plan, RULES[network.rule], True, True, tolerance, found).method
        fields |= {"by_layers": sum((method(bool(k)) != BY_POINTS) << k for k in range(2))}
        fields |= {"is_network": 1, "is_uncertain": int(plan.var.any())}
        return fields | {"noise": network._noise[:, 0]}


@final
class SourceTables(Tables):
    count = 0  # of the numbers so far

    def source(self) -> str:
        return "\n".join([*self.parts, f"static const Model MODEL = {self.model};"])

    def _packed(self, kind: str, values: State) -> str:
        words = {name: "NULL" if value is None else str(value) for name, value in values.items()}
        if kind in ("Layer", "Net"):
            return "{" + ", ".join(words.values()) + "}"
        lines = ",\n".join(f"{word} /* {name} */" for name, word in words.items())
        return "{\n" + textwrap.indent(lines, "    ") + "\n}"

    def _table(self, kind: str, items: Any) -> str:
        if kind == "double":
            self.count += len(items)
            if self.count > MOST_NUMBERS:
                raise ValueError(
                    f"The model has over {MOST_NUMBERS:,} numbers, too many to compile."
                )
            words = list(map(repr, items.tolist()))  # with every digit
            items = (", ".join(words[k : k + 6]) for k in range(0, len(words), 6))
        name, rows = f"TABLE_{len(self.parts)}", ",\n    ".join(items)
        self.parts.append(f"static const {kind} {name}[] = {{\n    {rows}\n}};")
        return name


@functools.cache
def structure(kind: str) -> Any:
    types: State = {"": ctypes.c_void_p, "n": ctypes.c_size_t, "i": ctypes.c_int}
    types["d"] = ctypes.c_double
    fields = [(name, types.get(key) or structure(key)) for name, key in _fields(kind).items()]
    return type(kind, (ctypes.Structure,), {"_fields_": fields})


@final
class MemoryTables(Tables):
    def _packed(self, kind: str, values: State) -> Any:
        return structure(kind)(**values)

    def _table(self, kind: str, items: Any) -> int:
        self.parts.append(items if kind == "double" else (structure(kind) * len(items))(*items))
        return int(items.ctypes.data) if kind == "double" else ctypes.addressof(self.parts[-1])
