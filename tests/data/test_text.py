"""Text, CSVs and split lists, as editors and spreadsheets save them."""

import numpy as np
import pytest

from tests.data.helpers import PIXELS, ROWS, SPLITS, assert_standard, contents, layout, write
from tsa_jax.core.errors import UserError
from tsa_jax.data import load_dataset
from tsa_jax.io.text import csv_text, read_text

TABLE = "path,label,split\n" + "".join(f"images/{f},{n},{s}\n" for s, n, f, _ in ROWS)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_reads_the_same_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a").write_bytes("--name=zèbre €\r\n--ways=5\r".encode(encoding))
    assert read_text(tmp_path / "a") == "--name=zèbre €\n--ways=5\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("--name=猫\n", "utf-8"), ("--name=ÅÄÖ\n", "utf-8"), ("zèbre\n", "cp1252"), ("", "utf-8")],
)
def test_short_text_that_fits_several_encodings(tmp_path, text, encoding):
    assert read_text(write(tmp_path, {"a": text.encode(encoding)}) / "a") == text


def test_unreadable_text_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*gone"):
        read_text(tmp_path / "gone")
    with pytest.raises(UserError, match="not a text file"):
        read_text(write(tmp_path, {"a": b"PK\x03\x04\x14\0\0\0\x08 and more"}) / "a")


def test_names_are_kept_from_being_formulas():
    for name in ("=1+1", "+1", "-x", "@sum", " =1", "\tcat"):
        assert csv_text(name) == f"'{name}"
    for name in ("cat", "a=b", ""):
        assert csv_text(name) == name


def load_table(root, table):
    return load_dataset(write(root, layout("images/{file}") | {"a.csv": table}) / "a.csv")[0]


def each_line(change):
    return "".join(change(line) + "\n" for line in TABLE.splitlines())


TABLES = {
    "excel": TABLE.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode_text": TABLE.replace(",", "\t").encode("utf-16"),
    "sep_line": "sep=;\n" + TABLE.replace(",", ";"),
    "title": "Our photos, 2nd batch,\n\n" + TABLE,
    "blank_rows": "\n" + TABLE.replace("\n", "\n,,\n\n"),
    "header_words": TABLE.replace("path,label,split", "File Name,CLASS,Set"),
    "padded": TABLE.replace(",", " , "),
    "quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "more_columns": each_line(lambda line: f',{line},"a, b",,'),
    "backslashes": TABLE.replace("images/", ".\\images\\"),
    "bare_names": TABLE.replace("images/", ""),
    "joined_twice": TABLE + TABLE,
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_read_the_same(tmp_path, name):
    assert_standard(load_table(tmp_path, TABLES[name]))


def test_a_table_may_have_absolute_paths_and_no_header(tmp_path):
    table = "".join(f"{n},{tmp_path}/images/{f}\n" for _, n, f, _ in ROWS)
    np.testing.assert_equal(contents(load_table(tmp_path, table)), PIXELS)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("ant_1", "ant_9"), r"not found: 'images/ant_9.png' \(line 3 of"),
        (TABLE.replace("ant_1.png,ant", "ant_1.png,"), "Line 3 .* no label"),
        (TABLE.replace("ant_1.png,ant", "ant_1.png,#N/A"), "Line 3 .* no label"),
        (TABLE.replace("ant_1.png,ant", "ant_1.png,ant, red"), "Line 3 .* 4 cells"),
        (TABLE.replace("ant_1.png,ant", 'ant_1.png,"ant'), "Line 3 .* quotes"),
        (TABLE.replace("ant,train", "ant,trian"), "Line 2 .* 'trian'"),
        (TABLE.replace("ant,train", "ant,test", 1), r"ant \(test, train\)"),
        (TABLE + "images/ant_0.png,bee,train", "ant_0.png is listed twice"),
        (TABLE.replace("path,label", "x,y"), "header path,label"),
        ("path,label\n", "no rows"),
        ("path,split\nimages/ant_0.png,train\nimages/cat_0.png,val", "header path,label"),
    ],
    ids=range(11),
)
def test_bad_tables_are_explained(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, table)


def test_labels_that_look_like_slips_get_a_notice(tmp_path, caplog):
    table = TABLE.replace("1.png,ant", "1.png,Ant").replace("1.png,bee", "1.png,bee.")
    assert load_table(tmp_path, table).classes("train") == ("Ant", "ant", "bee", "bee.", "zèbre")
    assert "separate classes: Ant, ant, bee, bee." in caplog.text


def load_lists(root, change):
    lists = {f"{split}.txt": change("\n".join(names) + "\n") for split, names in SPLITS.items()}
    return load_dataset(write(root, layout("data/{name}/{file}") | lists))[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", ";;\n").encode("cp1252"),
        lambda text: f"Our classes\nCLASS\n{text}# The end".encode("utf-16"),
        str.upper,
    ],
)
def test_split_lists_read_the_same(tmp_path, change):
    assert_standard(load_lists(tmp_path, change))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dog", "dgo", r"Line 2 of .*val.txt, 'dgo', is not a class folder"),
        ("cat", "cta", "'cta', is not a class folder, and no list names cat"),
        ("cat\ndog", "", "val.txt is empty"),
        ("dog", "dog\nfox", r"fox \(test, val\)"),
    ],
)
def test_bad_split_lists_are_explained(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        load_lists(tmp_path, lambda text: text.replace(old, new))
