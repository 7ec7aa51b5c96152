"""Numbers, units and dates are written in many spellings, and must be read back or refused."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

from tsa_jax.core.errors import UserError
from tsa_jax.data.tables.encoding import Encoding
from tsa_jax.data.tables.table import read_table

EPOCH = datetime.datetime(1970, 1, 1)


@pytest.fixture
def read(tmp_path):
    """Saves columns as text beside a task and a target, and reads the table."""

    def read(columns, separator=",", **options):
        frame = pd.DataFrame(columns)
        frame.insert(0, "shop", np.arange(len(frame)) * 2 // len(frame))
        frame = frame.assign(y=frame.get("y", np.arange(len(frame))))
        frame.to_csv(tmp_path / "table.csv", sep=separator, index=False)
        return read_table(
            tmp_path / "table.csv", "shop", "y", **{"target_type": "number"} | options
        )

    return read


def stored(table):
    """The table's encoding, as a model file gives it back."""
    return Encoding.from_json(
        json.loads(json.dumps(table.encoding_of_rows(table.rows_of([0, 1])).to_json()))
    )


def in_days(moments):
    return [(moment - EPOCH) / datetime.timedelta(days=1) for moment in moments]


def spell(value, mark, group, negative, frame):
    """A number as some locale or accountant writes it."""
    digits = f"{abs(value):,.2f}".translate({ord(","): group, ord("."): mark})
    return negative.format(frame.format(digits)) if value < 0 else frame.format(digits)


@pytest.mark.parametrize(
    ("mark", "separator"), [(".", ","), (".", "\t"), (",", ";"), (",", "\t"), (",", ",")]
)
def test_numbers_in_any_spelling_are_read_back(read, mark, separator):
    rng = np.random.default_rng([ord(mark), ord(separator)])
    groups = ["", " ", "\u00a0", "\u202f", "'", "’", "," if mark == "." else "."]
    negatives = ["-{}", "−{}", "({})"]
    frames = ["{}", "${}", "{} €", "£ {}", "CHF {}", "{} USD", "{}%", "{} kg", "{}kg", "{} km/h"]
    written, expected = {}, {}
    for i, frame in enumerate(frames):
        values = (rng.normal(size=20) * 10.0 ** rng.integers(-1, 8, 20)).round(2)
        choices = mark, groups[i % len(groups)], rng.choice(negatives), frame
        written[f"x{i}"], expected[f"x{i}"] = [spell(x, *choices) for x in values], values
    # Whole numbers with thousands marks do not show the decimal mark, but the other columns do.
    expected["whole"] = rng.integers(900, 1200, 20)
    written["whole"] = [f"{x:,}".replace(",", groups[-1]) for x in expected["whole"]]
    expected["tiny"] = rng.integers(1, 999, 20) * 1e-9
    written["tiny"] = [f"{x:.2E}".replace(".", mark) for x in expected["tiny"]]
    table = read(written, separator)
    for name, values in expected.items():
        np.testing.assert_allclose(table.values[name], values, err_msg=written[name][0])


def test_a_new_table_that_hides_its_decimal_mark_is_read_as_the_training_table_was(read):
    model = stored(read({"x": ["1.123", "957"] * 2, "z": ["0,5", "2"] * 2}, "\t"))
    table = read({"x": ["1.200"] * 4, "z": ["3"] * 4}, "\t", like=model)
    assert list(table.values["x"]) == [1200] * 4


SIZES = {  # Each unit in terms of its quantity's first.
    "mass": {"kg": 1, "g": 0.001, "mg": 1e-6, "lb": 0.45359237, "KG": 1},
    "power": {"W": 1, "mW": 0.001, "MW": 1e6, "kW": 1000},
    "length": {"m": 1, "cm": 0.01, "km": 1000, "ft": 0.3048, "µm": 1e-6},
    "time": {"min": 1, "h": 60, "s": 1 / 60, "days": 1440, "minutes": 1},
}


@pytest.mark.parametrize("seed", range(2))
def test_units_are_converted_within_a_column_and_for_a_model(read, seed):
    rng = np.random.default_rng(seed)
    values = rng.uniform(1, 100, 24)

    def written(quantity, units):
        gap, sizes = rng.choice(["", " "]), SIZES[quantity]
        return [f"{x / sizes[u]:.12g}{gap}{u}" for x, u in zip(values, units, strict=True)]

    def mixed(quantity):
        names = list(SIZES[quantity])
        return written(quantity, [names[0]] * 13 + list(rng.choice(names, 11)))

    def foreign(quantity):
        return written(quantity, [rng.choice(list(SIZES[quantity])[1:])] * 24)

    table = read({name: mixed(name) for name in SIZES} | {"y": mixed("mass")})
    new = {name: foreign(name) for name in SIZES} | {"y": foreign("mass")}
    for found in (table, read(new, like=stored(table))):
        for column in (*found.values.values(), found.target):
            np.testing.assert_allclose(column, values, rtol=1e-10)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0.77", "58%", "0.05", "12 %"], [77, 58, 5, 12]),
        (["77", "58%", "5", "12%"], [77, 58, 5, 12]),
        (["1.5 M", "800000", "12k", "2 billion"], [1.5e6, 8e5, 12e3, 2e9]),
        (["$1.5m", "$800K", "-$2bn", "12"], [1.5e6, 8e5, -2e9, 12]),
        (["300 K", "295 K", "280.5 K", "4 K"], [300, 295, 280.5, 4]),
        (["1 star", "2 stars", "5 stars", "0"], [1, 2, 5, 0]),
        (["1,23,456.5", "12,34,567", "1,000", "7"], [123456.5, 1234567, 1000, 7]),
        (["9:30 AM", "12:05 am", "1:00 PM", "23:59"], [34200, 300, 46800, 86340]),
    ],
)
def test_percentages_multipliers_and_times(read, cells, values):
    np.testing.assert_allclose(read({"x": cells}).values["x"], values)


def test_a_target_with_a_unit_is_a_number(read):
    table = read({"y": ["54kg", "61kg", "54kg", "70kg"]}, target_type="auto")
    assert not table.classes and list(table.target) == [54, 61, 54, 70]


@pytest.mark.parametrize(
    "cells",
    [
        ["3A", "3B", "4A", "4C"],
        ["3G", "4G", "5G", "LTE"],
        ["Market 01", "Market 02", "Junior 12", "Market 2024"],
        ["0", "1", "2", "3+"] * 10,
        ["1st", "2nd", "5th", "6th"],
        ["1 poor", "2 fair", "3 good", "2 fair"],
        ["Jan-01", "Jan-02", "Jan-03", "Jan-04"],
    ],
)
def test_codes_are_names(read, cells):
    assert read({"x": cells}).types["x"] == "category"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.120", "957", "1.003", "988"], "row 2, '1.120' could be a decimal or be in thousands"),
        (["5 kg", "6 kg", "7 m", "8 kg"], "numbers in kg, but row 4 has '7 m'"),
        (["1.2 kg", "500", "2 kg", "3 kg"], "numbers in kg, but row 3 has '500'"),
        ([*map(str, range(11)), "9999AA"], "without a unit, but row 13 has .*categorical_columns"),
        (["$5", "$6", "€7", "$8"], "row 4 has '€7'"),
        (["5 MW", "6 mw", "7 MW", "8 MW"], "row 3 has '6 mw'"),
        (["150%", "1.5", "120%", "90%"], "row 3 has '1.5'"),
        (["300 K", "295", "310 K", "290 K"], "row 3 has '295'"),
        (["1:02:10", "21:30", "1:10:00", "1:00:00"], "row 3 has '21:30'"),
        (["31-Jan-48", "31-Jan-52", "31-Jan-49", "31-Jan-50"], "in the same century"),
        (["2024-W05", "2024-W06", "2024-W54", "2024-W07"], "row 4 has '2024-W54'"),
    ],
)
def test_what_is_ambiguous_is_refused_by_row(read, cells, message):
    with pytest.raises(UserError, match=message):
        read({"x": cells})


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        ("{} kg", "5000 g", 5),
        ("{} kg", "5", 5),
        ("{}%", "0.25", 25),
        ("{}%", "25", 25),
        ("0.{}", "25%", 0.25),
        ("{}", "1.5 M", 1.5e6),
        ("{}", "$7", 7),
        ("{} kg", "5 m", None),
        ("{}", "5000 g", None),
        ("${}", "€5", None),
        ("{} M", "900000", None),
        ("{}%", "3", None),
    ],
)
def test_a_model_keeps_its_units(read, trained, new, expected):
    model = stored(read({"x": [trained.format(x) for x in (20, 40, 60, 80)]}))
    if expected is None:
        with pytest.raises(UserError, match="for this model, but row 2 has"):
            read({"x": [new] * 4}, like=model)
    else:
        assert read({"x": [new] * 4}, like=model).values["x"] == pytest.approx([expected] * 4)


DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%y", "%d %B %Y"]
DAYS += ["%b %d, %Y", "%A, %B %d, %Y", "%a %d %b %Y", "%d%b%Y", "%d/%b/%Y", "%Y-%b-%d", "%Y%m%d"]
TIMES = ["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%Y%m%dT%H%M%S"]


@pytest.mark.parametrize("seed", range(2))
def test_dates_in_any_spelling_are_read_back(read, seed):
    rng = np.random.default_rng(seed)
    days = [EPOCH + datetime.timedelta(int(x)) for x in rng.integers(-5000, 21_000, 30)]
    times = [day + datetime.timedelta(minutes=int(rng.integers(1440))) for day in days]
    dates = {f"x{i}": [f"{day:{form}}" for day in days] for i, form in enumerate(DAYS)}
    dates["OrderDate"] = [(day - datetime.datetime(1899, 12, 30)).days for day in days]
    moments = {f"t{i}": [f"{time:{form}}" for time in times] for i, form in enumerate(TIMES)}
    moments["sale_time"] = [x + 25569 for x in in_days(times)]
    table = read(dates | moments)
    for columns, expected in ((dates, days), (moments, times)):
        for name, cells in columns.items():
            assert list(table.values[name]) == in_days(expected), cells[0]


@pytest.mark.parametrize(
    "zone", ["{:+03d}:00", " {:+03d}00", " GMT{:+d}", " UTC{:+03d}:00"], ids=range(4)
)
def test_inputs_have_local_time_and_the_order_has_utc(read, zone):
    rng = np.random.default_rng(0)
    hours = np.sort(rng.choice(200, 20, replace=False))
    utc = [datetime.datetime(2024, 4, 1) + datetime.timedelta(hours=int(x)) for x in hours]
    offsets = rng.integers(-11, 12, 20).tolist()
    local = [x + datetime.timedelta(hours=h) for x, h in zip(utc, offsets, strict=True)]
    cells = [f"{x:%Y-%m-%d %H:%M}{zone.format(h)}" for x, h in zip(local, offsets, strict=True)]
    table = read({"x": cells}, order_column="x")
    assert list(table.order) == in_days(utc) and list(table.values["x"]) == in_days(local)


def test_saturday_stays_saturday_with_a_zone_without_one_and_in_utc(read):
    days = pd.Series(pd.date_range("2024-03-20", periods=28))  # The clocks change among these.
    frame = pd.DataFrame({"shop": np.arange(28) // 14, "y": np.arange(28) + 0.5})
    zoned = days.dt.tz_localize("Europe/Berlin")
    model = stored(read_table(frame.assign(day=zoned), "shop", "y"))
    saturday = list(model.columns[0].parts).index("sat")
    for cells in (days, zoned, zoned.dt.tz_convert("UTC"), days.dt.tz_localize("Asia/Tokyo")):
        as_frame = read_table(frame.assign(day=cells), "shop", "y", like=model)
        for table in (as_frame, read({"day": cells}, like=model)):
            inputs = model.inputs(table.values, 28)
            np.testing.assert_equal(inputs[:, saturday] > 0, days.dt.day_of_week == 5)
    with pytest.raises(UserError, match="local time and not in UTC"):
        read({"day": zoned.dt.tz_convert("UTC")}, like=stored(read({"day": zoned})))


def test_a_two_digit_year_is_near_the_models_own_dates(read):
    model = stored(read({"born": ["1931-01-31", "1940-05-01", "1955-07-07", "1962-03-03"]}))
    table = read({"born": ["31-Jan-45"] * 4}, like=model)
    assert list(table.values["born"]) == in_days([datetime.datetime(1945, 1, 31)] * 4)


PERIODS = {
    "QS": ["{:%Y}Q{q}", "{:%Y}-Q{q}", "Q{q} {:%Y}"],
    "MS": ["{:%b-%y}", "{:%b '%y}", "{:%B %Y}", "{:%m/%Y}", "{:%YM%m}", "{:%Y-%m}", "{:%Y%m}"],
    "W-MON": ["{:%G-W%V}", "{:%GW%V}"],
}


@pytest.mark.parametrize("frequency", PERIODS)
def test_periods_are_their_first_days_and_order_the_rows(read, frequency):
    starts = pd.date_range("1999-10-01", periods=20, freq=frequency)
    shuffled = starts[np.r_[9:-1:-1, 19:9:-1]]
    columns = {
        f"period {i}": [form.format(day, q=day.quarter) for day in shuffled]
        for i, form in enumerate(PERIODS[frequency])
    }
    table = read(columns, order_column="period 0")
    for values in (table.order, *table.values.values()):
        assert list(values) == in_days(starts)


def test_numbers_that_may_be_serial_dates_get_a_line_that_says_what_to_do(read, caplog):
    serials = list(range(45383, 45403)) * 2
    table = read({"when": serials, "steps_per_day": np.array(serials) ** 2 % 9000 + 20_000})
    assert set(table.types.values()) == {"number"}
    assert "'when' is read as numbers" in caplog.text and "steps" not in caplog.text
    assert read({"when date": serials}).types == {"when date": "date"}
