"""`tsa-jax predict`, for images and for the rows of a table."""

import sys
from collections.abc import Iterable

from absl import flags

from tsa_jax.cli import command, outputs, runtime
from tsa_jax.cli import flags as settings
from tsa_jax.cli.commands import predict_images
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted
from tsa_jax.data.readers import spreadsheets
from tsa_jax.io.files import write_atomically
from tsa_jax.models.pretrained.loading import DEFAULT
from tsa_jax.pipeline import predictor, stored_models

_EARLIER_ROWS = rb"[^\n]*,known_rows(,cluster)?(,outside_training_range)?\r?\n"


def _define(values: flags.FlagValues) -> None:
    command.define_source(values)
    text = "Example images, as class folders or a CSV of paths and labels; or a table's known rows."
    command.string(values, "support", text)
    outputs.define(values, "A CSV file for the answers; by default they are printed.")
    command.define_network(values, f" [{DEFAULT}]")
    command.define_code(values, "method")
    settings.define_settings(values, ["allow_edits"])
    predict_images.define(values)


def _predict(values: flags.FlagValues, arguments: list[str]) -> None:
    source = command.source(values) if command.has_source(values) else None
    inputs = source, values.support, *arguments
    output = outputs.checked(values, predict_images.EARLIER + b"|" + _EARLIER_ROWS, *inputs)
    wanted = predict_images.output_options(values, output, *inputs)
    if not arguments and not (wanted.save and not (output or wanted.sheet)):
        raise UserError("After the flags, name the images, folders or table of rows to predict.")
    if source is None:
        _refuse(values, predict_images.WITH_A_MODEL, "needs --workdir or --model")
        if any(map(_is_table, arguments)):
            raise UserError("A table's rows need a trained model. Give --workdir or --model.")
        runtime.prepare()
        return predict_images.by_pretrained(values.network or DEFAULT, values, arguments, wanted)
    if stored_models.is_classifier(source):
        fixed = *predict_images.WITH_A_MODEL, "image_size", "bit_depth", "adapt"
        _refuse(values, fixed, "cannot be changed in a saved classifier")
        runtime.prepare()
        classifier = stored_models.load_classifier(source, values.network)
        return predict_images.by_saved_classifier(classifier, values, arguments, wanted)
    _refuse(values, predict_images.WITHOUT_A_MODEL, "is for images, without --workdir and --model")
    runtime.prepare(spread=False, lean=True)
    allow_edits = bool(values.allow_edits)
    model = predictor.load_predictor(
        source, bn_mode=values.bn_mode, allow_edits=allow_edits, **command.code(values)
    )
    _BY_KIND.get(model.kind.name, predict_images.by_model)(model, values, arguments, wanted)


def _by_table_model(
    model: predictor.Predictor,
    values: flags.FlagValues,
    tables: list[str],
    to: predict_images.OutputOptions,
) -> None:
    """Writes the rows of the one table in `tables`, with their answers."""
    from tsa_jax.kinds.tables.table_prediction import to_csv  # It loads pandas.

    _refuse(values, predict_images.FOR_IMAGES, "is for images, and this model takes a table")
    if len(tables) != 1:
        raise UserError(
            "This is a model of a table. Give the known rows as --support=KNOWN.csv, and then one "
            "table of rows to predict."
        )
    answers = model.predict(values.support or None, tables[0])
    if to.output:
        write_atomically(to.output, to_csv(answers))
    else:
        sys.stdout.write(to_csv(answers))
    print(
        f"Predicted {counted(len(answers), 'row')}.", file=sys.stdout if to.output else sys.stderr
    )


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
        "--support=corrected.csv --save=trees.safetensors",
        "--model=trees.safetensors new/",
        "--workdir=runs/photos --support=examples/ new/",
        "--workdir=runs/shops --support=known.csv new.csv",
    ),
    takes_arguments=True,
)
