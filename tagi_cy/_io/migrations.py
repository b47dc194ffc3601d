"""The one chain that brings a saved or pickled state of any format version up to today's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tagi_cy._utils.types import State
from tagi_cy._version import __version__

SAMPLED = "VariationalNetwork", "BayesByBackprop", "MCDropout", "Ensemble", "Hypermodel"


class NewerFormatError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model {reason}")
        self.reason = reason


def _seats_1_to_2(name: str, posterior: State, n_outputs: int) -> list[State]:
    def seat(member: list[object], first: int, weight: float, share: float, width: int) -> State:
        weights = {"weight": np.full(width, weight), "variance_weight": np.full(width, share)}
        return {"member": member, "kind": 0, "first": first} | weights

    for key in {"features", "network"} & set(posterior):
        posterior = posterior | {key: _from_1_to_2("Network", posterior[key])}
    if name == "last_layer":
        trend = posterior.get("plane")
        posterior = posterior | {"trend": trend and trend | {"variance_factor": trend["doubt"]}}
    if name != "full":
        return [seat([name, posterior], 0, 1.0, 1.0, n_outputs)]
    seats = []
    for output, ensemble in enumerate(posterior["ensembles"]):
        weights, members = ensemble["weights"], [dict(member) for member in ensemble["members"]]
        shares = weights * [member["factor"] is not None for member in members]
        added = {"shift": 0.0, "scale": 1.0, "ceiling": 5.0, "least_noise": ensemble["least_noise"]}
        for member in members:
            if (lower := member["factor"]) is not None:
                member["factor"] = lower[np.tri(len(lower), dtype=bool)]
        seats += [
            seat(["network", member | added], output, weight, share, 1)
            for member, weight, share in zip(members, weights, shares / shares.sum(), strict=True)
        ]
    return seats


def _fitted_1_to_2(old: State) -> State:
    """One kind of member, of fixed weights and no disagreement, between linear scalings."""
    (name, posterior), inputs, outputs = old["posterior"], old["inputs"], old["outputs"]
    n_outputs, runs, scale = len(outputs["centre"]), None, outputs["scale"]
    if name == "full":
        data = posterior["data"]
        runs = {
            "x": data["x"] * inputs["scale"] + inputs["centre"],
            "y": data["y"] * scale + outputs["centre"],
            "noise_std": np.sqrt(data["noise"]) * scale if data["known"] else None,
            "numbers": np.arange(len(data["x"])),
            "gradients": None,
            "fidelity": None,
        }
    open_ends = np.repeat([[-np.inf], [np.inf]], n_outputs, axis=1)
    committee = {"seats": _seats_1_to_2(name, posterior, n_outputs), "disagreement": 0.0}
    scores, shape = old["cross_validation"], old["calibration"]["shape"]
    shape = shape and shape | {"network": _from_1_to_2("Network", shape["network"])}
    return {
        "posterior": name,
        "encoder": inputs
        | {"floor": np.zeros(len(inputs["centre"])), "indicators": np.zeros((0, 3))},
        "guided": np.arange(0),
        "transform": outputs | {"ends": open_ends, "bounds": open_ends},
        "committee": committee | {"reach": np.full((1, n_outputs), np.inf)},
        "calibration": {"flat": np.zeros(n_outputs)} | old["calibration"] | {"shape": shape},
        **dict.fromkeys(["gaps", "modes", "fidelity", "lower"]),
        "cross_validation": scores | {"outliers": [], "notes": [], "predicted": None},
        "noise_known": old["noise_known"],
        "n_rows": old["n_rows"],
        "error": (scores["rmse"] / np.where(scale > 0, scale, 1)) ** 2,
        "n_given": len(runs["x"]) if runs else old["n_rows"],
        "runs": runs,
    }


def _from_1_to_2(kind: str, state: State) -> State:
    if kind == "Classifier":
        inner, network = state["network"]
        return state | {"network": [inner, _from_1_to_2(inner, network)]}
    state = state | {"columns": state["columns"] | {"categories": [], "integers": []}}
    if kind == "Surrogate":
        settings, fitted = state["settings"] | {"output_bounds": None}, state["fitted"]
        return state | {"settings": settings, "fitted": fitted and _fitted_1_to_2(fitted)}
    if kind in ("Network", "VariationalNetwork"):
        state = state | {"calibrate": True, "calibration": None, "copies": []}
    if kind in SAMPLED:
        renamed = {"copies" if k == "planes" else k: v for k, v in state["parameters"].items()}
        return {"noise_share": None} | state | {"parameters": renamed}
    return state


def _amended(state: Any, beside: str, changes: Callable[[State], State]) -> Any:
    """Every dict that has the key `beside`, however deep, with its changes."""
    if isinstance(state, list):
        return [_amended(part, beside, changes) for part in state]
    if not isinstance(state, dict):
        return state
    own = changes(state) if beside in state else {}
    return {key: _amended(part, beside, changes) for key, part in state.items()} | own


def _from_2_to_3(kind: str, state: State) -> State:
    """Every model gains two facts about its columns, and so do the networks inside it."""
    return dict(_amended(state, "input_names", lambda _: {"equations": None, "attempts": None}))


def _from_3_to_4(kind: str, state: State) -> State:
    """A surrogate with no extent keeps its variances beyond the runs."""
    return dict(_amended(state, "committee", lambda _: {"extent": None}))


def _from_4_to_5(kind: str, state: State) -> State:
    """So does a network whose calibration has no growth."""

    def changes(network: State) -> State:
        if (old := network["calibration"]) is None:
            return {}
        box = np.zeros((3, np.prod(network["input_shape"])))
        return {"calibration": {"scales": np.pad(old, [(0, 1), (0, 0)]), "box": box}}

    return dict(_amended(state, "calibrate", changes))


def _from_5_to_6(kind: str, state: State) -> State:
    """A field's one factor served for its shared noise too, and its white noise was constant."""
    return dict(_amended(state, "white", lambda field: {"sharing": field["factor"], "shape": None}))


# The first takes version 1 to 2. To change the saved form, add a step.
STEPS = [_from_1_to_2, _from_2_to_3, _from_3_to_4, _from_4_to_5, _from_5_to_6]
FORMAT_VERSION = 1 + len(STEPS)


def require_readable(version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"has format version {version}, from a newer tagi_cy; this one ({__version__}) reads "
            f"up to version {FORMAT_VERSION}. Upgrade tagi_cy."
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")


def migrate(kind: str, state: State, version: int) -> State:
    require_readable(version)
    for step in STEPS[version - 1 :]:
        state = step(kind, state)
    return state
