"""Omniglot's `<alphabet>/characterNN/<image>`, with the split of Vinyals et al. (2016)."""

import re

from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.readers import folders
from tsa_jax.data.readers.folders import Images
from tsa_jax.data.readers.trees import Tree

_CHARACTER = re.compile(r"character\d\d")
_VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}


def _split(alphabet: str, character: str) -> str:
    if alphabet in _TEST or (alphabet == "Gurmukhi" and character >= "character42"):
        return "test"
    return "val" if alphabet in _VAL else "train"


def read(tree: Tree, images: Images) -> Contents | None:
    drawings = [parts for parts in images if len(parts) > 2 and _CHARACTER.fullmatch(parts[-2])]
    if not any(parts[-3] in _VAL | _TEST for parts in drawings):
        return None
    # The publisher's repository repeats some alphabets in its `small` sets.
    unique = {parts[-3:]: images[parts] for parts in reversed(drawings)}
    examples = [
        Example(_split(alphabet, character), f"{alphabet}/{character}", file, file.name)
        for (alphabet, character, _), file in sorted(unique.items())
    ]
    notices = folders.left_out(tree, images, examples)
    return Contents(examples, len(examples), notices, rotations=True)
