"""Images labelled by one CSV, or by `train.csv`, `val.csv` and `test.csv`."""

import collections
import os
import posixpath
import unicodedata

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import some
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.splits import UNSPLIT, check_disjoint, split_titled
from tsa_jax.data.readers import folders, label_table, trees
from tsa_jax.data.readers.folders import Images
from tsa_jax.data.readers.trees import File, Parts, Tree
from tsa_jax.io.text import decode_text

SUFFIXES = (".csv", ".tsv")
_MAX_BYTES = 2**30


def find(tree: Tree) -> list[Parts]:
    """Returns the paths of the CSV and TSV files in a tree."""
    return sorted(parts for parts, file in tree.files.items() if file.suffix in SUFFIXES)


def split_of(parts: Parts) -> str:
    """The split in a name such as `val.csv` or `train_labels.csv`."""
    return split_titled(os.path.splitext(parts[-1])[0]) or UNSPLIT


def read(
    tree: Tree, images: Images, candidates: list[Parts], also_from: str | None = None
) -> Contents | None:
    """Reads labels from the CSVs in `candidates`, or returns None if none has paths and labels.

    Args:
        also_from: A folder that paths may start from, if they do not start from the CSV's.
    """
    found = {}
    for parts in candidates:
        file = tree.files[parts]
        if rows := label_table.parse(decode_text(file.read(_MAX_BYTES), file.name), file.name):
            found[parts] = rows
    if not found:
        return None
    if len({split_of(parts) for parts in found}) < len(found):
        raise UserError(
            f"{tree.name} has several tables of labels: {some('/'.join(p) for p in found)}. Give "
            "the path of the one to use."
        )
    finder = _Finder(images, also_from)
    examples: dict[str, Example] = {}
    missing, repeated = [], []
    for parts, rows in found.items():
        table = tree.files[parts]
        for row in rows:
            where = f"line {row.line} of {table.name}"
            if (image := finder.find(table, parts[:-1], row)) is None:
                missing.append(f"{row.path!r} ({where})")
                continue
            example = Example(row.split or split_of(parts), row.label, image, image.name)
            earlier = examples.setdefault(os.path.abspath(image.name), example)
            if earlier[:2] != example[:2]:
                raise UserError(
                    f"{row.path} is listed twice, as {' '.join(earlier[:2]).strip()} and, on "
                    f"{where}, as {' '.join(example[:2]).strip()}. Keep one of the rows."
                )
            if earlier is not example:
                repeated.append(row.path)
    if missing:
        raise UserError(
            f"Listed images were not found: {some(missing, 3)}. Give paths from the CSV's folder "
            "or from images/ beside it, or remove the rows."
        )
    ordered = [examples[key] for key in sorted(examples, key=lambda key: key.split(os.sep))]
    check_disjoint(tree.name, {(example.split, example.label) for example in ordered})
    notices = [*folders.left_out(tree, images, ordered), *unused(tree, set(found))]
    if repeated:
        notices.append(f"Images that are listed twice are used once: {some(repeated, 3)}.")
    plain = {example.label: example.label.casefold().rstrip(".") for example in ordered}
    spellings = collections.Counter(plain.values())
    if alike := sorted(label for label in plain if spellings[plain[label]] > 1):
        notices.append(f"These labels look alike, but are separate classes: {some(alike, 6)}.")
    return Contents(ordered, len(ordered), tuple(notices))


def unused(tree: Tree, used: set[Parts]) -> tuple[str, ...]:
    """Returns a notice about the CSVs from which no labels were taken."""
    names = ["/".join(parts) for parts in find(tree) if parts not in used]
    message = f"No labels were taken from {some(names, 3)}. To use a CSV, give it as the dataset."
    return (message,) if names else ()


class _Finder:
    """Looks up a row's path: as written, then in the usual folders, then by its file name."""

    def __init__(self, images: Images, also_from: str | None) -> None:
        self.images, self._also_from = images, also_from
        self.by_name: dict[str, list[Parts]] = collections.defaultdict(list)
        for parts in images:
            for name in {parts[-1], os.path.splitext(parts[-1])[0]}:
                self.by_name[name.casefold()].append(parts)

    def find(self, table: File, folder: Parts, row: label_table.Row) -> File | None:
        path = posixpath.normpath(row.path.replace("\\", "/"))
        parts = tuple(path.split("/"))
        places = [(), ("images",), (row.label,), ("images", row.label)]
        for place in places:
            if file := self.images.get((*folder, *place, *parts)):
                return file
        if table.on_disk:  # A CSV in an archive may not reach outside it.
            for place in places:
                for form in ("NFC", "NFD"):
                    below = unicodedata.normalize(form, os.path.join(*place, path))
                    full = os.path.normpath(os.path.join(os.path.dirname(table.name), below))
                    if os.path.isfile(full):
                        return trees.disk_file(full)
            if self._also_from and os.path.isfile(full := os.path.join(self._also_from, path)):
                return trees.disk_file(full)
        inner = [part.casefold() for part in parts[:-1]]
        matches = [
            match
            for match in self.by_name.get(parts[-1].casefold(), ())
            if [part.casefold() for part in match[-len(parts) : -1]] == inner
        ]
        return self.images[matches[0]] if len(matches) == 1 else None
