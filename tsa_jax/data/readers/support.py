"""A folder of support images: a few examples of each class to be told apart."""

import contextlib
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted, notice, some
from tsa_jax.data.images import copies
from tsa_jax.data.images.examples import Example, decode_all
from tsa_jax.data.images.splits import UNSPLIT, split_named
from tsa_jax.data.images.spool import Spool
from tsa_jax.data.readers import archives, csv_labels, folders, trees

NONE_OF_THESE = "none of these"


class Support(NamedTuple):
    """A decoded support set.

    Attributes:
        pixels: uint8 `[n, size, size, 3]`.
        labels: Each image's int32 index into `classes`.
        bit_depth: The bit depth that the images were scaled from. Queries must use the same.
    """

    classes: tuple[str, ...]
    pixels: Spool
    labels: np.ndarray
    bit_depth: int | None


@contextlib.contextmanager
def support_examples(
    path: str | os.PathLike[str], depth: int | None = None, least_classes: int = 2
) -> Iterator[list[Example]]:
    """Lists a folder or an archive of class folders, or a CSV of paths and labels.

    The files can be read within the block.

    Args:
        depth: How many levels of folders make a class's name.
    """
    path = pathlib.Path(path)
    folders.check_class_depth(depth)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder with one subfolder for each class.")
    if path.suffix.lower() in csv_labels.SUFFIXES and path.is_file():
        yield _from_table(path, least_classes)
        return
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            tree = trees.folder_tree(path)
        else:
            tree = archives.open_archive(trees.disk_file(path), stack)
        images = folders.images_in(tree)
        root = folders.unwrap(images, depth=depth or 1)
        inner = sorted(folders.children(images, root))
        parts = [folder[-1] for folder in folders.split_folders(images) if folder[:-1] == root]
        if parts or (len(inner) > 1 and all(map(split_named, inner))):
            raise UserError(
                f"{path} holds the splits {some(parts or inner)}, where classes were expected. "
                "Give a folder with one subfolder for each class, such as one of the splits."
            )
        labels = folders.classes_in(tree, images, root, depth or 1)
        examples = [Example(UNSPLIT, name, images[p], images[p].name) for p, name in labels.items()]
        if len(set(labels.values())) < least_classes:
            raise UserError(
                f"{path} holds only the class {examples[0].label}. Give at least 2 class folders."
            )
        for message in (*folders.left_out(tree, images, examples), *folders.merged(labels, depth)):
            notice(message)
        yield examples


def _from_table(path: pathlib.Path, least_classes: int) -> list[Example]:
    """The table may be what `predict` wrote, whose paths start from the working directory."""
    tree = trees.Tree.empty(str(path))
    tree.add((path.name,), trees.disk_file(path))
    contents = csv_labels.read(tree, {}, [(path.name,)], also_from=os.getcwd())
    if contents is None:
        raise UserError(
            f"{path} has no columns of image paths and labels. Give it the header path,label."
        )
    examples = [x._replace(split=UNSPLIT) for x in contents.examples if x.label != NONE_OF_THESE]
    if unlabelled := len(list(contents.examples)) - len(examples):
        notice(f"Left out {counted(unlabelled, 'image')} labelled {NONE_OF_THESE!r}.")
    if len({example.label for example in examples}) < least_classes:
        raise UserError(f"{path} has too few labels. Give examples of at least 2 classes.")
    for message in contents.notices:
        notice(message)
    return examples


def decode_support(examples: Sequence[Example], size: int, bits: int | None = None) -> Support:
    """Decodes examples in order. The classes are numbered as they first appear."""
    pixels = Spool(size)
    written = decode_all(lambda: examples, size, pixels.file, bits)
    hashes = {stored.name: stored.hashes for stored in written.classes}
    repeated = copies.notices("The support", hashes, dict.fromkeys(hashes, UNSPLIT))
    for message in (*written.notices, *repeated):
        notice(message)
    number = {name: i for i, name in enumerate(dict.fromkeys(e.label for e in examples))}
    return Support(
        tuple(number),
        pixels,
        np.array([number[example.label] for example in examples], np.int32),
        bits or written.bit_depth,
    )
