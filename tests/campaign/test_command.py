"""An executable as a simulator."""

import os
import sys
import time
from pathlib import Path

import pytest

import tagi_cy as tg


def python(code, *arguments, **options):
    return tg.Command([sys.executable, "-S", "-c", code, *arguments], **options)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def test_templates_keep_all_but_the_placeholders(tmp_path):
    (tmp_path / "case.in.tmpl").write_bytes(b"\xb5 {a} {a:.1f} {n} {other} {{kind}}\r\n")
    (tmp_path / "mesh").mkdir()
    (tmp_path / "mesh/nodes").write_text("7")
    (tmp_path / "solve.py").write_text("print('n =', 1); print('n =', open('mesh/nodes').read())")
    command = tg.Command(
        [sys.executable, "solve.py"],
        templates=["case.in.tmpl"],
        files=["mesh"],
        outputs={"n": r"n = (\d+)"},
        directory=tmp_path,
    )
    (folder := tmp_path / "run").mkdir()
    assert command.run_in(folder, {"a": 0.1 + 0.2, "n": 3, "kind": "{a}"}) == {"n": 7}
    expected = b"\xb5 0.30000000000000004 0.3 3 {other} {{a}}\r\n"
    assert (folder / "work/case.in").read_bytes() == expected


def test_values_reach_no_shell(tmp_path):
    label = f"x; touch {tmp_path}/a $(touch {tmp_path}/b)"
    command = python("import sys; print(len(sys.argv[1]))", "{kind}", outputs={"n": r"(\d+)"})
    assert command({"kind": label}) == {"n": len(label)}
    assert not list(tmp_path.iterdir())


def test_outputs_from_csv_json_and_patterns():
    code = (
        "open('a.csv', 'w').write('t, u,note\\n0, 1.5,ok\\n1,2D0,ok\\n');"
        "open('b.json', 'w').write('{\"p\": 3, \"q\": [4, 5]}');"
        "open('c.out', 'w').write('T = 1.5-100')"
    )
    outputs = {"u": "a.csv", "p": "b.json", "T": ("c.out", r"T = (\S+)")}
    assert python(code, outputs=outputs)({}) == {"u": [1.5, 2], "p": 3, "T": 1.5e-100}
    assert python(code, outputs="b.json")({}) == {"p": 3, "q": [4, 5]}
    with pytest.raises(ValueError, match=r"b\.json has no 'r'"):
        python(code, outputs={"r": "b.json"})({})


def test_an_earlier_attempts_output_is_not_read(tmp_path):
    python("open('y.json', 'w').write('1')", outputs="y.json").run_in(tmp_path, {})
    with pytest.raises(FileNotFoundError):
        python("pass", outputs="y.json").run_in(tmp_path, {})


def test_dakotas_files(tmp_path):
    driver = (
        "import sys; rows = [line.split() for line in open(sys.argv[1])]; x = float(rows[1][0]);"
        "open(sys.argv[2], 'w').write('FAIL' if x < 0 else f'{2 * x} g\\n{x:e} f\\n[ 1 2 ]')"
    )
    command = python(driver, outputs=["f", "g"], dakota=True)
    assert command.run_in(tmp_path, {"x": 1.5, "n": 3, "kind": "tin"}, 12) == {"f": 1.5, "g": 3}
    lines = [line.split() for line in (tmp_path / "work/params.in").read_text().splitlines()]
    assert [" ".join(line) for line in lines] == [
        *("3 variables", "1.5000000000000000e+00 x", "3 n", "tin kind"),
        *("2 functions", "1 ASV_1:f", "1 ASV_2:g", "1 derivative_variables", "1 DVV_1:x"),
        *("0 analysis_components", "12 eval_id", "0 metadata"),
    ]
    with pytest.raises(ValueError, match="reported a failure"):
        command({"x": -1.0})


def test_a_timeout_ends_the_whole_process_group(tmp_path):
    script = f"trap '' TERM; sleep 60 & echo $! > {tmp_path}/pid; echo started; wait"
    command = tg.Command(["sh", "-c", script], outputs="y.json", timeout=0.3)
    with pytest.raises(TimeoutError, match=r"longer than 0\.3 s") as caught:
        command({})
    assert caught.value.__notes__ == ["started"]
    time.sleep(0.1)
    assert not is_running((tmp_path / "pid").read_text().strip())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ("echo {a}", {}, "must be a list"),
        ([os.path.join(".", "absent")], {}, "no program"),
        (["echo"], {"outputs": "y.txt"}, "CSV or JSON"),
        (["echo"], {"outputs": {"y": r"y = \S+"}}, "one group"),
        (["echo"], {"outputs": "../y.json"}, "within a run's folder"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        tg.Command(arguments, **{"outputs": "y.json"} | options)
