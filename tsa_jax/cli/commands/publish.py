"""`tsa-jax export` and `tsa-jax report`, which turn runs into files to share."""

from absl import flags

from tsa_jax.cli import command, outputs
from tsa_jax.core.errors import UserError
from tsa_jax.io.files import write_atomically
from tsa_jax.pipeline import exporting

_EARLIER_MODEL = rb'.{8}\{"__metadata__":\{"tsa_jax":'
_EARLIER_PAGE = rb"<!DOCTYPE html>.{0,300}<title>tsa-jax report: "
_EARLIER_PICTURE = rb"\x89PNG.{0,100}Software\x00tsa-jax"


def _define_export(values: flags.FlagValues) -> None:
    command.string(values, "workdir", "The directory of a trained run.")
    outputs.define(values, "The .safetensors file to write.")


def _export(values: flags.FlagValues, arguments: list[str]) -> None:
    folder, output = command.required(values, "workdir"), command.required(values, "output")
    account = exporting.export(folder, outputs.checked(values, _EARLIER_MODEL, folder) or output)
    print(f"Wrote {output}", *account, sep="\n")


def _define_report(values: flags.FlagValues) -> None:
    outputs.define(values, "The HTML file to write, or a PNG.", default="report.html")


def _report(values: flags.FlagValues, arguments: list[str]) -> None:
    from tsa_jax.report.curve_plots import picture
    from tsa_jax.report.page import page
    from tsa_jax.report.runs import load_runs

    if not arguments:
        raise UserError("Name one or more run directories: tsa-jax report DIR...")
    output = command.required(values, "output")
    png = output.lower().endswith(".png")
    path = outputs.checked(values, _EARLIER_PICTURE if png else _EARLIER_PAGE, *arguments)
    write_atomically(path or output, picture(load_runs(arguments)) if png else page(arguments))
    print(f"Wrote {values.output}")


EXPORT = command.Command(
    "Write a model as one file.",
    "--workdir=DIR --output=FILE",
    _define_export,
    _export,
    ("--workdir=runs/photos --output=trees.safetensors",),
)
REPORT = command.Command(
    "Draw one HTML page, or one picture, for one run or many.",
    "DIR... --output=FILE.html",
    _define_report,
    _report,
    ("runs/maml runs/tsa_maml --output=report.html", "runs/maml runs/alpaca --output=fits.png"),
    takes_arguments=True,
)
