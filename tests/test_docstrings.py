"""What the reference shows: each docstring has its parameters, and its examples run."""

import doctest
import functools
import importlib.util
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import tagi_cy as tg

REFERENCE = (Path(__file__).parents[1] / "docs/reference.md").read_text("utf-8")
ENTRIES = re.findall(r"\.\. auto\w+:: tagi_cy\.([\w.]+)\n(?:   :members: (.*))?", REFERENCE)
NAMES = [name for name, _ in ENTRIES]
MEMBERS = [
    f"{name}.{member}" for name, members in ENTRIES for member in re.findall(r"\w+", members)
]
NEEDS = {"from_torch": "torch", "from_onnx": "onnx"}


def resolved(name):
    return functools.reduce(getattr, name.split("."), tg)


def test_the_reference_has_every_public_name():
    public = [*tg.__all__, *(f"plot.{name}" for name in tg.plot.__all__)]
    assert set(public) - set(NAMES) == {"__version__"}


@pytest.mark.parametrize("name", NAMES + MEMBERS)
def test_it_documents_its_parameters(name):
    thing = resolved(name)
    text = inspect.getdoc(thing)
    assert text
    # Results are made by the library, and list their attributes instead.
    if not callable(thing) or ("Attributes\n" in text and "Parameters\n" not in text):
        return
    section = re.search(r"Parameters\n-+\n(.*?)(\n\n\w+\n---|$)", text, re.DOTALL)
    heads = re.findall(r"^\**(\w[\w, ]*)", section[1] if section else "", re.MULTILINE)
    if name not in ("ReliabilityWarning", "embed.Evaluator"):  # compiled, with no signature
        parameters = set(inspect.signature(thing).parameters) - {"self"}
        assert set(re.findall(r"\w+", " ".join(heads))) == parameters


@pytest.mark.parametrize("name", [name for name in NAMES if name != "from_pytagi"])
def test_it_has_an_example_unless_it_is_a_result(name):
    text = inspect.getdoc(resolved(name))
    assert ">>> " in text or ("Attributes\n" in text and "Parameters\n" not in text)


@pytest.mark.parametrize(
    "name", [n for n in NAMES + MEMBERS if ">>> " in (resolved(n).__doc__ or "")]
)
@pytest.mark.slow
def test_its_examples_run(name, tmp_path, monkeypatch):
    if not importlib.util.find_spec(NEEDS.get(name, "numpy")):
        pytest.skip(f"needs {NEEDS[name]}")
    monkeypatch.chdir(tmp_path)
    names, report = {"np": np, "stats": stats, "tg": tg}, []
    test = doctest.DocTestParser().get_doctest(resolved(name).__doc__, names, name, None, None)
    try:
        result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    finally:
        pytest.importorskip("matplotlib.pyplot").close("all")
    assert not result.failed, "".join(report)
