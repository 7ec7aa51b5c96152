"""What all figures share: style, colours and layout. A panel draws on one pair of axes."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tsa_jax.core.notices import notice
from tsa_jax.report.runs import printable

Panel = Callable[[Axes], None]

# A colour has one meaning in a picture. Models take Okabe and Ito's colours, which colour-blind
# readers can tell apart; groups of tasks take Tol's darker ones; all else is black or grey.
MODEL_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GROUP_COLOURS = (
    *("#882255", "#999933", "#332288", "#44AA99", "#8C510A"),
    *("#AA4499", "#DDCC77", "#114B22", "#EE99AA"),
)
GREY = "#777777"
METHOD = "method"
_ROLES = {
    METHOD: ("#0072B2", "o"),
    "control": ("#D55E00", "s"),
    "frozen": ("#009E73", "D"),
    "single_control": ("#E69F00", "^"),
    "shared_control": ("#56B4E9", "v"),
    "wide_control": ("#CC79A7", "P"),
    "random_control": ("#7FBF00", "X"),
}
_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#999999",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.size": 9,
    "grid.color": "#ECECEC",
    "legend.edgecolor": "none",
    "legend.fontsize": 8,
    "svg.fonttype": "none",  # The browser draws the text, so names in any script show.
    "svg.hashsalt": "tsa-jax",
    "text.parse_math": True,
    "text.usetex": False,
}
_WIDTH, _HEIGHT = 4.6, 3.0  # Of a panel in a PNG, in inches.
_PANEL_LINE, _TITLE_LINE, _TITLE_CHARACTER = 0.17, 0.22, 0.09  # Sizes of text, in inches.
_MADE_BY = {"Software": "tsa-jax"}
_LONGEST_NAME = 32


def look(role: str) -> tuple[str, str]:
    """The colour and marker for `METHOD`, or for a baseline's name in the results."""
    return _ROLES.get(role, (GREY, "o"))


def svg(panel: Panel, width: float = 3.5, height: float = 2.8) -> bytes:
    """One panel as an SVG image."""
    with _styled():
        figure = Figure((width, height), layout="constrained")
        panel(figure.subplots())
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def png(rows: Sequence[Sequence[Panel]], title: Sequence[str] = (), lines: int = 0) -> bytes:
    """Rows of panels as a PNG image.

    Args:
        title: The sentences above them.
        lines: How many lines of text the first row must have room for.
    """

    def draw() -> bytes:
        width = min(_WIDTH * max(map(len, rows)), 14.4)
        fits = int(width / _TITLE_CHARACTER)
        heading = [line for part in title for line in textwrap.wrap(printable(part), fits)]
        heights = [max(_HEIGHT, 1.3 + _PANEL_LINE * lines)] + [_HEIGHT] * (len(rows) - 1)
        figure = Figure((width, sum(heights) + _TITLE_LINE * len(heading)), layout="constrained")
        if heading:
            style: Any = {"ha": "left", "size": 11, "linespacing": 1.4, "parse_math": False}
            figure.suptitle("\n".join(heading), x=0.1 / width, **style)
        strips = figure.subfigures(len(rows), squeeze=False, height_ratios=heights).flat
        for strip, row in zip(strips, rows, strict=True):
            grid = strip.add_gridspec(1, len(row), wspace=0.04)
            for i, panel in enumerate(row):
                panel(strip.add_subplot(grid[i]))
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata=_MADE_BY)
        return buffer.getvalue()

    with _styled():
        return _with_fallback_fonts(draw)


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _with_fallback_fonts(draw: Callable[[], bytes]) -> bytes:
    """Calls `draw`, and again with other installed fonts if Matplotlib's lacks a character."""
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


def text(name: object) -> str:
    """Shortens a name to fit a figure, and escapes it so that it is not read as mathematics."""
    shown = printable(name)
    if len(shown) > _LONGEST_NAME:
        shown = f"{shown[: _LONGEST_NAME // 2 - 1]}…{shown[-_LONGEST_NAME // 2 :]}"
    return shown.replace("$", r"\$")


def legend(axes: Axes, entries: Sequence[tuple[Any, ...]], **options: Any) -> None:
    """Draws a legend from `entries`, which are pairs of a name and a line."""
    # Matplotlib leaves out labels that start with an underscore.
    labels = [f" {text(name)}" if name.startswith("_") else text(name) for name, _ in entries]
    axes.legend([line for _, line in entries], labels, **options)


def legend_below(
    axes: Axes, entries: Sequence[tuple[Any, ...]], points: float, columns: int
) -> None:
    """A legend that hides no data, this many points under the axes."""
    size = _STYLE["legend.fontsize"]
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": points / size}
    legend(axes, entries, ncols=columns, columnspacing=0.8, handletextpad=0.2, **place)
