"""Decoding text files in the encodings that editors and spreadsheets use."""

import math
import os
import pathlib
import unicodedata

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason

# A short file is valid in several encodings, so the lowest rank wins. For example, `猫` in UTF-8 is
# also three letters of Windows-1252.
_ENCODINGS = {"utf_32": 0, "utf_16": 0, "utf_8": 0, "cp1252": 1, "latin_1": 2}
_ENCODINGS |= {"utf_16_le": 3, "utf_16_be": 3}


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        return decode_text(pathlib.Path(path).read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {reason(error)}. Check the path.") from error


def decode_text(data: bytes, name: str) -> str:
    """`read_text` for the bytes of the file called `name`."""
    import charset_normalizer

    fits = charset_normalizer.from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=math.inf)
    texts = (str(fit) for fit in sorted(fits, key=lambda fit: _ENCODINGS[fit.encoding]))
    if (text := next((text for text in texts if "\0" not in text), None)) is None:
        raise UserError(f"{name} is not a text file, or is cut off. Save it as plain UTF-8 text.")
    # Remove byte-order marks, which concatenated files repeat, and DOS's end-of-file mark.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def composed(name: str) -> str:
    """Normalizes a name to Unicode NFC, because macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def csv_text(cell: str) -> str:
    """Puts an apostrophe before a name that a spreadsheet would run as a formula."""
    risky = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{cell}" if risky else cell
