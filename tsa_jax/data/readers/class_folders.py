"""`<class>/<image>`, or `<split>/<class>/<image>`, inside any wrapping folders."""

from tsa_jax.core.errors import UserError
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.splits import UNSPLIT, check_disjoint, split_named, split_titled
from tsa_jax.data.readers import folders
from tsa_jax.data.readers.folders import Images
from tsa_jax.data.readers.trees import Parts, Tree


def split_folders(images: Images) -> dict[Parts, str]:
    """The folders that are splits. A class may be called `train` too, but holds no classes."""
    root = folders.unwrap(images)
    nested = {name: s for name in folders.children(images, root, 2) if (s := split_titled(name))}
    if len(nested) < 2 and not all(map(split_named, folders.children(images, root))):
        return {}
    return {(*root, name): split for name, split in sorted(nested.items())}


def read(tree: Tree, images: Images, depth: int | None) -> Contents:
    roots, levels = split_folders(images), depth or 1
    if not roots:
        root = folders.unwrap(images, depth=levels)
        names = folders.children(images, root)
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
        if split and folders.children(images, root) == {root[-1]}:  # train.zip holding train/
            root = folders.unwrap(images, root, levels)
        found = folders.classes_in(tree, images, root, levels)
        labels |= found
        examples += [Example(split, name, images[p], images[p].name) for p, name in found.items()]
    check_disjoint(tree.name, {(example.split, example.label) for example in examples})
    notices = (*folders.left_out(tree, images, examples), *folders.merged(labels, depth))
    return Contents(examples, len(examples), notices)
