import csv
import io
from datetime import date

import numpy as np
import openpyxl
import pytest

from fedad.data import table_files
from fedad.data.feature_columns import read_features
from fedad.data.tables import read_table
from fedad.errors import DataError

CLEAN = "subject,label,age\n007,CN,71.5\n012,AD,80\n"


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (CLEAN, [2, 3]),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3]),
        (CLEAN.replace(",", "\t"), [2, 3]),
        ("subject;label;age\n007;CN;71,5\n012;AD;80", [2, 3]),
        ("sep=;\nsubject;label;age;;\n007;CN;71,5;;\n012;AD;80;;\n", [3, 4]),
        ("Scans, by subject, 2024,,\n\n" + CLEAN, [4, 5]),
        ("subject,label,age\n\n007,CN,71.5\n,,\n012,AD,80\n\n", [3, 5]),
        (' Subject , "LABEL" ,Age\n 007 , "CN" ,71.5\u00a0\n012,AD\u200b,80\n', [2, 3]),
        ("subject,label,age\n007,CN,71.5\nsubject,label,age\n012,AD,80\n", [2, 4]),
        ('subject,label,age\n007,CN,"71,5"\n012,AD,8e1\n', [2, 3]),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(write, text, rows):
    table = read_table(write("t.csv", text), ["subject", "label"])
    assert table["subject"].to_dict() == dict(zip(rows, ["007", "012"], strict=True))
    assert table["label"].tolist() == ["CN", "AD"]
    ages, problems = table.numbers(table.values("age"))
    assert (ages.tolist(), problems) == ([71.5, 80], [])


def test_random_cells_survive_any_separator_title_and_gaps(write):
    rng = np.random.default_rng(0)
    pieces = [*'ab1,;"|é', '" ,', '" ;']
    for _ in range(60):
        body = [[f"x{''.join(rng.choice(pieces, 4))}x" for _ in range(3)] for _ in range(4)]
        above = [["A title, with; marks"], []][: rng.integers(3)]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=str(rng.choice(list(",;\t"))), lineterminator="\n")
        writer.writerows([*above, ["a", "b", "c"], *body, []])
        table = read_table(write("t.csv", text.getvalue()), ["a", "b"])
        assert table["c"].to_dict() == {len(above) + 2 + i: row[2] for i, row in enumerate(body)}


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("scans")
    for row in ([], [None, "Study"], [None, "subject", "asf", "day"]):
        sheet.append(row)
    sheet.append([None, 7, 1.306, date(2020, 2, 1)])
    sheet.append([None, "008", 2, None])
    book.save(path := tmp_path / "t.xlsx")
    table = read_table(path, ["subject"])
    assert table["subject"].to_dict() == {4: "7", 5: "008"}
    assert table.numbers(table["asf"])[0].tolist() == [1.306, 2]
    assert table.dates(table["day"])[0][4].date() == date(2020, 2, 1)

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(DataError, match=r"several sheets \(scans, scans Copy\)"):
        read_table(path, ["subject"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,x\n1,1.306\n", [1.306]),
        ("a;x\n1;1,306\n", [1.306]),
        ("a;x\n1;1.306\n", [1.306]),
        ("a;x\n0,7;1.344\n", [1344]),
        ('a,x\n0.7,"1,344"\n', [1344]),
        ("a;x\n1;1.234,5\n1;2.000\n", [1234.5, 2000]),
        ("a,x\n1,\u22122\n1,1 234\n", [-2, 1234]),
    ],
)
def test_the_table_shows_which_mark_is_decimal(write, text, expected):
    table = read_table(write("t.csv", text), ["a", "x"])
    numbers, problems = table.numbers(table["x"])
    assert (numbers.tolist(), problems) == (expected, [])


def test_a_number_that_nothing_settles_is_a_problem(write):
    table = read_table(write("t.csv", 'a,x\n1,"1,344"\n1,1e999\n'), ["x"])
    [(_, doubt), (_, huge)] = table.numbers(table["x"])[1]
    assert "may be 1.344 or 1344" in doubt
    assert "not a number" in huge


@pytest.mark.parametrize(
    "days",
    [
        ["2015-03-04", "2015-03-20 10:30:00"],
        ["3/4/2015", "3/20/2015"],
        ["04.03.2015", "20.03.2015"],
        ["04-Mar-15", "March 20, 2015"],
    ],
)
def test_dates_are_read_in_any_order_that_their_column_proves(write, days):
    table = read_table(write("t.csv", [["day"], *zip(days)]), ["day"])
    found, problems = table.dates(table["day"])
    assert (found.dt.date.tolist(), problems) == ([date(2015, 3, 4), date(2015, 3, 20)], [])


def test_dates_in_an_unknown_order_are_not_guessed(write):
    table = read_table(write("t.csv", "day\n3/4/2015\n5/5/2015\nsoon\n"), ["day"])
    problems = dict(table.dates(table["day"])[1])
    assert set(problems) == {2, 4}
    assert "unknown order" in problems[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "no rows"),
        ("t.csv", b"a,b\n", "no rows"),
        ("t.csv", "a,b\n1,Zürich\n".encode("cp1252"), "not UTF-8"),
        ("t.csv", b"a,b\n1,2\n3,4,5\n", "row 3: has more cells"),
        ("t.csv", b'a,b\n1,"2\n3,4\n', "row 2: check its quotes"),
        ("t.csv", b"a,b,b\n1,2,3\n", "2 different columns named 'b'"),
        ("t.csv", b"a,bb\n1,2\n", "Did you mean 'bb'"),
        ("t.xlsx", b"a,b\n1,2\n", "not a readable workbook"),
    ],
)
def test_a_broken_table_is_refused_with_the_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_table(path, ["a", "b"])["b"]


def test_an_oversized_table_is_refused_unread(write, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_BYTES", 10)
    with pytest.raises(DataError, match="larger than the limit"):
        read_table(write("t.csv", CLEAN), ["subject"])


def test_features_are_numbers_or_categories(write):
    path = write("t.csv", "age,sex,apoe4\n70,f,1.0\nn/a,F ,1\n-4.0,NA,2\n")
    names = ["age", "sex", "apoe4"]
    features, problems = read_features(read_table(path, names), names, ["APOE4"], [-4])
    assert problems == []
    assert features.astype(object).fillna("?").to_dict("list") == {
        "age": [70, "?", "?"],
        "sex": ["F", "F", "?"],
        "apoe4": ["1", "1", "2"],
    }


def test_a_trained_models_types_are_not_inferred_again(write):
    table = read_table(write("t.csv", "age\nold\n"), ["age"])
    assert read_features(table, ["age"], infer=False)[1] == [
        (2, "age is 'old', which is not a number")
    ]


def remarks(write, texts, first=False):
    header = "subject,remark,label,age" if first else "subject,label,age,remark"
    cells = [(f"Q{i}", ("CN", "AD")[i % 2], str(60 + i % 17), texts.get(i, "")) for i in range(20)]
    lines = [",".join((a, d, b, c) if first else (a, b, c, d)) for a, b, c, d in cells]
    return read_table(write("t.csv", "\n".join([header, *lines])), ["subject", "label"])


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(("opens", "closes"), [(5, 15), (5, 6), (0, 19)])
def test_stray_quotes_never_swallow_rows(write, opens, closes, first):
    with pytest.raises(DataError, match=f"row {opens + 2} opens a quote that row {closes + 2} clo"):
        remarks(write, {opens: '"5 inch', closes: 'scar 3"'}, first)


def test_both_rows_are_named_when_the_quotes_are_not_valid_csv(write):
    with pytest.raises(DataError, match="row 7: check its quotes, and those of row 17"):
        remarks(write, {5: '"5 inch', 15: 'a 3" scar'})


def test_stray_quotes_never_join_cells(write):
    with pytest.raises(DataError, match="row 3 has quotes that join several cells"):
        read_table(write("t.csv", 'a,b,c,d\n1,x,2,y\n2,"5 inch,3,scar 3"\n'), ["a"])


@pytest.mark.parametrize("first", [False, True])
def test_a_remark_may_have_several_lines(write, first):
    text = "fell, twice\nsaw GP, nurse, physio, OT\n\nwell"
    table = remarks(write, {3: f'"{text}"', 8: 'scar 3"'}, first)
    assert len(table.rows) == 20
    assert table.raw("remark")[3] == text


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([["71,5", "1.344"], ["72,5", "1.345"]], [1344, 1345]),
        ([["71,5", 1.344], ["72,5", "1.345"], [70.5, 0.25]], [1.344, 1345, 0.25]),
        ([["71.5", "1,344"], [72, 1500]], [1344, 1500]),
        ([[71.5, "1.344"]], [1.344]),
    ],
)
def test_a_workbooks_text_cells_follow_its_other_text_cells(tmp_path, rows, expected):
    book = openpyxl.Workbook()
    for row in [["age", "volume"], *rows]:
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    features, problems = read_features(read_table(path, ["volume"]), ["volume"])
    assert (features["volume"].tolist(), problems) == (expected, [])


def test_decimal_commas_count_in_a_comma_separated_file_too(write):
    table = read_table(write("t.csv", 'age,volume\n"71,5",1.344\n'), ["volume"])
    assert read_features(table, ["volume"])[0]["volume"].tolist() == [1344]


def test_the_shortcut_for_plain_numbers_changes_no_value(write):
    rng = np.random.default_rng(0)
    pieces = ["", "NA", "-4", "-4.0", "1.344", "0.5", "+2", "1e3", "1e999", ".", "-", "1-2", "7."]
    pieces += ["1,344", "0,5", "1,2,3"]
    for _ in range(300):
        rows = [["id", "x"], *([rng.choice(["a", "7,5"]), x] for x in rng.choice(pieces, 2))]
        table = read_table(write("t.csv", rows), ["x"])
        numbers, problems = table.numbers(table.values("x", [-4]))
        if (plain := table.plain_numbers("x", [-4])) is not None:
            assert not problems
            np.testing.assert_array_equal(plain, numbers)


def test_a_value_beyond_an_assays_range_is_its_limit(write):
    table, notes = read_table(write("t.csv", "crp,band\n<0.5,<65\n3,>65\n> 90,<65\n"), ["crp"]), []
    features, problems = read_features(table, ["crp", "band"], notes=notes)
    assert (features["crp"].tolist(), problems) == ([0.5, 3, 90], [])
    assert features["band"].tolist() == ["<65", ">65", "<65"]
    assert notes == ["Values of crp that are read as their limit (<0.5, > 90): 2."]
