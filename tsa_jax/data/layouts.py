"""Recognises how a dataset's files are laid out."""

import contextlib
import os
import pathlib
from collections.abc import Sequence

from tsa_jax.data import archives, folders, trees
from tsa_jax.data.examples import Contents
from tsa_jax.data.readers import class_folders, omniglot, split_lists


def read(sources: Sequence[pathlib.Path], stack: contextlib.ExitStack) -> Contents:
    """Lists the examples in a folder, an archive, or several that belong together."""
    tree = trees.Tree(os.path.commonpath(sources), {}, set())
    for source in sources:
        at = (archives.stem(source.name),) if len(sources) > 1 else ()
        if source.is_dir():
            tree.mount(at, trees.folder_tree(source))
        else:
            tree.mount(at, archives.open_archive(trees.disk_file(source), stack))
    images = folders.images_in(tree)
    if not images:
        for parts, file in list(tree.files.items()):
            if archives.has_archive_name(parts[-1]):
                tree.mount(
                    (*parts[:-1], archives.stem(parts[-1])), archives.open_archive(file, stack)
                )
        images = folders.images_in(tree)
    return (
        omniglot.read(tree, images)
        or split_lists.read(tree, images)
        or class_folders.read(tree, images)
    )
