"""Finding installed fonts for the characters that Matplotlib's own font lacks."""

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib import font_manager

from tsa_jax.core.notices import notice


def with_fonts(draw: Callable[[], bytes]) -> bytes:
    """Calls `draw`, and once more with other fonts if it found a character missing."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        image = draw()
    missing = {int(code) for w in caught for code in re.findall(r"^Glyph (\d+)", str(w.message))}
    families = []
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with contextlib.suppress(RuntimeError, OSError, ValueError):  # Not a font that it can use.
            font = font_manager.get_font(path)
            if found := {code for code in missing if font.get_char_index(code)}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= found
    if missing:
        lacking = "".join(map(chr, sorted(missing)[:8]))
        notice(f"No installed font has {lacking}, so the figure shows boxes. Install Noto's fonts.")
    if not families:
        return image
    fallbacks: Any = {"font.family": [*matplotlib.rcParams["font.family"], *families]}
    with matplotlib.rc_context(fallbacks), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return draw()
