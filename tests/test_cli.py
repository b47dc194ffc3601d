import numpy as np

from tagi_cy.cli import main


def test_the_demo_ranks_the_rules_and_draws_the_pictures(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.lstrip().startswith("0.")]
    table = np.loadtxt(rows)
    np.testing.assert_array_equal(table[:, 0], [0.05, 0.10, 0.25, 0.50])
    linear, mixture, exact = table[:, 4:].T
    assert np.all(exact < 2)
    assert linear[-1] > mixture[-1] > 3 * exact[-1]
    for name in "unit", "linear", "lambda", "exact":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_mistake_is_one_line_and_a_failure(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", "--output", str(tmp_path / "file")]) == 1
    assert capsys.readouterr().err.count("\n") == 1
