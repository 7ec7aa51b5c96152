"""A table gives the same rows however it was saved, or else a message that names the cause."""

import datetime
import decimal
import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tsa_jax.core.errors import UserError
from tsa_jax.data.tables.encoding import Encoding
from tsa_jax.data.tables.table import read_table

CLEAN = """shop,day,price,weather,sales
007,2024-01-13,1234.5,sun,10.5
NZ,2024-01-02,-2.25,rain,3
007,2024-02-01,,rain,12
NZ,2024-03-25,8,sun,4.5
7,2024-01-05,1.5,sun,7
7,2024-01-06,2.5,snow,8
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, text, encoding="utf-8", **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode(encoding))
    return read_table(path, options.pop("task", "shop"), options.pop("target", "sales"), **options)


def dated(pattern):
    frame = pd.DataFrame([line.split(",") for line in CLEAN.splitlines()])
    frame.iloc[1:, 1] = pd.to_datetime(frame.iloc[1:, 1]).dt.strftime(pattern)
    return frame.to_csv(index=False, header=False)


def test_the_clean_table(tmp_path):
    table = read(tmp_path, CLEAN)
    assert table.tasks == ["007", "7", "NZ"]
    assert table.types == {"day": "date", "price": "number", "weather": "category"}
    np.testing.assert_equal(table.target, [10.5, 12, 7, 8, 3, 4.5])
    np.testing.assert_equal(table.values["price"], [1234.5, np.nan, 1.5, 2.5, -2.25, 8])
    assert table.values["day"][0] == 19735  # 13 January 2024, in days since 1970.


SAVED = {
    "semicolons and decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234,5", "1.234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "title": 'Sales by shop, "final\n\n' + CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "separator line": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("NZ,2024-03", "\n,,,,\nNZ,2024-03") + ",,,,\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "letter case": CLEAN.replace("shop,", "Shop,").replace("rain,3", "RAIN,3"),
    "total": CLEAN + "Total,,1244.25,,45\n",
    "missing as a word": CLEAN.replace(",,rain", ",N/A,rain"),
    "accountant's minus": CLEAN.replace("-2.25", "(2.25)"),
    "currency": CLEAN.replace("-2.25", "-$2.25").replace("1234.5", "$1234.5"),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "month names": dated("%d %b %Y"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_saved_another_way_is_the_same(tmp_path, way):
    assert read(tmp_path, SAVED[way]).fingerprint() == read(tmp_path, CLEAN).fingerprint()


def test_a_data_frame_and_parquet_are_the_same_as_text(tmp_path):
    expected = read(tmp_path, CLEAN).fingerprint()
    options = {"keep_default_na": False, "na_values": [""], "parse_dates": ["day"]}
    frame = pd.read_csv(tmp_path / "table.csv", dtype={"shop": str}, **options)
    frame.to_parquet(tmp_path / "table.parquet")
    for source in (frame, frame.set_index("shop").iloc[:, ::-1], tmp_path / "table.parquet"):
        assert read_table(source, "shop", "sales").fingerprint() == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"target": "sale"}, r"no column 'sale' \(--target_column\). Did you mean 'sales'"),
        (CLEAN, {"ignore_columns": ["wether"]}, "Did you mean 'weather'"),
        ("Title\n\n" + CLEAN.replace("1.5", "cheap"), {}, "'price' holds numbers, but row 8 has"),
        (CLEAN.replace(",12\n", ",#DIV/0!\n"), {}, "'sales' holds numbers, but row 4 has"),
        (CLEAN.replace("1.5", "inf"), {}, "row 6 has 'inf'"),
        (CLEAN.replace("1.5", "1.5 kg").replace("2.5", "2.5 g"), {}, "row 6 has '1.5 kg'"),
        (CLEAN.replace("02-01", "02-31"), {}, "holds dates, but row 4 has '2024-02-31'"),
        (dated("%d/%m/%Y").replace("13/", "11/").replace("25/", "12/"), {}, "day and the month"),
        ("shop;x;sales\na;1.234;1\na;2.500;20\n", {}, "could be a decimal or be in thousands"),
        (CLEAN.replace("snow", "snow,ice"), {}, "Line 7 .* has 6 cells where 5 were expected"),
        (CLEAN.replace("weather", "price"), {}, "more than one column called 'price'"),
        (CLEAN, {"order_column": "weather"}, "needs numbers or dates"),
        (CLEAN, {"task": "day"}, "no task with two rows"),
        (CLEAN.splitlines()[0], {}, "a header but no rows"),
        ("shop,sales\na,\na,\n", {}, "the column 'sales' is empty"),
        (CLEAN.replace("snow", '"snow'), {}, "Line 7 .* opens quotes"),
        ("", {}, "is empty"),
    ],
)
def test_bad_input_is_named(tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text, **options)


def test_what_is_left_out_is_announced(tmp_path, caplog):
    table = read(tmp_path, CLEAN + "7,2024-01-07,1,sun,\n,2024-01-07,1,sun,2\nlone,,,,1\n")
    assert len(table.target) == 6
    for words in ("no 'sales': 8", "no 'shop': 9", "only one row: lone", "price (1)"):
        assert words in caplog.text


def test_which_targets_are_classes(tmp_path):
    assert read(tmp_path, CLEAN, target="weather").classes == ["rain", "snow", "sun"]
    codes = "shop,sales\na,0\na,1.0\nb,1\nb,2\nb,NA\n"
    assert read(tmp_path, codes).classes == ["0", "1", "2"]
    np.testing.assert_equal(read(tmp_path, codes, target_type="number").target, [0, 1, 1, 2])


def test_an_encoding_knows_the_training_tasks_only(tmp_path):
    table = read(tmp_path, CLEAN + "7,2024-01-07,3.5,snow,9\n", ignore_columns=["day"])
    encoding = Encoding.from_json(
        json.loads(json.dumps(table.encoding_of_rows(table.rows_of([0, 2])).to_json()))
    )
    assert encoding.center == np.mean([10.5, 12, 3, 4.5])
    prices = np.array([1234.5, -2.25, 8])
    rows = {"price": np.array([8, np.nan]), "weather": np.array(["sun", "snow"], object)}
    expected = [[(8 - prices.mean()) / prices.std(), -0.25, 0, 1], [0, 0.75, 0, 0]]
    np.testing.assert_allclose(encoding.inputs(rows, 2), expected, rtol=1e-6)


def clean_frame(tmp_path):
    read(tmp_path, CLEAN)
    return pd.read_csv(tmp_path / "table.csv", dtype={"shop": str}, parse_dates=["day"])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a [1].csv.zip", "a.xlsx"])
def test_compressed_text_and_workbooks_are_the_same_as_text(tmp_path, name):
    frame, path = clean_frame(tmp_path), tmp_path / name
    if name.endswith(".xlsx"):
        frame.to_excel(path, index=False)
    else:
        frame.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252")
    assert read_table(path, "shop", "sales").fingerprint() == read(tmp_path, CLEAN).fingerprint()
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(UserError, match=f"Cannot read .*{re.escape(name)} as a"):
        read_table(path, "shop", "sales")


def test_a_workbook_with_notes_a_title_and_merged_cells(tmp_path):
    frame, path = clean_frame(tmp_path).sort_values("shop", kind="stable"), tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["Sales by shop"]}).to_excel(book, sheet_name="Notes")
        frame.set_index(["shop", "day"]).to_excel(book, sheet_name="Data", startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Sales, 2024"
        assert book.sheets["Data"].merged_cells.ranges
    assert read_table(path, "shop", "sales").fingerprint() == read(tmp_path, CLEAN).fingerprint()

    book = openpyxl.load_workbook(path)
    book["Data"]["D4"], book["Data"]["D6"] = 1.125, "2,5"  # A true number, and one typed as text.
    book.save(path)
    assert list(read_table(path, "shop", "sales").values["price"][[0, 2]]) == [1.125, 2.5]
    book["Data"]["D7"] = "cheap"
    book.save(path)
    with pytest.raises(UserError, match="row 7 has 'cheap'"):
        read_table(path, "shop", "sales")
    book.copy_worksheet(book["Data"]).title = "2025"
    book.save(path)
    with pytest.raises(UserError, match="each of the sheets 'Data', '2025'"):
        read_table(path, "shop", "sales")


def shops_with(column, **more):
    """Four shops of 15 rows."""
    shop, sales = np.repeat(list("abcd"), 15), np.arange(60) + 0.5
    return pd.DataFrame({"shop": shop, "x": np.resize(column, 60), "sales": sales} | more)


def test_common_spellings_stay_apart_and_a_stray_one_is_merged(caplog):
    names = ["AA", "Aa", "aa", "rain"] * 14 + ["Rain", "rain.", "AA", "aa"]
    table = read_table(shops_with(names), "shop", "sales")
    encoding = table.encoding_of_rows(table.rows_of([0, 1, 2, 3]))
    assert encoding.columns[0].categories == ["AA", "Aa", "aa", "rain"]
    assert "one value: 'Rain' / 'rain' / 'rain.'" in caplog.text
    assert "each is common: 'AA' / 'Aa' / 'aa'" in caplog.text
    again = read_table(shops_with(["Aa", "RAIN"]), "shop", "sales", like=encoding)
    assert list(again.values["x"][:2]) == ["Aa", "rain"]
    assert read_table(shops_with(names), "shop", "x").classes == ["AA", "Aa", "aa", "rain"]
    assert read_table(shops_with(["Yes", "yes", "yes", "no"]), "shop", "x").classes == ["no", "yes"]


def test_long_task_numbers_stay_apart_or_are_refused(tmp_path):
    ids = [None, *(1234567890123456789 + np.arange(1, 60) // 15)]
    frame = shops_with([1.5], shop=pd.array(ids, dtype="Int64"))
    pq.write_table(pa.Table.from_pandas(frame).replace_schema_metadata(), tmp_path / "a.parquet")
    tasks = read_table(tmp_path / "a.parquet", "shop", "sales").tasks
    assert tasks == [str(1234567890123456789 + i) for i in range(4)]
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "a.csv").write_text("shop,sales\n1.23457E+18,1\n1.23457E+18,2\n")
    for rounded in (frame.astype({"shop": float}), tmp_path / "a.xlsx", tmp_path / "a.csv"):
        with pytest.raises(UserError, match="last digits are lost"):
            read_table(rounded, "shop", "sales")


def test_na_is_a_missing_task_or_class_unless_the_column_is_declared(tmp_path, caplog):
    text = "shop,sales\na,low\na,high\na,NA\nNA,low\nNA,high\nb,None\nb,low\n"
    table = read(tmp_path, text)
    assert (table.tasks, table.classes) == (["a", "b"], ["high", "low", "None"])
    assert "'shop' is NA, which stands for a missing value: 5, 6" in caplog.text
    assert "'sales' is NA, which stands for a missing value: 4" in caplog.text
    table = read(tmp_path, text, categorical_columns=["shop", "sales"])
    assert (table.tasks, table.classes) == (["NA", "a", "b"], ["high", "low", "NA", "None"])


def test_a_missing_category_is_the_same_however_it_is_written():
    table = read_table(shops_with(["NA", "sun"]), "shop", "sales")
    encoding = table.encoding_of_rows(table.rows_of([0, 1]))
    table = read_table(shops_with([None, "sun", "#N/A"]), "shop", "sales", like=encoding)
    np.testing.assert_equal(encoding.inputs(table.values, 60)[:3], [[1, 0], [0, 1], [1, 0]])


def test_parquets_own_types(tmp_path):
    columns = {
        "wait": [datetime.timedelta(minutes=90), datetime.timedelta(days=-1), None],
        "opens": [datetime.time(9, 30), datetime.time(0, 0, 1), None],
        "cost": [decimal.Decimal("1.125"), decimal.Decimal("957.000"), None],
        "until": [datetime.datetime(9999, 12, 31), datetime.datetime(1970, 1, 2), None],
        "since": [datetime.date(1600, 1, 1), datetime.date(1970, 1, 2), None],
        "key": [b"\xff\x00", "é".encode(), None],
        "tags": [[1, 2], [3], None],
    }
    columns = {name: cells * 2 for name, cells in columns.items()}
    columns |= {"shop": [b"\xfe"] * 3 + [b"\xff"] * 3, "sales": np.arange(6) + 0.5}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match="'tags' holds several values in a cell"):
        read_table(path, "shop", "sales")
    table = read_table(path, "shop", "sales", ignore_columns=["tags"])
    assert table.tasks == ["\\xfe", "\\xff"]
    epoch = datetime.date(1970, 1, 1)
    expected = {"wait": [5400, -86400], "opens": [34200, 1], "cost": [1.125, 957]}
    expected |= {"until": [(datetime.date.max - epoch).days, 1]}
    expected |= {"since": [(datetime.date(1600, 1, 1) - epoch).days, 1]}
    for name, values in expected.items():
        np.testing.assert_equal(table.values[name][:3], [*values, np.nan], err_msg=name)
    assert list(table.values["key"][:3]) == ["\\xff\x00", "é", ""]


def test_an_encoding_holds_nothing_that_belongs_to_one_task():
    frame = shops_with(["rain", "sun"], dose=[73.25, 91.5] * 7 + [np.nan] * 46)
    frame["mail"] = frame.shop + "@example.org"
    frame.loc[:4, "x"] = "a private note"
    table = read_table(frame, "shop", "sales")
    encoding = table.encoding_of_rows(table.rows_of([0, 1, 2]))
    assert {column.name: column.width for column in encoding.columns} == {
        "dose": 0,
        "mail": 0,
        "x": 2,
    }
    assert table.private_columns == ["dose", "mail"]
    assert not re.search("example|private", json.dumps(encoding.to_json()))


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
def test_a_clean_table_prints_no_notice(tmp_path, caplog, name):
    rng = np.random.default_rng(0)
    frame = shops_with(["Rain", "Sun", "Light snow"], day=pd.date_range("2024-01-01", periods=60))
    frame = frame.assign(pay=rng.integers(36_600, 49_000, 60), size=rng.uniform(1, 9, 60).round(3))
    frame = frame.assign(open=rng.random(60) < 0.5, weight=[f"{x} kg" for x in range(60)])
    write = {"a.csv": frame.to_csv, "a.xlsx": frame.to_excel, "a.parquet": frame.to_parquet}
    write[name](tmp_path / name, index=False)
    table = read_table(tmp_path / name, "shop", "sales", order_column="day")
    read_table(
        tmp_path / name,
        "shop",
        "sales",
        order_column="day",
        like=table.encoding_of_rows(table.rows_of([0, 1])),
    )
    assert table.types["pay"] == "number" and caplog.text == ""
