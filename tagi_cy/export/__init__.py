"""A model as C source with a Fortran module, for codes that run without Python."""

import contextlib
import os
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from urllib.parse import quote

from tagi_cy._core.categories import Categories, codes_of
from tagi_cy._core.cubature import TOLERANCE
from tagi_cy._io.files import replacing
from tagi_cy._kernels.simd.baseline import logistic_mixture
from tagi_cy._network import Network
from tagi_cy.export.tables import MOST_PROPAGATED, Tables, numbers
from tagi_cy.surrogate import Surrogate

MARK = "Written by tagi_cy.export_c. Export again rather than edit it."


def _listing(
    names: Sequence[str] | None, letter: str, count: int, start: str, categories: Categories
) -> str:
    """Percent-encoding leaves no character that could end a comment or a line."""

    def shown(text: object) -> str:
        return quote(str(text), " ()[],+=")[:90]

    lines = []
    for k, name in enumerate(names or (f"{letter}{k}" for k in range(count))):
        lines.append(f"{start}   {shown(name)}")
        labels = categories.get(k, ())
        pairs = zip(codes_of(labels).tolist(), labels, strict=True)
        lines += [f"{start}     {code} for {shown(label)}" for code, label in pairs]
    return "\n".join(lines)


def _template(name: str) -> Template:
    return Template(files(__name__).joinpath(f"{name}.in").read_text(encoding="ascii"))


def export_c(
    model: Network | Surrogate,
    folder: str | os.PathLike[str],
    name: str = "tagi_model",
    *,
    tolerance: float | None = TOLERANCE,
) -> list[Path]:
    """Write `name`.h, `name`.c and `name`_module.f90, and return their paths.

    The C is C99 that needs only libm, allocates nothing and keeps no state. It takes and gives the
    model's own units. A file that an export did not write is never replaced. `tolerance` is that
    of the model's `propagate`.
    """
    if not isinstance(model, Network | Surrogate):
        raise TypeError(
            f"A dense Network or a Surrogate can be exported, not {type(model).__name__}."
        )
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise ValueError(
            f"name must be up to 40 small letters, digits and _, from a letter on, not {name!r}."
        )
    tables, x, y = Tables(model, tolerance), model.n_inputs, model.n_outputs
    constants = dict(zip(("shares", "scales"), logistic_mixture(), strict=True))
    values = {
        "mark": MARK,
        "name": name,
        "NAME": name.upper(),
        "n_inputs": x,
        "n_outputs": y,
        "c_inputs": _listing(model.input_names, "x", x, " *", model.categories),
        "c_outputs": _listing(model.output_names, "y", y, " *", {}),
        "fortran_inputs": _listing(model.input_names, "x", x, "!", model.categories),
        "fortran_outputs": _listing(model.output_names, "y", y, "!", {}),
        "activations": _template("activations.c").substitute(
            {key: numbers(table) for key, table in constants.items()}
        ),
        "network": _template("network.c").template,
        "members": _template("members.c").template,
        "propagation": _template("propagation.c").template,
        "data": tables.source(),
        **tables.sizes,
        "most_propagated": MOST_PROPAGATED,
        "work": tables.work,
        "propagate_work": tables.propagate_work,
    }
    endings = {".h": "model.h", ".c": "model.c", "_module.f90": "module.f90"}
    paths = {Path(folder, name + ending): template for ending, template in endings.items()}
    for path in paths:
        if path.exists() and MARK.encode() not in path.read_bytes()[:200]:
            raise FileExistsError(f"{path} is not an exported file. Choose another name or folder.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as drafts:  # the three files must match, so all are written first
        for path, template in paths.items():
            file = drafts.enter_context(replacing(path))
            file.write(_template(template).substitute(values).encode("ascii"))
            file.flush()
    return list(paths)
