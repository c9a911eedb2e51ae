import csv
import gzip
import io
import json
import math
import random

import openpyxl
import pandas as pd
import pytest

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data.tables import reading
from lm_eval_uspace.data.tables.reading import read_table
from lm_eval_uspace.data.tables.table import ColumnSpec

COLUMNS = ColumnSpec([("a", "first"), ("b",)], {})


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        path = tmp_path / "table.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, COLUMNS, encoding)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n007,NA\n1/2,1.50\n",
        "\ufeffA;B\r\n007;NA\r\n1/2;1.50",
        "a\tb\r007\tNA\r1/2\t1.50\r",
        ' a , b \n007, "NA"\n1/2, 1.50\n',
        'Results, "final\n\nsep=;\na;b;;\n007;NA;;\n;;;\n\n1/2;1.50\n',
        ",a,b\n0,007,NA\n1,1/2,1.50\n",
        "a,b\n007,NA\n\ufeffa,b\n1/2,1.50\n",
        '{"a": "007", "b": "NA"}\n\n{"B": 1.50, "A ": "1/2"}\n',
        '```jsonl\n# Two rows\n{"a": "007", "b": "NA"}\n{"a": "1/2", "b": 1.50}\n```\n',
        '[\n {"a": "007",\n  "b": "NA"},\n {"a": "1/2", "b": 1.50}\n]\n',
    ],
)
def test_every_way_of_saving_gives_the_text_as_typed(read, content):
    table = read(content)
    assert table.columns == ["a", "b"]
    assert [row.values for row in table.rows] == [
        {"a": "007", "b": "NA"},
        {"a": "1/2", "b": "1.50"},
    ]


def test_rows_know_the_line_where_they_start(read):
    assert [row.line for row in read('title\na,b\n1,"x\ny"\n\n2,z\n').rows] == [3, 6]
    assert [row.line for row in read('\n{"a": 1, "b": 1}\r\n\r\n{"a": 2}').rows] == [2, 4]


def test_what_is_missing_is_empty_text(read):
    assert read("a,b\n1\n").rows[0].values == {"a": "1", "b": ""}
    rows = read('{"a": null, "c": true}\n{"b": [1.0, "x"]}').rows
    assert rows[0].values == {"a": "", "b": "", "c": "true"}
    assert rows[1].values == {"a": "", "b": ["1.0", "x"], "c": ""}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("title\nx;b\n1;2\n", r"no column named 'a' or 'first'.*\['x', 'b'\]"),
        ("a,b,A\n1,2,3\n", "line 1: two columns are named 'a'"),
        ('{"a": 1, "b": 2, "a": 3}', "line 1: two columns are named 'a'"),
        ("a,b\n1,2\nx, y,3\n", "line 3: '3' is beyond the last"),
        ('a,b\n1,"open\n2,x\n', "line 2: a value opens with a quotation mark"),
        ('{"a": 1, "b": 2}\n{"a": 1,\n', "line 2: this is not valid JSON"),
        ('{"a": 1, "b": 2}\n[1]\n', "line 2: a row must be an object"),
        (b"a,b\n1,\x81\n", "line 2: the byte 0x81 is not valid in UTF-8"),
        (b"a,b\n1,\0", "it is not text"),
        (b"\xd0\xcf\x11\xe0\0\0 an old workbook", "Save it as"),
        (b"PK\3\4 half a workbook", "Cannot read"),
        (b"PAR1 half a table", "Cannot read"),
        pytest.param(gzip.compress(b"a,b\n1,2\n")[:-6], "Cannot read", id="cut-gzip"),
        ('[{"a": 1, "b": 2},\n', "does not end with"),
        pytest.param("a,b\n1," + "x" * 1_000_001, "line 2: a value is over", id="long-csv"),
        pytest.param(json.dumps({"a": "x" * 1_000_001}), "line 1: a value is over", id="long-json"),
        pytest.param('{"a":' + "[" * 100_000, "not valid JSON", id="deep-json"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(UspaceError, match=message):
        read(content)


def test_a_missing_or_huge_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(UspaceError, match="Cannot read"):
        read_table(tmp_path / "absent.csv", COLUMNS)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 5)
    with pytest.raises(UspaceError, match="over the limit"):
        read("a,b\n1,2\n")


def saved(frame, form):
    """The bytes that pandas writes."""
    file = io.BytesIO()
    getattr(frame, f"to_{form}")(file)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["B4"].number_format = "0%"
    book.save(file)
    return file.getvalue()


TEXTS = {"a": ["007", "Où est-ce?", "\\frac{~^}{|_|}"], "b": ["NA", "“Emma” – 5 €", "x\ny"]}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("form", ["excel", "parquet", "json", "utf-8", "utf-16", "cp1252"])
def test_every_format_and_encoding_gives_the_same_rows(read, form, compress):
    frame = pd.DataFrame(TEXTS)
    content = saved(frame, form) if form.isalpha() else frame.to_csv().encode(form)
    table = read(compress(content), form if form == "cp1252" else None)
    assert [row.values for row in table.rows] == frame.to_dict("records")


def test_utf_8_is_never_taken_for_another_encoding(read):
    generator = random.Random(0)
    for _ in range(300):
        text = "x" + "".join(generator.choices("éÃ©Â¿ů日∑🙂$^{}~Ω½ a", k=generator.randint(1, 30)))
        assert read(f"a,b\n{text},charset=cp1252").rows[0].values["a"] == text


def test_a_workbook_reads_as_it_is_shown(read):
    rows = [["Title"], [], ["a", "b"], [True, 0.5], [12, 0.125], [None, None], ["x", None]]
    table = read(workbook(notes=[["Read me"]], data=rows))
    read_rows = [(row.line, *row.values.values()) for row in table.rows]
    assert read_rows == [(4, "TRUE", "50%"), (5, "12", "0.125"), (7, "x", "")]
    assert table.numbers("b")[:2] == [0.5, 0.125]
    with pytest.raises(UspaceError, match="2 sheets hold a table"):
        read(workbook(first=rows, second=rows))


@pytest.mark.parametrize("form", ["excel", "parquet", "csv"])
def test_the_limit_holds_after_decompression(read, monkeypatch, form):
    content = saved(pd.DataFrame({"a": ["x" * 9000] * 50, "b": 1}), form)
    content = gzip.compress(content) if form == "csv" else content
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 100_000)
    assert len(content) < 100_000
    with pytest.raises(UspaceError, match="over the limit"):
        read(content)


def test_a_bare_na_is_missing_only_where_all_text_is_quoted(read):
    as_r_saves = '"","a","b"\n"1","NA",NA\n"2",NA,1.5e-3\n"3","say ""NA"", NA",TRUE\n'
    rows = [list(row.values.values()) for row in read(as_r_saves).rows]
    assert rows == [["NA", ""], ["", "1.5e-3"], ['say "NA", NA', "TRUE"]]
    assert read('"a","b"\nSodium,NA\n').rows[0].values["b"] == "NA"


def test_a_long_value_is_read_and_the_csv_module_is_left_as_it_was(read):
    before = csv.field_size_limit()
    assert len(read("a,b\n1," + "x" * 500_000).rows[0].values["b"]) == 500_000
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\n1.234,x\n-2e3,x\n inf ,x", [1.234, -2000, math.inf]),
        ("a;b\n0,5;x\n1,234;x\n1.234,5;x\n1,5E-3;x", [0.5, 1.234, 1234.5, 0.0015]),
        ('a,b\n"1,234",x\n2.5,x\n"1,234,567",x', [1234, 2.5, 1234567]),
        ("a;b\n1,234;0,5", [1.234]),
        ("a;b\n1.234;0.5", [1.234]),
        ("a;b\n1\u202f234;x\n\u22122,5;x\n50 %;x", [1234, -2.5, 0.5]),
        ('{"a": 1.234, "b": "0,5"}', [1.234]),
    ],
)
def test_numbers_follow_the_mark_that_the_file_proves(read, content, expected):
    assert read(content).numbers("a") == expected


def test_missing_numbers_are_nan(read):
    values = read("a,b\n,x\nNA,x\nnan,x\n#N/A,x\n1,x").numbers("a")
    assert [math.isnan(value) for value in values] == [True, True, True, True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n12,x\n"1,234",0.5', "line 3: '1,234' in 'a' could be 1234 or a decimal"),
        ("a;b\n1.234;x\n987;x", "line 2: '1.234' in 'a' could be"),
        ("a\tb\n1.234\t0,5", "line 2: '1.234' in 'a' could be"),
        ("a;b\n0,5;x\n0.5;x", "line 3: '0.5' in 'a' is not a number"),
        ("a,b\n1_000,x", "'1_000' in 'a' is not a number"),
        ("a,b\n-,x", "'-' in 'a' is not a number"),
        ('{"a": [1], "b": 1}', "is not a number"),
    ],
)
def test_an_ambiguous_or_bad_number_is_refused(read, content, message):
    with pytest.raises(UspaceError, match=message):
        read(content).numbers("a")


def test_truth_values_are_read_in_their_usual_spellings(read):
    table = read("a;b\n1;x\n0.0;x\n1,0;x\nTRUE;x\n no ;x\n;x\nNA;2")
    assert table.booleans("a") == [True, False, True, True, False, None, None]
    for value in ("2", "0.5", "10", "maybe"):
        with pytest.raises(UspaceError, match=f"line 2: '{value}' in 'a' is neither"):
            read(f"a,b\n{value},x").booleans("a")


def test_random_cells_come_back_from_the_standard_writers(read):
    generator = random.Random(0)
    for _ in range(150):
        rows = [
            ["x" + "".join(generator.choices(",;\t|\"' \n0.é\u2028{[", k=6)) for _ in "ab"]
            for _ in range(generator.randint(1, 4))
        ]
        expected = [dict(zip("ab", row, strict=True)) for row in rows]
        saved = io.StringIO()
        csv.writer(saved, delimiter=generator.choice(",;\t")).writerows([["A", "b"], *rows])
        as_json = "\n".join(json.dumps(row, ensure_ascii=False) for row in expected)
        for content in (saved.getvalue(), as_json):
            assert [row.values for row in read(content).rows] == expected


def test_random_numbers_come_back_with_either_decimal_mark(read):
    generator = random.Random(1)
    values = [generator.gauss(0, 1) * 10 ** generator.randint(-9, 9) for _ in range(300)]
    content = "a;b\n" + "".join(f"{value!r};x\n" for value in values)
    assert read(content).numbers("a") == values
    assert read(content.replace(".", ",")).numbers("a") == values


def test_random_damage_gives_a_table_or_a_message(read):
    generator = random.Random(2)
    outcomes = set()
    for _ in range(400):
        content = list(generator.choice(['a,b\n"1",2\n3,4\n', '[{"a": [1], "b": {"c": null}}]']))
        for _ in range(2):
            content[generator.randrange(len(content))] = generator.choice('",;\n{}[]\\1 ')
        try:
            table = read("".join(content))
            assert all(set(row.values) == set(table.columns) for row in table.rows)
            outcomes.add("table")
        except UspaceError as error:
            assert "table.txt" in str(error)
            outcomes.add("message")
    assert outcomes == {"table", "message"}
