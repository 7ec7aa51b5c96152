"""Reading `<class>/<image>` or `<split>/<class>/<image>`, inside any wrapping folders."""

import collections
from collections.abc import Iterable

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted, some
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.image_files import hidden_images, is_image
from tsa_jax.data.images.splits import UNSPLIT, check_disjoint, split_named, split_titled
from tsa_jax.data.readers import archives
from tsa_jax.data.readers.trees import File, Parts, Tree

MAX_CLASS_DEPTH = 8

Images = dict[Parts, File]
"""The image files of a tree, sorted by path."""


def images_in(tree: Tree) -> Images:
    return {parts: tree.files[parts] for parts in sorted(tree.files) if is_image(tree.files[parts])}


def children(images: Images, root: Parts, depth: int = 1) -> set[str]:
    """The folders in `root` that have images at least `depth` levels down."""
    n = len(root)
    return {parts[n] for parts in images if len(parts) > n + depth and parts[:n] == root}


def unwrap(images: Images, root: Parts = (), depth: int = 1) -> Parts:
    """Descends through folders with only one subfolder, while `depth` levels of classes remain."""
    while len(inner := children(images, root)) == 1 and children(images, root, depth + 1):
        root = (*root, *inner)
    return root


def check_class_depth(depth: int | None) -> None:
    if depth is not None and not 1 <= depth <= MAX_CLASS_DEPTH:
        raise UserError(f"class_depth must be from 1 to {MAX_CLASS_DEPTH}, not {depth}.")


def labelled(images: Images, root: Parts, depth: int) -> dict[Parts, str]:
    """Labels each image with the path of its folder `depth` levels below `root`."""
    n = len(root)
    return {p: "/".join(p[n : n + depth]) for p in images if len(p) > n + depth and p[:n] == root}


def classes_in(tree: Tree, images: Images, root: Parts, depth: int) -> dict[Parts, str]:
    """Like `labelled`, but raises an error if there are no class folders or one is empty."""
    labels, n, where = labelled(images, root, depth), len(root), "/".join((tree.name, *root))
    if not labels:
        levels = f" {depth} levels down" if depth > 1 else ""
        raise UserError(
            f"{where} has no class folders{levels} with images in them. Put the images of each "
            "class in a folder named after it."
        )
    folders = {"/".join(p[n:]) for p in tree.folders if len(p) == n + depth and p[:n] == root}
    if empty := sorted(folders - set(labels.values())):
        raise UserError(
            f"{where} has class folders with no images: {some(empty)}. Add images to them, or "
            "remove them."
        )
    return labels


def merged(labels: dict[Parts, str], depth: int | None) -> tuple[str, ...]:
    """Returns a notice about classes that span several folders, unless the user set a depth."""
    parents = {(name, parts[:-1]) for parts, name in labels.items()}
    counts = collections.Counter(name for name, _ in parents)
    joined = sorted(name for name, count in counts.items() if count > 1)
    if depth or not joined:
        return ()
    return (
        f"{counted(len(parents), 'folder')} of images were merged into {len(counts):,} classes, as "
        f"{some(joined, 3)} hold several. Use --class_depth=2 if the inner folders are the "
        "classes, or --class_depth=1 if this is right.",
    )


def left_out(tree: Tree, images: Images, used: Iterable[Example]) -> tuple[str, ...]:
    """Returns notices about unused images, archives, and other files in the class folders."""
    names = {example.image.name for example in used}
    parents = {parts[:-1] for parts, file in images.items() if file.name in names}
    unused = [file.name for file in images.values() if file.name not in names]
    others = [
        file.name
        for parts, file in sorted(tree.files.items())
        if parts not in images and len(parts) > 1 and parts[:-1] in parents
    ]
    notices = []
    if unused:
        notices.append(f"Left out images that are in no class: {some(unused, 3)}.")
    if others:
        notices.append(f"Left out files that are not images: {some(others, 3)}.")
    unpacked = {parts[-1] for parts in tree.folders}
    packed = [
        file.name
        for parts, file in sorted(tree.files.items())
        if archives.has_archive_name(parts[-1]) and archives.stem(parts[-1]) not in unpacked
        if file.name not in others
    ]
    if packed:
        notices.append(f"Left out archives: {some(packed, 3)}. Unpack any that you want used.")
    return (*notices, *hidden_images(tree))


def split_folders(images: Images) -> dict[Parts, str]:
    """Returns the folders that are splits. A class called `train` is not: it has no subfolders."""
    root = unwrap(images)
    nested = {name: s for name in children(images, root, 2) if (s := split_titled(name))}
    if len(nested) < 2 and not all(map(split_named, children(images, root))):
        return {}
    return {(*root, name): split for name, split in sorted(nested.items())}


def read(tree: Tree, images: Images, depth: int | None) -> Contents:
    """Lists the examples in class folders. `depth` is how many levels of folders name a class."""
    roots, levels = split_folders(images), depth or 1
    if not roots:
        root = unwrap(images, depth=levels)
        names = children(images, root)
        if names and all(map(split_named, names)):
            raise UserError(
                f"{tree.name} has split folders but no class folders in them. Arrange the images "
                "as <split>/<class>/<image>, or give a CSV of paths and labels."
            )
        # Classes in a lone `test/` are all for testing. Those in a lone `train/` are to be split.
        inner = next(filter(None, map(split_titled, reversed(root))), "train")
        roots = {root: UNSPLIT if inner == "train" else inner}
    labels: dict[Parts, str] = {}
    examples = []
    for root, split in roots.items():
        # As when train.zip holds a folder called train.
        if split and children(images, root) == {root[-1]}:
            root = unwrap(images, root, levels)
        found = classes_in(tree, images, root, levels)
        labels |= found
        examples += [Example(split, name, images[p], images[p].name) for p, name in found.items()]
    check_disjoint(tree.name, {(example.split, example.label) for example in examples})
    notices = (*left_out(tree, images, examples), *merged(labels, depth))
    return Contents(examples, len(examples), notices)
