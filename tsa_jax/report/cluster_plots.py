"""Panels of the clusters: which domains use them, and where their tasks' signatures lie."""

import functools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tsa_jax.report import canvas
from tsa_jax.report.canvas import Panel
from tsa_jax.report.runs import Results

_MOST_POINTS = 1500
_MOST_LABELS = 16
_MARKERS = "o^sDvP*X<>"


def cluster_panels(results: Results) -> dict[str, Panel]:
    """The heat map of usage and the map of signatures, where the run has them."""
    panels: dict[str, Panel] = {}
    if results.get("usage"):
        panels["Cluster usage by domain"] = functools.partial(usage, results["usage"])
    if points := (results.get("clustering") or {}).get("map"):
        panels["Task signatures"] = functools.partial(_signature_map, points)
    return panels


def usage(by_domain: dict[str, list[float]], axes: Axes) -> None:
    """The share of each domain's tasks in each cluster."""
    shares = 100 * np.array(list(by_domain.values()))
    domains, clusters = shares.shape
    edges = np.arange(clusters + 1) - 0.5, np.arange(domains + 1) - 0.5
    axes.grid(False)
    numbered = clusters <= _MOST_LABELS and domains <= _MOST_LABELS
    style: dict[str, Any] = {"vmax": 125, "edgecolors": "#DDDDDD", "lw": 0.5} if numbered else {}
    mesh = axes.pcolormesh(*edges, shares, cmap="Greys", vmin=0, **style)
    if not numbered:
        axes.figure.colorbar(mesh, ax=axes)
    else:
        for (row, column), share in np.ndenumerate(shares):
            colour, size = "white" if share > 65 else "black", 9 if clusters <= 8 else 7
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", c=colour, size=size)
    axes.set_xticks(range(0, clusters, -(-clusters // 12)))
    axes.set_yticks(range(domains), map(canvas.text, by_domain))
    axes.set(title="Cluster usage (% of tasks)", xlabel="Cluster", ylim=(domains - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _signature_map(points: dict[str, list[Any]], axes: Axes) -> None:
    """Colour is the domain, or the cluster if there is one domain. Shape is always the cluster."""
    xy, clusters = np.reshape(points["xy"], (-1, 2)), np.array(points["cluster"])
    by = "domain" if len(set(points["domain"])) > 1 else "cluster"
    groups = list(dict.fromkeys(points[by])) if by == "domain" else sorted(set(points[by]))
    # With more groups than colours, none has one.
    coloured = len(groups) <= len(canvas.GROUP_COLOURS)
    palette = canvas.GROUP_COLOURS if coloured else [canvas.GREY] * len(groups)
    colours = dict(zip(groups, palette, strict=False))
    # A random subset and order, so that no domain is dropped or hidden behind another.
    order = np.random.default_rng(0).permutation(len(xy))[:_MOST_POINTS]
    numbered = 1 < len(set(clusters)) <= _MOST_LABELS
    for cluster in np.unique(clusters) if numbered else [None]:
        shown = order if cluster is None else order[clusters[order] == cluster]
        (x, y), tints = xy[shown].T, [colours[points[by][i]] for i in shown]
        marker = _MARKERS[(cluster or 0) % len(_MARKERS)]
        axes.scatter(x, y, s=10, c=tints, marker=marker, alpha=0.7, lw=0)
        if numbered:
            box = {"boxstyle": "circle", "fc": "white", "ec": "black", "lw": 0.5, "pad": 0.2}
            middle = tuple(np.median(xy[clusters == cluster], axis=0))
            axes.annotate(str(cluster), middle, ha="center", va="center", size=7, bbox=box)
    title = "Task signatures, with cluster numbers" if numbered else "Task signatures"
    axes.set(title=title, xticks=[], yticks=[])
    if coloured and by == "domain":
        dots = [(str(g), Line2D([], [], marker="o", ms=5, ls="", c=colours[g])) for g in groups]
        canvas.legend_below(axes, dots, 4, 3)
