"""Imports point down the table of docs/architecture.md, in the kernels too, with no circle."""

import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "tagi_cy"
# From the top. The parts on one line may use each other.
LEVELS = [
    "cli demo",
    "__init__",
    "campaign",
    "_report",
    "plot sklearn",
    "_storage export interop embed",
    "studies testbed _comparison",
    "surrogate _classifier",
    "_network sampled",
    "_core",
    "_results layers architectures",
    "_io",
    "_runtime",
    "_utils _version",
    "_kernels.laplace",
    "_kernels.training",
    "_kernels.inference",
    "_kernels.ops",
    "_kernels.core",
    "_kernels.simd _kernels.__init__",
]
DEPTHS = {part: depth for depth, line in enumerate(LEVELS) for part in line.split()}
FILES = [path for path in SOURCE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd", ".pxi")]
IMPORT = re.compile(
    r"^\s*(?:lazy )?(?:from tagi_cy\.?([\w.]*) c?import (\([^)]*\)|.*)"
    r"|c?import tagi_cy\.?([\w.]*))",
    re.M,
)


def module_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts)


MODULES = set(map(module_of, FILES))


def imports_of(path):
    for package, names, whole in IMPORT.findall(path.read_text("utf-8")):
        for name in re.findall(r"(\w+)(?: as \w+)?", names) or [""]:
            base = package or whole
            options = f"{base}.{name}", f"{base}.{name}.__init__", base, f"{base}.__init__"
            yield next(o for option in options if (o := option.lstrip(".")) in MODULES)


def depth_of(module):
    return DEPTHS[".".join(module.split(".")[: 2 if module.startswith("_kernels") else 1])]


@pytest.fixture(scope="module")
def graph():
    edges = {module: set() for module in MODULES}
    for path in FILES:
        edges[module_of(path)].update(imports_of(path))
    assert "_kernels.simd.table" in edges["_kernels.ops.dense"]
    assert "_utils.validation" in edges["_network"]
    return edges


def test_imports_point_down(graph):
    assert not [(a, b) for a in graph for b in graph[a] if depth_of(b) < depth_of(a)]


def test_no_modules_import_each_other(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_one_parallel_loop_is_a_prange():
    using = [module_of(p) for p in FILES if "cython.parallel" in p.read_text("utf-8")]
    assert using == ["_kernels.core.parallel"]
