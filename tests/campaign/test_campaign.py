"""Campaigns: their goals, their workers, and that no finished run is lost or repeated."""

import ctypes
import errno
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import tagi_cy as tg
from tagi_cy.campaign import _journal
from tagi_cy.cli import main

INPUTS = tg.Inputs({"a": stats.uniform(), "b": stats.uniform()})
pytestmark = pytest.mark.filterwarnings("ignore::tagi_cy.ReliabilityWarning")
STUDY = """
budget = 12
first = 12
report = false
[inputs]
a = { distribution = "uniform", low = 0, high = 1 }
n = { distribution = "integer", low = 1, high = 4 }
[simulator]
%s
[workers]
count = 2
%s
"""
SOLVER = """
import os, pathlib, sys, time
here = pathlib.Path(__file__).parent
def solve(values):
    with open(here / "started", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(float((here / "seconds").read_text()))
    with open(here / "finished", "a") as file:
        print(values["a"], file=file)
    return {"y": values["a"] * values["n"]}
if __name__ == "__main__":
    print("y =", solve({"a": float(sys.argv[1]), "n": int(sys.argv[2])})["y"])
"""
FUNCTION = 'function = "solver.py:solve"'
PROGRAM = f"""command = ["{sys.executable}", "-S", "solver.py", "{{a}}", "{{n}}"]
outputs = {{ y = 'y = (.+)' }}"""
CLI = [sys.executable, "-P", "-c", "import sys, tagi_cy.cli as c; sys.exit(c.main())"]


def bowl(values):
    return (values["a"] - 0.3) ** 2 + (values["b"] - 0.6) ** 2


def designed(simulator, folder, budget=8, inputs=INPUTS, **options):
    """A first design alone."""
    return tg.run(simulator, inputs, budget, folder=folder, first=budget, report=False, **options)


def study(folder, simulator=FUNCTION, workers="", seconds=0):
    for name, text in ("solver.py", SOLVER), ("seconds", str(seconds)):
        (folder / name).write_text(text)
    (path := folder / "study.toml").write_text(STUDY % (simulator, workers))
    return str(path)


def lines(path):
    return path.read_text().split() if path.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_complete(folder):
    table = pd.read_csv(folder / "study/runs.csv")
    np.testing.assert_allclose(table.y, table.a * table.n, 1e-12)
    assert len(table) == 12
    assert sorted(map(float, lines(folder / "finished"))) == pytest.approx(sorted(table.a))


@pytest.mark.slow
def test_goals(tmp_path):
    c = tg.run(bowl, INPUTS, 40, "minimum", tmp_path / "least", accuracy=0.01, workers=1)
    assert (c.reached, len(c.x) < 40, c.y.min()) == (True, True, pytest.approx(0, abs=1e-5))
    page = (c.folder / "report.html").read_text()
    assert all(word in page for word in ("Convergence", "parity of", "calibration of"))
    np.testing.assert_array_equal(
        tg.load(c.folder / "model.tagi").predict_mean(c.x), c.model.predict_mean(c.x)
    )
    c = tg.run(
        bowl, INPUTS, 60, folder=tmp_path / "chance", threshold=0.04, accuracy=0.05, report=False
    )
    assert (c.reached, c.history[-1].value) == (True, pytest.approx(1 - np.pi * 0.04, abs=0.007))
    c = tg.run(
        lambda v: {"p": bowl(v), "q": v["a"]},
        INPUTS,
        20,
        {"p": "min", "q": "max"},
        tmp_path / "front",
        report=False,
    )
    assert np.median(abs(c.x[-8:, 1] - 0.6)) < 0.05


@pytest.mark.slow
def test_the_error_goal_goes_on_under_a_larger_budget(tmp_path):
    first = designed(bowl, tmp_path)
    later = tg.run(bowl, INPUTS, 11, "error", tmp_path, report=False)
    np.testing.assert_array_equal(later.x[:8], first.x)
    assert later.y.tolist() == [bowl({"a": a, "b": b}) for a, b in later.x]
    assert (len(np.unique(later.x, axis=0)), later.model.input_names) == (11, ("a", "b"))
    assert designed(lambda values: 1 / 0, tmp_path, 11).failed.sum() == 0


def test_crashes_and_nans_are_failed_runs_with_their_logs(tmp_path):
    def fragile(values):
        print("solving", values["metal"])
        assert type(values["n"]) is int
        match int(12 * values["a"]):
            case 0:
                faulthandler.disable()
                ctypes.string_at(0)
            case 1:
                raise ArithmeticError("diverged")
            case 2:
                return {"curve": [1, np.nan]}
            case 3:
                sys.exit(4)
        return {"curve": [values["a"], values["n"]]}

    inputs = tg.Inputs(
        {"a": stats.uniform(), "n": stats.randint(0, 3), "metal": tg.Categorical(["=tin", "zinc"])}
    )
    c = designed(fragile, tmp_path, 12, inputs)
    np.testing.assert_array_equal(c.failed, c.x[:, 0] < 1 / 3)
    for word in "signal 11", "diverged", "curve_1 is nan", "SystemExit: 4":
        (number,) = (number for number, error in c.errors.items() if word in error)
        assert "solving" in (tmp_path / f"runs/{number:06}/log.txt").read_text()
    assert c.model.output_names == ("curve_0", "curve_1")
    assert set(pd.read_csv(tmp_path / "runs.csv").metal) == {"'=tin", "zinc"}


def test_a_small_first_design_may_fail_whole(tmp_path):
    calls = []

    def late(values):
        calls.append(values)
        return bowl(values) if len(calls) > 5 else None

    with ThreadPoolExecutor(1) as pool:
        c = tg.run(late, INPUTS, 9, folder=tmp_path, executor=pool, first=4, report=False)
    assert c.failed.tolist() == [True] * 5 + [False] * 4


def test_an_error_lets_the_runs_under_way_finish(tmp_path):
    def uneven(values):
        time.sleep(0.6 * (values["a"] > 0.5))
        return {"y": 1.0}

    with pytest.raises(ValueError, match="not 'absent'"):
        tg.run(uneven, INPUTS, 4, "minimum", tmp_path, output="absent", workers=4, first=4)
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 4


def test_a_broken_simulator_stops_early_and_is_tried_again(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)all failed.*KeyError: 'c'.*Traceback"):
        designed(lambda values: values["c"], tmp_path, 40)
    assert len(list(tmp_path.glob("runs/0*"))) < 14
    assert not designed(bowl, tmp_path, 14).failed.any()
    with pytest.raises(ValueError, match=r"No argument or template has \{b\}"):
        designed(tg.Command(["echo", "{a}"], outputs="y.json"), tmp_path)


@pytest.mark.slow
def test_a_folder_takes_one_campaign_of_the_same_inputs(tmp_path):
    errors = []

    def nested(values):
        try:
            designed(bowl, tmp_path)
        except FileExistsError as error:
            errors.append(str(error))
        return bowl(values)

    with ThreadPoolExecutor(1) as pool:
        designed(nested, tmp_path, executor=pool)
    assert set(errors) == {f"Another campaign is running in {tmp_path}."}
    designed(bowl, tmp_path, inputs=tg.Inputs({"b": stats.uniform(), "a": stats.uniform()}))
    with pytest.raises(ValueError, match="the input 'b' is different"):
        designed(bowl, tmp_path, inputs=tg.Inputs({"a": stats.uniform(), "b": stats.uniform(0, 2)}))
    (tmp_path / "campaign.json").unlink()
    with pytest.raises(FileExistsError, match="no campaign's own"):
        designed(bowl, tmp_path)


@pytest.mark.slow
def test_a_free_worker_does_not_wait_for_the_others(tmp_path):
    calls, release = [], threading.Event()

    def uneven(values):
        calls.append(values)
        if len(calls) == 1:
            assert release.wait(60)
        elif len(calls) == 9:
            release.set()
        return bowl(values)

    with ThreadPoolExecutor(2) as pool:
        c = tg.run(uneven, INPUTS, 9, "minimum", tmp_path, pool, first=6, report=False)
    assert not c.failed.any()


def test_given_runs_seed_it(tmp_path):
    path = study(tmp_path)
    (tmp_path / "old.csv").write_text("run,Y,n,a\n1,0.2,2,0.1\n2,,1,0.5\n3,2.7,3,0.9\n")
    (tmp_path / "study.toml").write_text(
        'runs = "old.csv"\n' + STUDY.replace("first = 12", "first = 15") % (FUNCTION, "")
    )
    assert main(["run", path]) == 1
    assert main(["run", path, "--skip-failed"]) == 0
    table = pd.read_csv(tmp_path / "study/runs.csv")
    assert (len(table), len(lines(tmp_path / "finished")), table.a[:3].tolist()) == (
        15,
        12,
        [0.1, 0.5, 0.9],
    )


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    calls = []

    def filling(values):
        calls.append(values)
        if len(calls) == 4:
            monkeypatch.setattr(_journal, "write_text", full)
        if len(calls) == 5:
            full()
        return bowl(values)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(OSError, match=r"No space|is full"):
            designed(filling, tmp_path, executor=pool)
        monkeypatch.undo()
        stored, before = len(list(tmp_path.glob("runs/*/result.json"))), len(calls)
        calls += [None] * 5
        assert not designed(filling, tmp_path, executor=pool).failed.any()
    assert (stored, len(calls) - 5 - before) == (4, 4)


def test_a_lost_worker_costs_only_its_own_unfinished_run(tmp_path):
    def mortal(values):
        with (tmp_path / "calls").open("a") as file:
            print(values["a"], file=file)
        if len(lines(tmp_path / "calls")) in (3, 6):
            os.kill(
                os.getppid() if len(lines(tmp_path / "calls")) == 3 else os.getpid(), signal.SIGKILL
            )
        return bowl(values)

    assert not designed(mortal, tmp_path / "study", workers=1).failed.any()
    assert len(lines(tmp_path / "calls")) == 9


@pytest.mark.slow
@pytest.mark.parametrize("simulator", [FUNCTION, PROGRAM], ids=["function", "program"])
def test_kill_9_at_any_moment(simulator, tmp_path):
    path, rng = study(tmp_path, simulator, seconds=0.3), np.random.default_rng(0)
    for count in 1, 4, 7, 10:
        process = subprocess.Popen([*CLI, "run", path], start_new_session=True)
        wait_for(lambda count=count: len(lines(tmp_path / "started")) >= count)
        time.sleep(rng.uniform(0, 0.35))
        (os.killpg if count % 2 else os.kill)(process.pid, signal.SIGKILL)
        process.wait()
    assert main(["run", path]) == 0
    assert_complete(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("simulator", [FUNCTION, PROGRAM], ids=["function", "program"])
def test_ctrl_c_ends_the_solvers(simulator, tmp_path):
    process = subprocess.Popen(
        [*CLI, "run", study(tmp_path, simulator, seconds=100)], start_new_session=True
    )
    wait_for(lambda: len(lines(tmp_path / "started")) == 2)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(20) == 130
    assert not any(os.path.exists(f"/proc/{pid}") for pid in lines(tmp_path / "started"))
    assert main(["run", study(tmp_path, simulator)]) == 0
    assert_complete(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "module"), [("mpi", "mpi4py"), ("dask", "distributed")])
def test_other_executors(kind, module, tmp_path):
    pytest.importorskip(module)
    command = [*CLI, "run", path := study(tmp_path, workers=f'kind = "{kind}"')]
    if kind == "mpi":
        launcher = os.path.join(os.path.dirname(sys.executable), "mpiexec")
        if not os.path.exists(launcher):
            pytest.skip("needs mpiexec")
        command = [launcher, "-n", "3", sys.executable, "-P", "-m", "mpi4py.futures"]
        command += [os.path.join(os.path.dirname(sys.executable), "tagi-cy"), "run", path]
    subprocess.run(command, check=True, timeout=200)
    assert_complete(tmp_path)
    assert len(set(lines(tmp_path / "started"))) <= 2


@pytest.mark.slow
def test_a_um_bridge_model(tmp_path):
    umbridge = pytest.importorskip("umbridge")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = f"""
import functools, umbridge
from aiohttp import web
class Sum(umbridge.Model):
    get_input_sizes = lambda self, config: [2]
    get_output_sizes = lambda self, config: [1]
    supports_evaluate = lambda self: True
    __call__ = lambda self, inputs, config: [[sum(inputs[0])]]
web.run_app = functools.partial(web.run_app, host="127.0.0.1")
umbridge.serve_models([Sum("forward")], {port})
"""
    with subprocess.Popen([sys.executable, "-c", server]) as process:
        try:
            wait_for(lambda: is_listening(port))
            remote = umbridge.HTTPModel(f"http://127.0.0.1:{port}", "forward")
            c = designed(lambda values: remote([[values["a"], values["b"]]])[0][0], tmp_path)
        finally:
            process.kill()
    np.testing.assert_allclose(c.y, c.x.sum(axis=1))


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_design_from_an_inputs_file(tmp_path, capsys):
    (tmp_path / "loads.csv").write_text("day,load\nMon,1.5\nTue,2.5\n")
    (path := tmp_path / "in.toml").write_text(
        '[inputs]\nload = { samples = "loads.csv", column = "load" }\nmesh = "fine"\n'
        'n = { distribution = "binom", n = 3, p = 0.5 }\n',
        "utf-16",
    )
    assert main(["design", str(path), "-n", "8", "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert sorted(row["n"] for row in rows) == [0, 1, 1, 1, 2, 2, 2, 3]
    assert all(1.5 <= row["load"] <= 2.5 and row["mesh"] == "fine" for row in rows)


@pytest.mark.slow
def test_the_demo(tmp_path):
    assert main(["demo", "campaign", "-o", str(tmp_path)]) == 0
    assert tg.load(tmp_path / "switch/model.tagi").cross_validation.q2 > 0.95
    assert "Failed runs" in (tmp_path / "switch/report.html").read_text()
