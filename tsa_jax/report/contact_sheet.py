"""One HTML page of labelled images, least confident first. It has no scripts or links to load."""

import base64
import io
import pathlib
from collections.abc import Sequence

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted
from tsa_jax.data.images.image_files import open_image
from tsa_jax.learners.leave_one_out import LeaveOneOut
from tsa_jax.report.markup import escape

LIMIT = 500  # Pictures in a section, which keeps the page to a few megabytes.
_START = '<!DOCTYPE html><html lang="en" class="tsa-jax-sheet"><head><meta charset="utf-8">'
EARLIER = _START.encode()
_SIDE = 220
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0; }
main { max-width: 1320px; margin: 0 auto; padding: 2rem 1.25rem; overflow-wrap: anywhere; }
h1 { font-size: 1.7rem; margin: 0 0 .25rem; }
h2 { font-size: 1.2rem; margin: 1.6rem 0 .4rem; padding-top: 1rem; border-top: 1px solid #dde2e8; }
p { margin: .4rem 0 .8rem; max-width: 58rem; }
.sheet { display: grid; gap: 1.2rem 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(45%, 190px), 1fr)); }
figure { margin: 0; break-inside: avoid; font-size: .85rem; line-height: 1.35; }
img { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #f1f3f6; }
.bar { height: 5px; margin-bottom: .35rem; background: #dde2e8; }
.bar div { height: 100%; background: #0063a0; }
.answer { display: flex; justify-content: space-between; gap: .5rem; }
.answer span:last-child { white-space: nowrap; font-variant-numeric: tabular-nums; }
.first { font-weight: 600; color: #1c2430; }
figcaption { color: #566170; }
small { display: block; margin-top: .2rem; }
"""


def contact_sheet(
    paths: Sequence[object],
    answers: Sequence[Sequence[tuple[str, float]]],
    check: LeaveOneOut | None = None,
) -> str:
    """The page for these files, each with its labels and their probabilities, the likeliest first.

    With `check`, the examples that look mislabelled come before them.
    """
    count = len(answers)
    title = f"{counted(count, 'image')} labelled by tsa-jax"
    page = [
        _START,
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{title}</title>',
        f"<style>{_STYLE}</style></head><body><main><h1>{title}</h1>",
        f"<p>{escape(_tally([row[0][0] for row in answers]))}</p>",
    ]
    if check:
        page.append(f"<p>{escape(check.describe())}</p>")
    if check and check.suspects:
        cards = [
            _card(
                x.name, x.probability, [(f"Filed as {x.label}", None), (x.likelier, x.probability)]
            )
            for x in check.suspects[:LIMIT]
        ]
        page += ["<h2>Examples that look mislabelled</h2>", _grid(cards)]
    order = np.argsort([row[0][1] for row in answers], kind="stable")[:LIMIT]
    cards = [_card(str(paths[i]), answers[i][0][1], answers[i]) for i in order]
    shown = f"The {LIMIT} least sure answers" if count > LIMIT else "Answers, least sure first"
    page += [f"<h2>{shown}</h2>", _grid(cards)]
    return "\n".join([*page, "</main></body></html>\n"])


def _tally(labels: Sequence[str], limit: int = 20) -> str:
    names, counts = np.unique(labels, return_counts=True)
    parts = [f"{names[i]}: {counts[i]:,}" for i in np.argsort(-counts, kind="stable")[:limit]]
    if len(names) > limit:
        parts.append("…")
    return " · ".join(parts)


def _card(name: str, sure: float, lines: Sequence[tuple[str, float | None]]) -> str:
    answers = "".join(
        f'<div class="answer{" first" if i == 0 else ""}"><span>{escape(label)}</span>'
        f"<span>{'' if probability is None else f'{probability:.0%}'}</span></div>"
        for i, (label, probability) in enumerate(lines)
    )
    return (
        f'<figure title="{escape(name)}"><img alt="{escape(name)}" src="{_thumbnail(name)}">'
        f'<div class="bar"><div style="width:{sure:.0%}"></div></div>'
        f"<figcaption>{answers}<small>{escape(pathlib.Path(name).name)}</small></figcaption></figure>"
    )


def _thumbnail(path: str) -> str:
    """A small JPEG as a data URL, without the photo's tags; empty for one inside an archive."""
    try:
        image = open_image(pathlib.Path(path), side=_SIDE)
    except UserError:
        return "data:,"
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _grid(cards: Sequence[str]) -> str:
    return '<div class="sheet">\n' + "\n".join(cards) + "\n</div>"
