"""Recognises how a dataset's files are laid out."""

import contextlib
import os
import pathlib
import re
from collections.abc import Sequence

from tsa_jax.core.errors import UserError
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.image_files import has_image_name
from tsa_jax.data.images.splits import split_named
from tsa_jax.data.readers import (
    archives,
    csv_labels,
    folders,
    packed,
    split_lists,
    tfds,
    trees,
)
from tsa_jax.data.readers.folders import Images
from tsa_jax.data.readers.trees import Tree

_STRAY_IMAGES = 5  # A release that is packed in arrays or archives may come with a few previews.

# The alphabets that Vinyals et al. (2016) hold out.
_OMNIGLOT_VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_OMNIGLOT_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}
_OMNIGLOT_CHARACTER = re.compile(r"character\d\d")


def read(
    sources: Sequence[pathlib.Path], depth: int | None, stack: contextlib.ExitStack
) -> Contents:
    """Detects the layout of a folder, a file or several related files, and lists the examples.

    Args:
        depth: How many levels of folders make a class's name, if the user gave a number.
        stack: Keeps archives open until the examples have been read.
    """
    if prepared := tfds.prepared_in(sources[0]):
        return tfds.read(prepared)
    tree = _open(sources, stack)
    images = folders.images_in(tree)
    if len(images) <= _STRAY_IMAGES:
        if contents := packed.read(tree):
            return contents
        for parts, file in list(tree.files.items()):
            if archives.has_archive_name(parts[-1]):
                at = (*parts[:-1], archives.stem(parts[-1]))
                tree.mount(at, archives.open_archive(file, stack))
        images = folders.images_in(tree)
        if len(images) <= _STRAY_IMAGES and (contents := packed.read(tree)):
            return contents
    if contents := _read_omniglot(tree, images):
        return contents
    # Split folders take precedence over any lists or CSVs beside them.
    if folders.split_folders(images):
        return folders.read(tree, images, depth)
    if contents := split_lists.read(tree, images, depth, split_lists.SUFFIXES):
        return contents
    contents = _tables(tree, images) or split_lists.read(tree, images, depth, csv_labels.SUFFIXES)
    if not contents:
        contents = folders.read(tree, images, depth)
        contents = contents._replace(notices=(*contents.notices, *csv_labels.unused(tree, set())))
    if any(example.split for example in contents.examples):
        return contents
    return contents._replace(notices=(*contents.notices, *split_lists.unused(tree, images)))


def _open(sources: Sequence[pathlib.Path], stack: contextlib.ExitStack) -> Tree:
    """Joins folders, archives and single files into one tree."""
    tree = Tree.empty(os.path.commonpath(sources))
    for source in sources:
        at = (archives.stem(source.name),) if len(sources) > 1 else ()
        file = trees.disk_file(source)
        if source.is_dir():
            tree.mount(at, trees.folder_tree(source))
        elif file.suffix in (*packed.SUFFIXES, *csv_labels.SUFFIXES, ".txt"):
            tree.add((source.name,), file)
        elif file.suffix in (".xlsx", ".xls", ".ods"):
            raise UserError(f"{source} is a spreadsheet. Save it as a CSV, and give that.")
        elif has_image_name(source.name):
            raise UserError(
                f"{source} is one image. Give a folder with a subfolder for each class."
            )
        else:
            tree.mount(at, archives.open_archive(file, stack))
    return tree


def _tables(tree: Tree, images: Images) -> Contents | None:
    """Uses CSVs where they give the splits, or where the folders do not give the classes."""
    alone = [file.name for file in tree.files.values()] == [tree.name]
    tables = list(tree.files) if alone else csv_labels.find(tree)
    by_split = [parts for parts in tables if csv_labels.split_of(parts)]
    if by_split and (contents := csv_labels.read(tree, images, by_split)):
        return contents
    classes = folders.children(images, folders.unwrap(images))
    if not tables or (len(classes) > 1 and not all(map(split_named, classes))):
        return None
    if contents := csv_labels.read(tree, images, tables):
        return contents
    raise UserError(
        f"{tree.files[tables[0]].name} has no columns of image paths and labels that can be "
        "recognised. Give it the header path,label, or put the images in class folders. For a "
        "table of tasks, give --task_column and --target_column."
    )


def _omniglot_split(alphabet: str, character: str) -> str:
    if alphabet in _OMNIGLOT_TEST or (alphabet == "Gurmukhi" and character >= "character42"):
        return "test"
    return "val" if alphabet in _OMNIGLOT_VAL else "train"


def _read_omniglot(tree: Tree, images: Images) -> Contents | None:
    """Reads Omniglot's `<alphabet>/characterNN/<image>`, or returns None for other data."""
    drawings = [
        parts for parts in images if len(parts) > 2 and _OMNIGLOT_CHARACTER.fullmatch(parts[-2])
    ]
    if not any(parts[-3] in _OMNIGLOT_VAL | _OMNIGLOT_TEST for parts in drawings):
        return None
    # The publisher's repository repeats some alphabets in its `small` sets.
    unique = {parts[-3:]: images[parts] for parts in reversed(drawings)}
    examples = [
        Example(_omniglot_split(alphabet, character), f"{alphabet}/{character}", file, file.name)
        for (alphabet, character, _), file in sorted(unique.items())
    ]
    notices = folders.left_out(tree, images, examples)
    return Contents(examples, len(examples), notices, rotations=True)
