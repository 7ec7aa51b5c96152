"""Which classes are for training, validation and testing."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some

SPLITS = ("train", "val", "test")
UNSPLIT = ""
"""The split of a class whose source does not give one."""

_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_FILLER = re.compile(
    r"class(es)?|categories|images?|imgs?|labels?|lists?|splits?|data(set)?|files?|names?|(19|20)\d\d"
)


def split_named(word: str) -> str | None:
    """The split that a word such as `Train`, `valid` or `meta-test` stands for, if any."""
    letters = "".join(filter(str.isalnum, word.casefold()))
    return _SPELLINGS.get(letters.removeprefix("meta").removesuffix("set"))


def split_titled(name: str) -> str | None:
    """Like `split_named`, for file and folder names such as `train_classes` or `novel`."""
    word = _FILLER.sub("", name.casefold())
    return split_named(word) or {"base": "train", "novel": "test"}.get(word.strip("_- "))


def split_mentioned(name: str) -> str | None:
    """Returns the split that a name such as `cub_train` mentions, if it mentions just one."""
    found = {split_titled(word) for word in re.split(r"[\W_\d]+", name)} - {None}
    return found.pop() if len(found) == 1 else None


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise UserError(f"Unknown split {split!r}. Use train, val or test.")


def check_disjoint(source: str, classes: Iterable[tuple[str, str]]) -> None:
    """Refuses (split, class) pairs that put one class in two splits."""
    splits_of: dict[str, set[str]] = {}
    for split, name in classes:
        splits_of.setdefault(name, set()).add(split or "no split")
    shared = [
        f"{name} ({', '.join(sorted(s))})" for name, s in sorted(splits_of.items()) if len(s) > 1
    ]
    if shared:
        raise UserError(
            f"{source} has classes in more than one split: {some(shared)}. Few-shot splits must "
            "not share classes: keep each in one, or give the images without splits (or the "
            "training part alone) to have the classes split for you."
        )


def complete(
    source: str, given: Mapping[str, str], min_classes: int | None = None
) -> dict[str, str]:
    """Gives every class a split, taking any missing split from the training classes.

    Classes are ranked by a hash of their names, so the choice depends on no seed, listing order
    or platform. Without any given split the shares are 64, 16 and 20%.

    Args:
        source: The dataset's name, for the notice.
        given: Each class's split, or `UNSPLIT`.
        min_classes: The size to which a split is raised if there are enough classes; at least 5.
    """
    result = {name: split or "train" for name, split in given.items()}
    missing = [split for split in ("test", "val") if split not in result.values()]
    pool = sorted((name for name, split in result.items() if split == "train"), key=_rank)
    total, most = len(pool), len(pool) // (len(missing) + 1)
    for split in missing:
        share = 0.16 if split == "val" and len(missing) == 2 else 0.2
        count = min(max(min_classes or 0, 5, round(share * total)), most)
        result.update(dict.fromkeys(pool[:count], split))
        pool = pool[count:]
    if missing and most and any(given.values()):
        notice(
            f"{source} has no {' or '.join(reversed(missing))} split: {total - len(pool)} of its "
            f"{total} training classes are held out for that."
        )
    return result


def _rank(name: str) -> bytes:
    return hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()
