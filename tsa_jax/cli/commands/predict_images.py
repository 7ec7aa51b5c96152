"""The flags and the output of `tsa-jax predict` for images, with a trained model or without."""

import csv
import io
import pathlib
import sys
from typing import Any, NamedTuple

from absl import flags

from tsa_jax.cli import command, outputs
from tsa_jax.cli import flags as settings
from tsa_jax.core.notices import counted
from tsa_jax.core.settings import Setting
from tsa_jax.data.images.image_files import list_images
from tsa_jax.io.files import write_atomically
from tsa_jax.io.text import csv_text
from tsa_jax.kinds.images.labelling import Predictions
from tsa_jax.pipeline.predictor import Predictor
from tsa_jax.pipeline.pretrained.classifier import Classifier
from tsa_jax.report import contact_sheet
from tsa_jax.report.runs import printable

EARLIER = rb"path,label,probability\b"
_EARLIER_CLASSIFIER = rb'.{8}\{"__metadata__":\{"tsa_jax":.{0,40}"kind\\": \\"classifier'
WITH_A_MODEL, WITHOUT_A_MODEL = (
    ("bn_mode", "block_size", "method", "allow_edits"),
    ("image_size", "none_of_these", "save"),
)
FOR_IMAGES = ("adapt", "top", "sheet", "block_size", "skip_unreadable", "class_depth", "bit_depth")
_BLOCK_SIZE = Setting("block_size", 0, "The most images in the network at once; 0 suits the model.")
_TOP = Setting("top", 1, "How many labels to give for each image, the likeliest first.", least=1)
_IMAGE_SIZE = Setting("image_size", 0, "With no model: photos get this square's area. [224]")
ADAPT = Setting(
    "adapt",
    False,
    "Force gradient steps on the examples, or with --noadapt forbid them; by default they decide.",
)
_SUSPECTS = 20


class OutputOptions(NamedTuple):
    """What to write, and where."""

    output: pathlib.Path | None
    sheet: pathlib.Path | None
    top: int
    save: pathlib.Path | None


def define(values: flags.FlagValues) -> None:
    settings.define_settings(values, ["bn_mode", "class_depth", "bit_depth"])
    for setting in (_BLOCK_SIZE, _TOP, _IMAGE_SIZE, ADAPT):
        settings.define(values, setting)
    for name, text in (
        ("skip_unreadable", "Label the rest if some images cannot be read."),
        ("none_of_these", "With no model: allow that answer, for images of something else."),
    ):
        flags.DEFINE_boolean(name, False, text, flag_values=values)
    outputs.define(values, "An HTML page of the images and answers, least sure first.", "sheet")
    outputs.define(values, "With no run: a file for the classifier, to give as --model.", "save")


def output_options(
    values: flags.FlagValues, output: pathlib.Path | None, *inputs: str | None
) -> OutputOptions:
    """Checks the flags before any work."""
    sheet = outputs.checked(values, contact_sheet.EARLIER, values.output, *inputs, name="sheet")
    # A classifier that was given more examples may replace its own file.
    others = (path for path in inputs if path != values.model)
    save = outputs.checked(
        values, _EARLIER_CLASSIFIER, values.output, values.sheet, *others, name="save"
    )
    return OutputOptions(output, sheet, _TOP.check(values.top or 1), save)


def by_model(
    model: Predictor, values: flags.FlagValues, images: list[str], to: OutputOptions
) -> None:
    found = model.predict(
        command.required(values, "support"),
        images,
        skip_unreadable=values.skip_unreadable,
        adapt=values.adapt,
        block_size=_BLOCK_SIZE.check(values.block_size or 0) or None,
        **_given(values, "class_depth", "bit_depth"),
    )
    cluster = "" if found.cluster is None else f", from cluster {found.cluster}"
    _write(found, to, f"{len(found.classes)} classes{cluster} (bn_mode={model.bn_mode})")


def by_pretrained(
    network: str, values: flags.FlagValues, images: list[str], to: OutputOptions
) -> None:
    support, files = command.required(values, "support"), list_images(images) if images else []
    options = _given(values, "class_depth", "bit_depth", "image_size")
    classifier = Classifier(support, network=network, adapt=values.adapt, **options)
    _use(classifier, network, values, files, to)


def by_saved_classifier(
    classifier: Classifier, values: flags.FlagValues, images: list[str], to: OutputOptions
) -> None:
    files = list_images(images) if images else []
    if values.support:
        classifier.add(values.support, **_given(values, "class_depth"))
    _use(classifier, values.model, values, files, to)


def _use(
    classifier: Classifier, name: str, values: flags.FlagValues, files: list[Any], to: OutputOptions
) -> None:
    """Saves the classifier first, so that an unreadable image does not lose what it learned."""
    if to.save:
        classifier.save(to.save)
        saved = f"Wrote {to.save}, with the names and the features of the examples."
        print(printable(saved), file=sys.stdout if to.output else sys.stderr)
    if not files:
        print(*map(printable, _about(classifier)), sep="\n")
        return
    found = classifier.predict(
        files, none_of_these=values.none_of_these, skip_unreadable=values.skip_unreadable
    )
    _write(found, to, f"{len(classifier.classes)} classes ({name})", classifier)


def _about(classifier: Classifier) -> list[str]:
    """What it uses, how accurate it is likely to be, and which examples look mislabelled."""
    check = classifier.leave_one_out
    lines = [*filter(None, [classifier.report]), check.describe()]
    lines += [
        f"Perhaps mislabelled: {x.name} looks like {x.likelier} ({x.probability:.0%})."
        for x in check.suspects[:_SUSPECTS]
    ]
    if (rest := len(check.suspects) - _SUSPECTS) > 0:
        lines.append(f"And {rest:,} more, which --sheet shows.")
    return lines


def _given(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    given = settings.given_settings(values, but=["network"])
    return {name: given[name] for name in names if given.get(name)}


def _write(
    found: Predictions, to: OutputOptions, how: str, classifier: Classifier | None = None
) -> None:
    table, top = io.StringIO(), min(to.top, len(found.classes))
    writer = csv.writer(table, lineterminator="\n")
    more = (f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "probability"))
    writer.writerow(["path", "label", "probability", *more])
    for path, answers in zip(found.paths, found.top(top), strict=True):
        cells = (cell for label, sure in answers for cell in (csv_text(label), f"{sure:.6f}"))
        writer.writerow([csv_text(str(path)), *cells])
    if to.output:
        write_atomically(to.output, table.getvalue())
    else:
        sys.stdout.write(table.getvalue())
    if to.sheet:
        check = classifier.leave_one_out if classifier else None
        page = contact_sheet.contact_sheet(found.paths, found.top(max(top, 2)), check)
        write_atomically(to.sheet, page)
    lines = [f"Labelled {counted(len(found.labels), 'image')} with {how}."]
    lines += _about(classifier) if classifier else []
    print(*map(printable, lines), sep="\n", file=sys.stdout if to.output else sys.stderr)
