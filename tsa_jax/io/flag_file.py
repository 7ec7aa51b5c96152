"""Writing and reading flag files, which hold one command-line flag on each line."""

import ast
import os
import re
from collections.abc import Container, Mapping
from typing import Any

from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import as_text
from tsa_jax.io.files import as_path, is_url
from tsa_jax.io.text import decode_text, read_text

_FLAG = r"--?([\w-]+)"
_PLAIN = re.compile(_FLAG + r"(?:(?:\s*[=;]\s*|\s+)(.*))?")
_QUOTED = re.compile(
    _FLAG + r"""(?:\s*=\s*|\s+)("[^"]*"|'[^']*'|\$(['"])(?:\\.|[^\\])*?\3)[;,\\\s]*(?:#.*)?"""
)
_NEEDS_QUOTES = re.compile(r"""^[\s'"$]|[\s;,\\]$|\s#|(^|\s)--\w""")


def flag_file(config: Mapping[str, Any]) -> str:
    """Returns the text of a flag file that repeats a run with these settings."""
    pairs = [("dataset", spec) for spec in config["dataset"]]
    pairs += [(name, as_text(value)) for name, value in config.items() if name != "dataset"]
    return "".join(f"--{name}={_quoted(text)}\n" for name, text in pairs)


def read_flag_file(path: str, names: Container[str]) -> list[str]:
    """Returns a file's flags as command-line arguments.

    Blank lines, comments, a title, quotes and a final `;` or backslash are tolerated.

    Args:
        path: A local path or a URL.
        names: The known flag names. A line that starts with one is reported as a flag that lacks
            its dashes, and is not skipped as a title.
    """
    found: list[str] = []
    text = decode_text(as_path(path).read_bytes(), path) if is_url(path) else read_text(path)
    for number, raw in enumerate(map(str.strip, text.splitlines()), 1):
        where = f"{path}, line {number}"
        line = _unquoted(re.sub(r"\s+#\s.*", "", raw).rstrip(";,\\ \t"))
        if not line or line.startswith(("#", "//")):
            continue
        if match := _QUOTED.fullmatch(raw):
            value = _unescaped(match[2][1:], where) if match[3] else match[2][1:-1]
        elif (match := _PLAIN.fullmatch(raw)) and "#" in raw and os.path.exists(match[2] or ""):
            value = match[2]  # What looks like a comment is part of a path.
        elif match := _PLAIN.fullmatch(line):
            if (value := match[2]) and re.search(r"(^|\s)--\w", value):
                raise UserError(f"{where}: put each flag on a line of its own.")
            value = value and _unquoted(value)
        elif found or "=" in line or line.split()[0] in names:
            raise UserError(f"{where}: expected --name=value, found {raw!r}.")
        else:
            continue
        name = match[1].lower().replace("-", "_")
        found.append(f"--{name}" if value is None else f"--{name}={_as_argument(value)}")
    return found


def _quoted(text: str) -> str:
    if text.isprintable() and not _NEEDS_QUOTES.search(text):
        return text
    return f'"{text}"' if text.isprintable() and '"' not in text else f"${text!r}"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _unescaped(literal: str, where: str) -> str:
    try:
        return str(ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        raise UserError(f"{where}: ${literal} has a wrong escape or quote.") from None


def _as_argument(text: str) -> str:
    """Encodes text as `sys.argv` would hold it, even if the locale lacks its characters."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode("utf-8", "surrogateescape"))
    return text
