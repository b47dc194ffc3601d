"""Tables as people save them."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tagi_cy.cli.labels import input_columns
from tagi_cy.cli.numbers import read_numbers
from tagi_cy.cli.tables import find, read_table, side_by_side

VALUES = [[1.5, 1200.25, -0.003], [2.0, 30.5, 4.0], [0.125, 7.0, 5.5]]
CLEAN = "flow rate,b,y\n1.5,1200.25,-0.003\n2,30.5,4\n0.125,7,5.5\n"
SEMICOLONS = CLEAN.replace(",", ";")


def with_column(name, *cells):
    return "".join(
        f"{c},{line}\n" for c, line in zip((name, *cells), CLEAN.splitlines(), strict=True)
    )


SAME = {
    "clean": CLEAN,
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and thousands": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "aligned": "  flow rate        b       y\n  1.5   1200.25  -3D-3\n  2  30.5  4\n  .125  7  5.5",
    "savetxt": "# flow_rate b y\n" + CLEAN.partition("\n")[2].replace(",", " "),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "titles": "Pump study, of y\nexported,2024,3,1\n\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "a note below": CLEAN + "\nChecked by hand\n",
    "spaces and case": CLEAN.replace("flow rate,b,y", " Flow  Rate , B, Y ").replace(",3", ", 3"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "labels": with_column("name", "r1", "r2", '"r, 3"'),
    "run numbers": with_column("Run ID", 101, 102, 107),
    "pandas' index": with_column("", 0, 1, 2),
    "dates": with_column("when", "01.02.2024", "01.02.2024", "2024-03-01 10:00"),
    "job numbers out of order": with_column("%eval_id", 2, 1, 3),
    "run order": with_column("RunOrder", 3, 1, 2),
    "comments": '% Model,pump\n% Date,"Jan 4, 10:15"\n% '
    + CLEAN.replace("\n2,", "\n# 9,9,9,9\n2,")
    + "# end\n",
    "units": CLEAN.replace("y\n", "y\nm3/s,-,1/s\n"),
    "R's row names": '"flow_rate" "b" "y"\n"1" 1.5 1200.25 -0.003\n"2" 2 30.5 4\n"3" 0.125 7 5.5\n',
    "a true minus": CLEAN.replace("-", "−"),
}
REFUSED = {
    "": "is empty",
    "a,b,y\n": "no rows",
    "a,b,z\n1,2,3\n": "no column 'y'; it has 'a', 'b', 'z'",
    "1,2,3\n4,5,6\n": "no column 'y'",
    "a,y,y\n1,2,3\n": "more than one column",
    "a;y\n1,234;5\n2;6\n": r"line 2, column 'a': '1,234' could have",
    "a;y\n1.234;5\n2;6\n": "'1.234' could have",
    "a;y\n1,5;5\n2.5;6\n": "line 3, column 'a': '2.5' is not a number with a decimal comma",
    "a,y\n1,5,2,5\n3,5,4,5\n": "line 2: its cells do not line up",
    "a  b  y\n1  2  3\n4     6\n7  8  9\n": "line 3: its cells do not line up",
    "a,b,y\n1,2,3\n4,,6\n": "line 3, column 'b': the value is missing",
    "a,b,y\n1,2,3\n4,5\n": "line 3, column 'y': the value is missing",
    "a,b,y\n1,2,3\n4,5,6\n7,eight,9\n": "line 4, column 'b': 'eight' is not a number",
    "a,b,y\n1,2%,3\n4,5%,6\n": "'2%' is not a number",
    "a,b,y\n1,1_0,3\n4,5,6\n": "'1_0' is not a number",
    "a,b,y\nm,2,kg\n1,2,3\n3,4,5\n": "line 2, column 'a': 'm' is not a number",
    "a,b,y\n1,5 kg/m3,3\n4,6 kg/m3,6\n": "line 2, column 'b': '5 kg/m3' is not a number",
    "a,b,y\n1,1/2,3\n4,1/3,6\n": "'1/2' is not a number",
    "a,b,y\n1,[0.5],3\n4,np.float64(2.5),6\n": r"'\[0.5\]' is not a number",
    "ID,a,y\n52,1.5,3\n30,2.5,6\n80,1,2\n": "'ID' has whole numbers under such a name",
    "date,a,y\n20240105,1.5,3\n20240105,2.5,6\n": "'date' has whole numbers",
    "X,a,y\n" + "".join(f"{k},0.5,{k * k}\n" for k in [3, 1, 2, *range(5, 13)]): "counts the rows",
    "a,y\n1,2\n2,5\na,y\n3,4\n": "line 4",
    "run,a,y\nA,1,2\nB,2,5\nTotal,3,7\n": "'Total' looks like a summary",
    "a,y\n1,2\n2,5\n4,1\n3,3\n10,11\n": "the sum of the other rows",
    "k,a,y\n" + "".join(f"{k},0.5,{k * k}\n" for k in range(12)): "counts the rows",
}


def read(path, sheet=None, decimal=None, encoding="utf-8-sig"):
    table = read_table(path, ["y"], sheet, encoding)
    target = [find("y", table.names, path)]
    return read_numbers(table, input_columns(table, target) + target, decimal)


@pytest.mark.parametrize("name", SAME)
def test_a_table_reads_like_the_clean_one(name, tmp_path):
    (path := tmp_path / "runs.csv").write_bytes(SAME[name].encode())
    np.testing.assert_array_equal(read(path), VALUES)
    assert read_table(path, ["flow rate"], None, "utf-8-sig").cells.shape[0] == 3


@pytest.mark.parametrize("text", REFUSED)
def test_an_ambiguous_or_broken_table_is_refused_with_the_cause(text, tmp_path):
    (path := tmp_path / "runs.csv").write_text(text)
    with pytest.raises(ValueError, match=REFUSED[text]):
        read(path)


def test_options_settle_what_the_file_leaves_open(tmp_path):
    (path := tmp_path / "runs.csv").write_text("µ;y\n1,234;5\n", "cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        read(path)
    assert [read(path, None, mark, "cp1252")[0, 0] for mark in ("comma", "point")] == [1.234, 1234]


def test_one_column_with_decimal_commas(tmp_path):
    (path := tmp_path / "new.csv").write_text("a\n1,5\n2,25\n")
    assert read_numbers(read_table(path, ["a"], None, "utf-8"), [0], None).tolist() == [
        [1.5],
        [2.25],
    ]


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "runs.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Runs")
    for row in ["A title"], [], [None, "day", "flow rate", "b", "Y"]:
        sheet.append(row)
    for a, b, y in VALUES:
        sheet.append([None, datetime.date(2024, 1, 2), a, str(b), y])
    book.save(path)
    np.testing.assert_array_equal(read(path), VALUES)
    book.copy_worksheet(sheet)["C5"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(ValueError, match="Choose one with --sheet"):
        read(path)
    np.testing.assert_array_equal(read(path, "runs"), VALUES)
    with pytest.raises(ValueError, match="row 5, column 'flow rate': the value is missing"):
        read(path, "Runs Copy")
    path.write_text(CLEAN)
    with pytest.raises(ValueError, match="not an xlsx workbook"):
        read(path)


@pytest.mark.parametrize("name", ["I_d", "NO", "datum"])
def test_an_input_is_not_dropped_for_its_name(name, tmp_path):
    cells = (1.5, 0.5, 2.5) if name == "datum" else (51, 30, 133)
    (path := tmp_path / "runs.csv").write_text(with_column(name, *cells))
    assert read(path)[:, 0].tolist() == list(cells)


def test_byte_order_marks_parquet_and_columns_by_number(tmp_path):
    (path := tmp_path / "runs.txt").write_text(CLEAN, "utf-16")
    np.testing.assert_array_equal(read(path), VALUES)
    frame = pd.DataFrame(VALUES, columns=["a", "b", "y"]).assign(day=pd.Timestamp("2024-01-05"))
    frame.to_parquet(parquet := tmp_path / "runs.parquet")
    np.testing.assert_array_equal(read(parquet), VALUES)
    np.savetxt(path, [[3, 1, 7], *VALUES], "%g")
    table = read_table(path, ["3"], None, "utf-8")
    assert (table.names, len(table.cells)) == (["1", "2", "3"], 4)
    (other := tmp_path / "more.txt").write_text("5\n6\n\n7\nx\n")
    both = side_by_side(table, read_table(other, [], None, "utf-8", first_number=4))
    with pytest.raises(ValueError, match=r"more.txt, line 5, column '4': 'x'"):
        read_numbers(both, [0, 3], None)


def test_what_a_workbook_hides(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "runs.xlsx"
    book.active.append(["a", "span", "y"])
    for hours in 6, 36:
        book.active.append([1.5, datetime.timedelta(hours=hours), hours])
    book.active.row_dimensions[2].hidden = True
    book.save(path)
    assert read(path)[:, 1].tolist() == [0.25, 1.5]
    assert "1 hidden rows" in read_table(path, ["y"], None, "utf-8").notes[0]
    book.active.append(["=A3+1", "=B3", "=C3"])
    book.save(path)
    with pytest.raises(ValueError, match="as in A4, have no stored results"):
        read(path)
