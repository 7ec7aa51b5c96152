"""`tsa-jax predict`, which hands images and tables to their own modules."""

from collections.abc import Iterable

from absl import flags

from tsa_jax.cli import command, outputs, runtime
from tsa_jax.cli import flags as settings
from tsa_jax.cli.commands import predict_images, predict_rows
from tsa_jax.core.errors import UserError
from tsa_jax.data.readers import spreadsheets
from tsa_jax.models.pretrained.loading import DEFAULT
from tsa_jax.pipeline import predictor


def _define(values: flags.FlagValues) -> None:
    command.define_source(values)
    text = "A folder with one subfolder of example images for each class, or a table's known rows."
    command.string(values, "support", text)
    outputs.define(values, "A CSV file for the answers; by default they are printed.")
    command.define_network(values, f" [{DEFAULT}]")
    command.define_code(values, "method")
    settings.define_settings(values, ["allow_edits"])
    predict_images.define(values)


def _predict(values: flags.FlagValues, arguments: list[str]) -> None:
    source = command.source(values) if command.has_source(values) else None
    inputs = source, values.support, *arguments
    output = outputs.checked(values, predict_images.EARLIER + b"|" + predict_rows.EARLIER, *inputs)
    wanted = predict_images.wanted(values, output, *inputs)
    if not arguments:
        raise UserError("After the flags, name the images, folders or table of rows to predict.")
    if source is None:
        _refuse(values, predict_images.WITH_A_MODEL, "needs --workdir or --model")
        if values.support and _is_table(values.support):
            raise UserError("A table's rows need a trained model. Give --workdir or --model.")
        runtime.prepare()
        return predict_images.by_pretrained(values.network or DEFAULT, values, arguments, wanted)
    _refuse(values, predict_images.WITH_NONE, "is for images, without --workdir and --model")
    runtime.prepare(spread=False, lean=True)
    allow_edits = bool(values.allow_edits)
    model = predictor.load(
        source, bn_mode=values.bn_mode, allow_edits=allow_edits, **command.code(values)
    )
    _BY_KIND.get(model.kind.name, predict_images.by_model)(model, values, arguments, wanted)


def _by_table_model(
    model: predictor.Predictor,
    values: flags.FlagValues,
    tables: list[str],
    to: predict_images.Wanted,
) -> None:
    _refuse(values, predict_images.FOR_IMAGES, "is for images, and this model takes a table")
    predict_rows.answer(model, values.support, tables, to.output)


_BY_KIND = {"images": predict_images.by_model, "tables": _by_table_model}


def _refuse(values: flags.FlagValues, names: Iterable[str], why: str) -> None:
    """Refuses any of these flags that was given, even with its default value."""
    for name in names:
        if values[name].present:
            raise UserError(f"--{name} {why}.")


def _is_table(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(spreadsheets.SUFFIXES)


PREDICT = command.Command(
    "Label images or predict a table's rows, given a few examples.",
    "[--workdir=DIR] --support=DIR IMAGE_OR_DIR...",
    _define,
    _predict,
    (
        "--support=examples/ new/ --output=answers.csv --sheet=answers.html",
        "--workdir=runs/photos --support=examples/ new/",
        "--workdir=runs/shops --support=known.csv new.csv",
    ),
    takes_arguments=True,
)
