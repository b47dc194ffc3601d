import csv
import html.parser
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import everything

import tagi_cy as tg
from tagi_cy.cli import main

HOSTILE = ["=cmd|' /C calc'!A0", '<img src=x onerror="alert(1)">$\\frac$', "@y</td><script>"]
UNIFORM = '{ distribution = "uniform", low = 0, high = 1 }'


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as exit_:
            assert exit_.code == status
        return capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """y = 2a + b, on the unit square."""
    folder, x = tmp_path_factory.mktemp("cli"), np.random.default_rng(0).uniform(size=(40, 2))
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": x @ [2, 1]}).to_csv(folder / "runs.csv")
    assert (
        main(["fit", str(folder / "runs.csv"), "--target", "Y", "-o", str(folder / "model.tagi")])
        == 0
    )
    (folder / "inputs.toml").write_text(f"[inputs]\nA = {UNIFORM}\nb = {UNIFORM}\n")
    return folder


@pytest.fixture
def files(fitted, tmp_path):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.slow
def test_the_demo_goes_from_runs_to_a_report(run, tmp_path):
    printed = run("demo").out
    (radius,) = (line.split() for line in printed.splitlines() if line.startswith("well_radius"))
    assert float(radius[1]) == pytest.approx(0.66, abs=0.02)
    assert tg.load("tagi-demo/model.tagi").cross_validation.q2 > 0.999
    assert (tmp_path / "tagi-demo/report.html").read_text().count("<img") == 7
    (tmp_path / "tagi-demo/runs.csv").write_text("mine")
    assert "not the demo's own" in run("demo", status=1).err


@pytest.mark.slow
def test_the_papers_demo_ranks_the_rules_and_draws_the_pictures(run, tmp_path):
    lines = run("demo", "paper", "--output", tmp_path).out.splitlines()
    table = np.loadtxt([line for line in lines if line.lstrip().startswith("0.")])
    np.testing.assert_array_equal(table[:, 0], [0.05, 0.10, 0.25, 0.50])
    linear, mixture, exact = table[:, 4:].T
    assert np.all(exact < 2)
    assert linear[-1] > mixture[-1] > 3 * exact[-1]
    for name in "unit", "linear", "lambda", "exact":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_predict_writes_only_csv_and_keeps_the_labels(run, files):
    (files / "new.csv").write_text("case,B,a\nfirst,0.5,0.25\n=1+1,0.1,0.7\n")
    table = pd.read_csv(io.StringIO(run("predict", "model.tagi", "new.csv").out))
    assert list(table) == ["case", "a", "b", "y_mean", "y_std", "y_low", "y_high"]
    assert table.case.tolist() == ["first", "'=1+1"]
    np.testing.assert_allclose(table.y_mean, [1, 1.5], atol=1e-3)
    np.testing.assert_allclose(table.y_std, tg.load("model.tagi").predict(table).std)


def test_the_studies(run, files):
    row = run("propagate", "model.tagi", "--inputs", "inputs.toml").out.splitlines()[1].split()
    np.testing.assert_allclose(np.array(row[1:3], float), [1.5, (5 / 12) ** 0.5], atol=2e-3)
    rows = run("sobol", "model.tagi", "--inputs", "inputs.toml").out.splitlines()[1:3]
    np.testing.assert_allclose([float(row.split()[1]) for row in rows], [0.8, 0.2], atol=3e-3)
    printed = run("suggest", "model.tagi", "-n", 4, "--threshold", 1, "--target", "y")
    assert "uniform over the training data" in printed.err
    x = pd.read_csv(io.StringIO(printed.out))
    assert len(x) == 4
    assert 2 * x.a[0] + x.b[0] == pytest.approx(1, abs=0.05)
    run("export", "model.tagi", "-o", "c", "--name", "plane")
    assert "plane_predict" in (files / "c/plane.h").read_text()


@pytest.mark.parametrize(
    ("a", "b", "above", "mean", "var"),
    [
        ('{ distribution = "normal", mean = 0.5, std = 0.1 }', "0.25", "", 1.25, 0.04),
        ('{ distribution = "lognormal", mean = 0.4, std = 0.1 }', "0.5", "", 1.3, 0.04),
        ('{ distribution = "triangular", low = 0, mode = 0, high = 1 }', "0", "", 2 / 3, 4 / 18),
        ('{ distribution = "beta", a = 2, b = 2 }', "0.5", "", 1.5, 0.2),
        (UNIFORM, UNIFORM, 'correlations = [["a", "b", 1.0]]', 1.5, 0.75),
    ],
)
def test_each_kind_of_distribution(run, files, a, b, above, mean, var):
    (files / "in.toml").write_text(f"{above}\n[inputs]\na = {a}\nb = {b}\n", "utf-8-sig")
    row = run("propagate", "model.tagi", "--inputs", "in.toml").out.splitlines()[1].split()
    np.testing.assert_allclose(np.array(row[1:3], float), [mean, var**0.5], atol=3e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[inputs]\na = 1", "no distribution for 'b'"),
        ("[inputs]\na = 1\nb = 1\nc = 1", "no column 'c'"),
        ("[inputs\n", "not valid TOML"),
        ("a = 1", "must have an [inputs] table"),
        ('[inputs]\na = 1\nb = "1"', "must be a number"),
        (
            '[inputs]\na = 1\nb = { distribution = "normal", mean = 0, sd = 1 }',
            "takes mean and std",
        ),
        ('[inputs]\na = 1\nb = { distribution = "uniform", low = 1, high = 0 }', "describes no"),
        ('[inputs]\na = 1\nb = { distribution = "lognormal", mean = 1, std = -1 }', "describes no"),
        ('[inputs]\na = 1\nb = { distribution = "gauss" }', "not 'gauss'"),
        ('correlations = [["a", "b", 2]]\n[inputs]\na = 1\nb = 1', "these correlations"),
    ],
)
def test_a_mistake_in_the_distributions_is_named(run, files, text, cause):
    (files / "in.toml").write_text(text)
    error = run("sobol", "model.tagi", "--inputs", "in.toml", status=1).err
    assert cause in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fit absent.csv --target y -o m.tagi", "absent.csv"),
        ("fit runs.csv --target z -o m.tagi", "no column 'z'; it has"),
        ("fit runs.csv --target y -o runs.csv", "another kind of file"),
        ("fit runs.csv --target y -o absent/m.tagi", "no folder"),
        ("fit runs.csv --target y --columns y -o m.tagi", "named twice"),
        ("report model.tagi -o runs.csv", "another kind of file"),
        ("predict runs.csv runs.csv", "not a tagi_cy model"),
        ("predict model.tagi model.tagi", "not text"),
        ("predict model.tagi runs.csv --level 95", "level must lie"),
        ("suggest model.tagi --inputs inputs.toml -n 0", "at least 1"),
        ("fit runs.csv", "--target"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(run, files, command, cause):
    before = {path: path.read_bytes() for path in files.iterdir()}
    printed = run(*command.split(), status=2 if cause == "--target" else 1)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cause in printed.err
    assert {path: path.read_bytes() for path in files.iterdir()} == before


def test_failed_runs_are_left_out_on_request(run, files):
    with (files / "runs.csv").open("a") as file:
        file.write("40,0.5,0.5,NaN\n")
    command = "fit", "runs.csv", "--target", "y", "-o", "model.tagi"
    assert "line 42, column 'y': the value is missing" in run(*command, status=1).err
    assert "Left out 1 incomplete" in run(*command, "--skip-failed").err


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_names_stay_text_in_the_report_and_in_csv(run, tmp_path):
    x = np.random.default_rng(0).uniform(size=(30, 2))
    frame = pd.DataFrame(np.column_stack([x, x @ [2, 1], x[:, 0]]), columns=[*HOSTILE, "-z"])
    frame.to_csv("runs.csv", index=False)
    run("fit", "runs.csv", "--target", HOSTILE[2], "--target=-z", "-o", "m.tagi")
    header = next(csv.reader(io.StringIO(run("predict", "m.tagi", "runs.csv").out)))
    assert header[:3] == [f"'{HOSTILE[0]}", HOSTILE[1], f"'{HOSTILE[2]}_mean"]
    assert not any(name.startswith(tuple("=+-@")) for name in header)
    run("report", "m.tagi", "--test", "runs.csv")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert all(name in page.text for name in HOSTILE)
    assert not page.tags & {"script", "onerror", "link"}
    assert len(page.sources) == 12
    assert all(source.startswith("data:image/png") for source in page.sources)


@pytest.mark.slow
def test_a_reader_that_stops_early_causes_no_traceback(files):
    (files / "many.csv").write_text("a,b\n" + "0.5,0.25\n0.1,0.2\n" * 10_000)
    code = "import sys; from tagi_cy.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "predict", "model.tagi", "many.csv"]
    with subprocess.Popen(
        command, cwd=files, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().startswith(b'"a","b"')
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("name", ["net.tagi", "net.onnx"])
def test_a_networks_rules_are_compared(name, run, tmp_path):
    layers = [tg.Linear(1, 8), tg.ReLU(), tg.Linear(8, 1)]
    if name == "net.tagi":
        tg.Network(layers).save(name)
    else:
        onnx = pytest.importorskip("onnx")
        header = '<ir_version: 8, opset_import: ["" : 17]> net (float[N, 1] x) => (float[N, 2] y)'
        body = "<float[1, 2] w = {1, -2}> { z = MatMul(x, w) y = Relu(z) }"
        onnx.save(onnx.parser.parse_model(header + body), name)
    (tmp_path / "in.toml").write_text(f"[inputs]\nx0 = {UNIFORM}")
    out, err = run("propagate", name, "--compare", "--inputs", "in.toml")
    assert out.split()[:7] == ["linear"] * 2 + ["lambda"] * 2 + ["exact"] * 2 + ["sampling"]
    assert "ReLU()" in out
    assert "replaced by their mean and covariance" in err


def test_a_surrogate_has_no_rules_to_compare(run, files):
    assert "not on a Surrogate" in run("propagate", "model.tagi", "--compare", status=1).err


@pytest.mark.slow
def test_a_field_with_categories_fidelities_and_gradients_through_every_command(run, tmp_path):
    x, y, more = everything()
    x["kind"] = x["kind"].replace("c", "=1+1")
    outputs = pd.DataFrame(y).add_prefix("T")
    slopes = pd.DataFrame(more["gradients"][:, :, 0]).add_prefix("dT").add_suffix("/drate")
    table = pd.concat([x, outputs, slopes], axis=1).assign(mesh=more["fidelity"])
    table.to_csv("runs.csv", index=False)
    said = run("fit", "runs.csv", "--target", "T*", "--fidelity", "mesh", "-o", "m.tagi").err
    assert all(part in said for part in ("'kind' is categorical", "260 of the", "2 inputs"))
    text = run("predict", "m.tagi", "runs.csv", "--fidelity", 0).out
    predicted = pd.read_csv(io.StringIO(text))
    np.testing.assert_allclose(predicted["T3_mean"][:16], y[:16, 3], atol=0.01)
    assert predicted["kind"][:3].tolist() == ["b", "a", "'=1+1"]
    (tmp_path / "in.toml").write_text('[inputs]\nrate = 1.0\nkind = { categories = ["b", "a"] }\n')
    mean = run("propagate", "m.tagi", "--inputs", "in.toml").out.splitlines()[1].split()[1]
    assert float(mean) == pytest.approx(1.27 * np.exp(-0.1), abs=0.01)
    runs = pd.read_csv(
        io.StringIO(run("suggest", "m.tagi", "-n", 2, "--cost", 0, 1, "--cost", 1, 1).out)
    )
    assert (list(runs), runs["fidelity"].tolist()) == (["rate", "kind", "fidelity"], [1, 1])
    run("report", "m.tagi", "--test", "runs.csv")
    assert "The outputs as a whole" in (tmp_path / "report.html").read_text()
    table.assign(kind="d").to_csv("new.csv", index=False)
    assert "line 2, column 'kind': 'd' is none" in run("predict", "m.tagi", "new.csv", status=1).err


def test_numbers_may_be_declared_labels_or_integers_and_spellings_must_agree(run):
    table = pd.DataFrame({"grade": [10, 30, 20] * 6, "plies": [1, 2, 3, 4, 2, 1] * 3})
    table.assign(y=table["plies"] + table["grade"] % 20).to_csv("runs.csv", index=False)
    run(
        "fit",
        "runs.csv",
        "--target",
        "y",
        "--categorical",
        "grade",
        "--integer",
        "plies",
        "-o",
        "m.tagi",
    )
    runs = pd.read_csv(io.StringIO(run("suggest", "m.tagi", "-n", 7).out))
    both = pd.concat([runs, table[["grade", "plies"]].drop_duplicates()])
    assert set(both.value_counts()) == {1}
    assert (set(both["grade"]), set(both["plies"]), len(both)) == ({10, 20, 30}, {1, 2, 3, 4}, 12)
    table.assign(grade=["Tin", "tin.", "zinc"] * 6).to_csv("runs.csv", index=False)
    assert (
        "elsewhere spelt"
        in run("fit", "runs.csv", "--target", "plies", "-o", "m.tagi", status=1).err
    )


def as_json(run, *arguments):
    return json.loads(run(*arguments, "--inputs", "inputs.toml", "--format", "json").out)


def column(result, name):
    return [row[name] for row in result["rows"]]


@pytest.mark.slow
def test_every_study_has_csv_and_json(run, files):
    (files / "seen.csv").write_text("test,b,y\nfirst,0.1,1.1\nsecond,0.7,1.7\nthird,0.5,\n")
    for command, name, expected in [
        ("propagate", "50.0%", [1.5]),
        ("gradient", "mean", [2, 1]),
        ("gradient --at runs.csv", "mean", [2, 1] * 40),
        ("sobol --group a B", "total", [1]),
        ("shapley", "effect", [0.8, 0.2]),
        ("exceedance --above y 1.5", "most likely failing point", [0.5, 0.5]),
        ("infer seen.csv --noise-std 0.02", "mean", [0.5, 0.1]),
        ("minimize --maximize", "at", [1, 1]),
    ]:
        verb, *options = command.split()
        found = column(as_json(run, verb, "model.tagi", *options), name)
        np.testing.assert_allclose(found, expected, atol=0.01)
        printed = run(verb, "model.tagi", *options, "--inputs", "inputs.toml", "--format", "csv")
        assert pd.read_csv(io.StringIO(printed.out))[name].tolist() == pytest.approx(found)
    assert as_json(run, "exceedance", "model.tagi", "--below", "y", 1)[
        "probability"
    ] == pytest.approx(0.25, abs=0.005)
    samples = run("infer", "model.tagi", "seen.csv", "--noise-std", "0.02", "--samples").out
    assert pd.read_csv(io.StringIO(samples)).a.std() == pytest.approx(0.01 / 2**0.5, rel=0.05)
    (files / "seen.csv").write_text("bb,y\n0.1,1.1\n")
    assert "'bb' is none of" in run("infer", "model.tagi", "seen.csv", status=1).err


@pytest.mark.slow
def test_design_from_the_command_line(run, files):
    x = np.random.default_rng(0).uniform(size=(30, 2))
    frame = pd.DataFrame(x, columns=["a", "b"])
    tg.Surrogate().fit(frame, pd.DataFrame({"cost": x @ [2, 1], "lift": x[:, 0]})).save("two.tagi")
    limit = "--target", "cost", "--limit", "lift", 0.5, "none"
    assert as_json(run, "minimize", "two.tagi", *limit)["value"] == pytest.approx(1, abs=0.01)
    (files / "scatter.toml").write_text(
        '[inputs]\na = {distribution = "normal", mean = 0, std = 0.1}'
    )
    robust = as_json(
        run, "minimize", "two.tagi", *limit, "--uncertain", "scatter.toml", "--reliability", 0.99
    )
    assert column(robust, "at") == pytest.approx([0.7326, 0], abs=0.005)
    front = as_json(run, "pareto", "two.tagi", "--min", "cost", "--max", "lift", "-n", 5)
    np.testing.assert_allclose(column(front, "cost"), np.linspace(0, 2, 5), atol=0.01)
    (files / "inputs.toml").write_text(
        f'constraints = [{{ sum = ["a", "b"], equals = 1 }}]\n[inputs]\na = {UNIFORM}\n'
        "b = { samples = [0.1, 0.2, 0.4, 0.7] }"
    )
    runs = as_json(
        run,
        "suggest",
        "two.tagi",
        "-n",
        3,
        "--min",
        "cost",
        "--max",
        "lift",
        "--pending",
        "runs.csv",
    )
    assert [row["a"] + row["b"] for row in runs] == pytest.approx([1] * 3)
    run("report", "two.tagi", "--inputs", "inputs.toml")
    assert "Shapley effect" in (files / "report.html").read_text()
