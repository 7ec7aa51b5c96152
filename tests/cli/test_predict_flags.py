"""`predict` refuses a flag that would do nothing for the model that it is given."""

import pathlib

import pytest

from tsa_jax.cli.main import main

STORED = pathlib.Path(__file__).parents[1] / "stored"
TABLE, IMAGES = STORED / "tables_v1" / "model.safetensors", STORED / "v1" / "export.safetensors"


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (TABLE, "--block_size=8"),
        (TABLE, "--top=1"),
        (TABLE, "--skip_unreadable"),
        (TABLE, "--class_depth=1"),
        (TABLE, "--bit_depth=12"),
        (TABLE, "--bn_mode=transductive"),
        (TABLE, "--none_of_these"),
        (IMAGES, "--image_size=64"),
    ],
)
def test_a_flag_for_another_kind_of_model_is_refused_by_name(model, flag, capsys):
    assert main(["predict", f"--model={model}", "--support=known.csv", flag, "new.csv"]) == 1
    assert f"{flag.partition('=')[0]} is for " in capsys.readouterr().err
