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
from tagi_cy._network import Network
from tagi_cy.export.tables import MOST_PROPAGATED, SourceTables
from tagi_cy.surrogate import Surrogate

MARK = "Written by tagi_cy.export_c. Export again rather than edit it."
PARTS = "activations", "network", "members", "description", "committee", "propagation"
# A header of such a name would hide the system's from every file that has its folder on the include
# path. They are C's own, those that its libraries include in turn, and Fortran's module.
RESERVED = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath
    threads time uchar wchar wctype alloca endian features pthread sched strings unistd corecrt sal
    vadefs vcruntime iso_c_binding
"""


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


def _text(file: str) -> str:
    return files(__name__).joinpath(file).read_text(encoding="ascii")


def export_c(
    model: Network | Surrogate,
    folder: str | os.PathLike[str],
    name: str = "tagi_model",
    *,
    tolerance: float | None = TOLERANCE,
) -> list[Path]:
    """Write a model as C source, with a header and a Fortran module.

    The C is C99 that needs only libm, allocates nothing and keeps no state. It takes and gives the
    model's own units. A file that an export did not write is never replaced.

    Parameters
    ----------
    model : Network or Surrogate
        A network may have only dense layers, `Rescale`, and activations without parameters.
    folder : str or path-like
        It is made if need be.
    name : str, default "tagi_model"
        Of the files, the module and the functions: up to 40 small letters, digits and underscores.
    tolerance : float or None, default 0.01
        That of the model's ``propagate``.

    Returns
    -------
    list of Path
        The header, the source and the Fortran module.

    Examples
    --------
    >>> net = tg.Network([tg.Linear(2, 8), tg.Tanh(), tg.Linear(8, 1)])
    >>> [path.name for path in tg.export_c(net, "generated", "lift")]
    ['lift.h', 'lift.c', 'lift_module.f90']
    """
    if not isinstance(model, Network | Surrogate):
        raise TypeError(
            f"A dense Network or a Surrogate can be exported, not {type(model).__name__}."
        )
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise ValueError(
            f"name must be up to 40 small letters, digits and _, from a letter on, not {name!r}."
        )
    if name in RESERVED.split():
        raise ValueError(f"The name {name!r} belongs to C or Fortran. Try '{name}_model'.")
    tables, x, y = SourceTables(model, tolerance), model.n_inputs, model.n_outputs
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
        **{part: _text(f"{part}.inc") for part in PARTS},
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
            file.write(Template(_text(f"{template}.in")).substitute(values).encode("ascii"))
            file.flush()
    return list(paths)
