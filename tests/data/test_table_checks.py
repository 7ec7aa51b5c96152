"""What a run finds out about a table before it trains."""

import logging

import numpy as np
import pandas as pd
import pytest

from tests.table_toys import counts, opened, scales, shops, small_counts
from tsa_jax import UserError
from tsa_jax.data.tables.table_checks import wild_cells


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    monkeypatch.setattr(logging.getLogger("tsa_jax"), "propagate", True)


@pytest.mark.parametrize("make", [shops, counts, small_counts, scales])
def test_a_clean_table_gets_no_notice(make, caplog):
    assert list(opened(make()).table.columns) == ["a", "b"] and not caplog.text


@pytest.mark.parametrize(("name", "step"), [("id", 7), ("rownames", 1), ("Nr", 1)])
def test_row_numbers_are_left_out_and_named(name, step, caplog):
    frame = shops().sort_values("y").assign(**{name: step * np.arange(1200) + 1})
    assert list(opened(frame).table.columns) == ["a", "b"]
    assert f"only number the rows, and are not inputs: {name}." in caplog.text


@pytest.mark.parametrize("change", [lambda y: y, lambda y: -np.log(y)])
def test_an_input_that_gives_the_target_away_is_named(change, caplog):
    opened(shops().assign(b=change(shops().y)))
    assert "--ignore_columns=b." in caplog.text


def test_twin_tasks_are_named_and_stay_in_one_split(caplog):
    frame = shops(10)
    data = opened(pd.concat([frame, frame.assign(shop=frame.shop + "_copy")]))
    assert "s3 and s3_copy" in caplog.text and len(data.all_folds) == 5
    for fold in data.all_folds:
        for tasks in fold.tasks.values():
            names = pd.Series(data.table.tasks)[tasks].str.removesuffix("_copy")
            assert set(names.value_counts()) == {2}


def test_a_target_that_is_constant_within_tasks_is_named(caplog):
    opened(shops().assign(y=np.tile(["stay", "leave"], 15).repeat(40)))
    assert "'y' never changes within 30 of the 30 tasks" in caplog.text


def test_a_wild_target_is_left_out_and_named(tmp_path, caplog):
    frame = shops()
    frame.loc[45, "y"] = 5230
    frame.to_csv(tmp_path / "shops.csv", index=False)
    table = opened(tmp_path / "shops.csv").table
    assert len(table.target) == 1199 and table.target.max() < 100
    assert "row 47 has 5230" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_long_tails_and_unusual_tasks_are_not_wild(seed):
    rng, owners = np.random.default_rng(seed), np.arange(1000) // 10
    for values in (rng.lognormal(0, 2, 1000), rng.laplace(size=1000), 500.0 * (owners == 3)):
        assert not wild_cells(values + rng.random(1000), owners).any()


@pytest.mark.parametrize(
    ("make", "expected"),
    [(shops, "real"), (counts, "count"), (small_counts, "count"), (scales, "positive")],
)
def test_the_type_of_the_target_follows_the_data_or_the_flag(make, expected):
    assert opened(make()).table.target_type == expected
    assert opened(make(), target_type="real").table.target_type == "real"


def test_a_few_whole_numbers_that_do_not_thin_out_are_classes():
    assert opened(shops().assign(y=np.arange(1200) % 5)).table.classes == list("01234")


def test_a_negative_count_is_refused_with_its_row():
    frame = counts()
    frame.loc[7, "y"] = -1
    with pytest.raises(UserError, match=r"as a count, but row \d+ has -1.*--target_type=real"):
        opened(frame, target_type="count")


def test_a_second_code_for_the_task_is_no_input_even_if_most_of_it_looks_like_numbers():
    codes = np.repeat([*(f"{7 * i:06}" for i in range(29)), "9999AA"], 40)
    assert opened(shops().assign(code=codes)).table.private_columns == ["code"]


def test_a_target_on_a_log_scale_gets_the_logarithms_of_inputs_that_suit_one():
    rng = np.random.default_rng(0)
    frame = scales().assign(price=rng.uniform(20, 60, 1200), share=rng.uniform(0, 1, 1200))
    for kind, price in (("positive", "log"), ("real", "value")):
        columns = opened(frame, target_type=kind).fold.encoding.columns
        parts = {column.name: column.input_parts for column in columns}
        assert (parts["price"], parts["share"]) == ([price], ["value"])
