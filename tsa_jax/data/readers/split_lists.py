"""Class folders with `train.txt`, `val.txt` and `test.txt` naming each split's classes.

A line names a class folder or an image in one. It may have a path in front, and a label or a
number in another column.
"""

import collections
import os
import re
from typing import NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import some
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.splits import check_disjoint, split_mentioned, split_named, split_titled
from tsa_jax.data.readers import folders
from tsa_jax.data.readers.folders import Images
from tsa_jax.data.readers.trees import File, Parts, Tree
from tsa_jax.io.text import composed, decode_text

SUFFIXES = (".txt", ".lst", ".list")
_MAX_BYTES = 2**28
_HEADER = re.compile(r"class(es)?|(class[ _]?)?(name|label)s?|category|folder", re.IGNORECASE)


class _Line(NamedTuple):
    """A line of a list, and the folders or images that it could mean."""

    number: int
    text: str
    places: list[Parts]


def read(
    tree: Tree, images: Images, depth: int | None, suffixes: tuple[str, ...]
) -> Contents | None:
    """Lists the examples with the splits that list files give, or returns None if none apply.

    Args:
        depth: How many levels of folders make a class's name, if the user gave a number.
        suffixes: The extensions of the files to consider as lists.
    """
    lists, levels = _find_lists(tree, images, suffixes), depth or 1
    if not lists:
        return None
    index = _Index(tree, images)
    lines = {file.name: _lines(file, index) for _, file in lists}

    def folder_of(place: Parts) -> Parts:
        return place[:-1] if place in images else place

    parents = {
        folder_of(place) for found in lines.values() for line in found for place in line.places
    }
    parents &= {parts[:n] for parts in images for n in range(levels, len(parts))}
    if len(parents) < 2:
        parents &= {place for found in lines.values() for line in found for place in line.places}
    if not (votes := collections.Counter(found[:-levels] for found in parents)):
        # The lists name nothing, or only images in one folder, which cannot be a class.
        return None
    # The classes are in the folder that holds the most listed folders.
    root = min(votes, key=lambda parts: (-votes[parts], parts))
    n = len(root) + levels
    listed: set[tuple[str, Parts]] = set()
    titles = []
    for split, file in lists:
        fitting = [
            line._replace(
                places=[p for p in line.places if folder_of(p)[:-levels] == root and folder_of(p)]
            )
            for line in lines[file.name]
        ]
        places, skipped = _match(file, fitting)
        listed |= {(split, place) for place in places}
        titles += skipped
    pairs = {(split, "/".join(place[len(root) : n])) for split, place in listed}
    check_disjoint(f"The lists of {tree.name}", pairs)
    split_of = {name: split for split, name in pairs}
    candidates = folders.labelled(images, root, levels)
    filled = set(candidates.values())
    if empty := sorted(split_of.keys() - filled):
        raise UserError(
            f"{tree.name} has class folders with no images: {some(empty)}. Add images to them, "
            "or take them off the lists."
        )
    unlisted = sorted(filled - split_of.keys())
    if titles and unlisted:  # What looked like a title may be a misspelt class.
        raise UserError(
            f"{titles[-1]} is not a class folder, and no list names {some(unlisted)}. Correct or "
            "remove that line."
        )
    rest = set() if any(split == "train" for split, _ in lists) else set(unlisted)
    named = {place for _, place in listed}
    used = {
        parts: name
        for parts, name in candidates.items()
        if parts in named or parts[:n] in named or name in rest
    }
    examples = [
        Example(split_of.get(name, "train"), name, images[parts], images[parts].name)
        for parts, name in used.items()
    ]
    notices = [f"{title} is not a class folder, and was read as a title." for title in titles]
    notices += [*folders.left_out(tree, images, examples), *folders.merged(used, depth)]
    return Contents(examples, len(examples), notices)


def unused(tree: Tree, images: Images) -> tuple[str, ...]:
    """Returns a notice about files that look like split lists but were not used.

    Raises:
        UserError: If several lists lie beside class folders, and so were surely meant for them.
    """
    lists = _find_lists(tree, images, SUFFIXES)
    if len(lists) > 1 and len(folders.children(images, folders.unwrap(images))) > 1:
        raise UserError(
            f"{some(file.name for _, file in lists)} look like a split, but name no class folder "
            "and no image in one. List one class on each line, or remove the files."
        )
    parents = {parts[:-1] for parts in images}
    names = [
        "/".join(parts)
        for parts, file in sorted(tree.files.items())
        if file.suffix in (*SUFFIXES, ".json", ".yaml", ".yml", ".mat", ".xlsx")
        and (split_mentioned(_stem(parts)) or "split" in parts[-1].casefold())
        and not (parts[:-1] and parts[:-1] in parents)
    ]
    advice = "Name each split's classes in train.txt, val.txt and test.txt to use your own."
    return (f"No split was taken from {some(names, 3)}. {advice}",) if names else ()


def _stem(parts: Parts) -> str:
    return os.path.splitext(parts[-1])[0]


def _find_lists(tree: Tree, images: Images, suffixes: tuple[str, ...]) -> list[tuple[str, File]]:
    """Returns (split, file) for the best set of list files that share a folder."""
    parents = {parts[:-1] for parts in images} - {()}
    for recognise in (split_named, split_titled, split_mentioned):  # The plainest names first.
        found: dict[Parts, list[tuple[str, File]]] = {}
        for parts in sorted(parts for parts, file in tree.files.items() if file.suffix in suffixes):
            among_images = recognise is not split_named and parts[:-1] in parents
            if not among_images and (split := recognise(_stem(parts))):
                found.setdefault(parts[:-1], []).append((split, tree.files[parts]))
        # Prefer Bertinetto's lists, which define CIFAR-FS, and then the folder with most lists.
        if found:
            at = min(found, key=lambda at: ("bertinetto" not in at, -len(found[at]), len(at)))
            have = {split for split, _ in found[at]}
            return found[at] + [
                (split, file)
                for parts, file in sorted(tree.files.items())
                if parts[:-1] == at and file.suffix in suffixes and at not in parents
                if (split := split_titled(_stem(parts))) and split not in have
            ]
    return []


class _Index:
    """Looks up folders and images by the end of their paths, in any letter case."""

    def __init__(self, tree: Tree, images: Images) -> None:
        self._places: dict[Parts, list[Parts]] = collections.defaultdict(list)
        for place in sorted(tree.folders):
            self._places[(place[-1].casefold(),)].append(place)
        for place in images:
            folded = tuple(part.casefold() for part in place[-2:])
            for key in {folded, (*folded[:-1], _stem(folded)), folded[-1:]}:
                self._places[key].append(place)

    def find(self, path: str) -> list[Parts]:
        parts = tuple(part for part in re.split(r"[/\\]", path.strip("\"' ")) if part.strip("."))
        folded = tuple(part.casefold() for part in parts)
        places = [
            place
            for place in self._places.get(folded[-2:]) or self._places.get(folded[-1:], [])
            if min(len(place), len(parts)) == 1 or place[-2].casefold() == folded[-2]
        ]
        return [place for place in places if place[-1] == parts[-1]] or places


def _lines(file: File, index: _Index) -> list[_Line]:
    """Parses a list, trying several readings of each line until one names a folder or image."""
    text, lines = composed(decode_text(file.read(_MAX_BYTES), file.name)), []
    for number, raw in enumerate(text.replace("\u200b", "").split("\n"), 1):
        if line := raw.strip().strip(",;").strip().strip('"').strip():
            unnumbered = re.sub(r"[\s,;|]+-?\d+$", "", line), re.sub(r"^\d+[\s,;|]+", "", line)
            cells = re.split(r"\s*[,;|\t]\s*", line)
            paths = [cell for cell in (*cells, *line.split()) if re.search(r"[/\\]|\.\w", cell)]
            readings = [line] if line.startswith("#") else [line, *unnumbered, *paths]
            if not any(map(index.find, cells[1:])):  # The other columns are remarks.
                readings.append(cells[0])
            places = next(filter(None, map(index.find, readings)), [])
            if places or not _HEADER.fullmatch(cells[0].strip('"')):
                lines.append(_Line(number, line, places))
    return lines


def _match(file: File, lines: list[_Line]) -> tuple[list[Parts], list[str]]:
    """Returns the folders or images that a list names, and the title lines that come first."""
    places, titles = [], []
    for number, text, found in lines:
        where = f"Line {number} of {file.name}, {text!r},"
        if len(found) > 1:
            raise UserError(
                f"{where} could be {some(('/'.join(place) for place in found), 3)}. Write the "
                "class folder as it is spelt."
            )
        if found:
            places += found
        elif text.startswith("#"):
            continue
        elif places:
            raise UserError(
                f"{where} is not a class folder, or an image in one. Add it, or correct the line. "
                "For classes that are folders within folders, set class_depth."
            )
        else:
            titles.append(where)
    if not places:
        fault = f"{titles[0]} is not a class folder" if titles else f"{file.name} is empty"
        raise UserError(f"{fault}. List one class on each line, or remove the file.")
    return places, titles
