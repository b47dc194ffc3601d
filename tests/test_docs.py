import importlib.util
import re
import shlex
from pathlib import Path

import pytest

from tagi_cy.cli import main
from tagi_cy.cli.distributions import read_inputs

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks("python", p)], ids=lambda p: p.name)
@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")  # OpenTURNS' own
@pytest.mark.slow
def test_the_examples_run_and_print_no_nan(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("python", page):
        for module in re.findall(r"^(?:import|from) (\w+)", block, re.MULTILINE):
            if not importlib.util.find_spec(module):
                pytest.skip(f"needs {module}")
        exec(block, names)
        assert "nan" not in capsys.readouterr().out
    for picture in tmp_path.glob("*.png"):
        assert f"(pictures/{picture.name})" in PAGES[page]


@pytest.mark.slow
def test_the_commands_and_the_distributions_of_the_first_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/start.md"
    for line in blocks("sh", page)[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0
    (tmp_path / "in.toml").write_text(blocks("toml", page)[0])
    names = ["load", "span", "modulus", "depth", "flaw", "density", "gravity", "plies", "finish"]
    assert not read_inputs(tmp_path / "in.toml", names).independent


def test_each_equation_leads_to_its_function():
    rows = re.findall(r"\| `([\w.]+)` \| `([\w/]+\.p\w+)` \|", PAGES[ROOT / "docs/method.md"])
    assert len(rows) >= 10
    for name, file in rows:
        source = (ROOT / "tagi_cy/_kernels" / file).read_text("utf-8")
        assert re.search(rf"def .*\b{name.split('.')[-1]}\(", source), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
        ]
