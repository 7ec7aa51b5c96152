"""The picture of runs on a regression suite: fits with their intervals, groups, and scores."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import some
from tsa_jax.data.curves import X_RANGE, RegressionTasks
from tsa_jax.report import canvas, cluster_plots, plots, score_plots, seed_groups, tables
from tsa_jax.report.across_seeds import first_seed
from tsa_jax.report.canvas import Panel
from tsa_jax.report.runs import Results, Run, baseline_name, method_name, printable

_FITS_A_ROW, _MOST_GROUPS, _CURVES_A_GROUP, _MOST_DIFFERENCES = 3, 6, 30, 8


class _Model(NamedTuple):
    """A run's own model or its control, with its part of the run's results."""

    name: str
    results: Results
    part: Results
    colour: str


def overview(results: Results) -> bytes:
    """The PNG that a run leaves in its directory."""
    return _picture([Run("", results, {})])


def picture(runs: Sequence[Run]) -> bytes:
    """A PNG of the runs' scores. Runs on the same regression tasks also show fits and groups."""
    if len({run.results["metric"] for run in runs}) > 1:
        raise UserError("These runs have different metrics, so one picture cannot compare them.")
    return _picture(seed_groups.grouped(runs))


def _picture(runs: Sequence[Run]) -> bytes:
    firsts = [first_seed(run.results) for run in runs]
    drawn = [one for one in firsts if "fits" in one]
    if len(runs) == 1 and not drawn:
        return plots.overview(runs[0].results)
    drawn = [one for one in drawn if _points(one) == _points(drawn[0])]
    methods = [method_name(one["method"]) for one in firsts]
    if len(set(methods)) == len(runs):
        runs = [run._replace(name=name) for run, name in zip(runs, methods, strict=True)]
    models = _models(runs)
    fitted = [x for x in models if first_seed(x.results) in drawn and x.colour != canvas.GREY]
    count = len(drawn[0]["fits"]) if fitted else 0
    fits: list[Panel] = [functools.partial(_fit, fitted, i) for i in range(count)]
    width = max(_FITS_A_ROW, count // 2)
    rows = [fits[i : i + width] for i in range(0, count, width)]
    rows += [row for one in drawn if (row := _groups(one))]
    usage: list[Panel] = [functools.partial(_usage, one) for one in firsts if "usage" in one]
    scores = list(plots.score_panels(runs[0].results).values())
    lines = score_plots.line_count(runs[0].results)
    if len(runs) > 1:
        found = tables.comparisons(runs)[:_MOST_DIFFERENCES]
        scores, lines = (
            [functools.partial(score_plots.model_scores, models)],
            max(len(models), 2 * len(found)),
        )
        if found:
            scores.append(functools.partial(score_plots.run_differences, found))
    return canvas.png([scores + usage[:1], *rows], _title(runs, bool(drawn)), lines)


def _title(runs: Sequence[Run], fitted: bool) -> list[str]:
    """The task, if all runs have the same one."""
    subject = some(run.name for run in runs)
    detail = "Fits and clusters" if fitted else "Clusters"
    titles = [plots.title(subject, run.results, detail) for run in runs]
    task, note = zip(*titles, strict=True)
    return [
        task[0] if len(set(task)) == 1 else f"{subject}, on different tasks",
        note[0] if len(set(note)) == 1 else "Means with 95% intervals, also over seeds if several.",
    ]


def _models(runs: Sequence[Run]) -> list[_Model]:
    """Each run's model and control, with distinct colours until those run out, and then grey."""
    colours, models = iter(canvas.MODEL_COLOURS), []
    for name, results, _ in runs:
        parts = {printable(name): results}
        if control := results.get("control"):
            parts[f"{printable(name)}'s {baseline_name('control', control).lower()}"] = control
        models += [_Model(k, results, x, next(colours, canvas.GREY)) for k, x in parts.items()]
    return models


def _points(results: Results) -> list[object]:
    return [(fit["support_x"], fit["support_y"]) for fit in results["fits"]]


def _fit(models: Sequence[_Model], index: int, axes: Axes) -> None:
    """Draws one test task: its true curve, its support points, and each model's prediction."""
    task = first_seed(models[0].results)["fits"][index]
    x = np.linspace(*X_RANGE, len(task["truth"]))
    entries: dict[str, Artist] = {}
    entries["Truth"] = axes.plot(x, task["truth"], "--", color="black", lw=1, zorder=3)[0]
    for name, results, part, colour in models:
        fit = first_seed(results)["fits"][index]
        label = results["method"] if part is results else "control"
        if label in fit["curves"]:
            entries[name] = axes.plot(x, np.array(fit["curves"][label], float), color=colour)[0]
        if band := fit["bands"].get(label):
            shade = axes.fill_between(x, *np.array(band, float), color=colour, alpha=0.2, lw=0)
            entries[f"{name}, 90% interval"] = shade
    points = task["support_x"], task["support_y"]
    entries["Support"] = axes.plot(*points, "o", color="black", ms=4, zorder=4)[0]
    axes.set_title(f"A test task: {task['domain']}")
    if index == 0:
        low, high = axes.get_ylim()
        axes.set_ylim(low, high + 0.1 * (high - low) * ((len(entries) + 1) // 2))
        legend = axes.legend(entries.values(), entries, loc="upper left", ncols=2, fontsize=7)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _groups(results: Results) -> list[Panel]:
    """A panel for each of the most used clusters."""
    clusters = np.array(results.get("episode_clusters", []), int)
    sizes = np.bincount(clusters)
    used = np.argsort(-sizes, kind="stable")[: min(_MOST_GROUPS, np.count_nonzero(sizes))]
    return [functools.partial(_group, results, clusters, k, k == used[0]) for k in used]


def _group(results: Results, clusters: np.ndarray, cluster: int, first: bool, axes: Axes) -> None:
    """Draws the true curves of some of the tasks in one cluster."""
    config, x = results["config"], np.linspace(*X_RANGE, 101)
    tasks = RegressionTasks(config["dataset"][0], seed=config["seed"])
    members, families = np.flatnonzero(clusters == cluster), len(tasks.domains)
    for i in members[:_CURVES_A_GROUP]:
        curve = tasks.curve(results["split"], i, x)
        axes.plot(x, curve, color=canvas.GROUP_COLOURS[i % families], lw=0.8, alpha=0.7)
    shares = np.bincount(members % families) / len(members)
    for row, family in enumerate(np.argsort(-shares)[: np.count_nonzero(shares >= 0.05)]):
        words = f"{shares[family]:.0%} {tasks.domains[family]}"
        text = axes.text(0.04, 0.97 - 0.09 * row, words, va="top", transform=axes.transAxes)
        text.set(color=canvas.GROUP_COLOURS[family], backgroundcolor="#FFFFFFCC")
    axes.set(
        title=f"Cluster {cluster}: {len(members) / len(clusters):.0%} of tasks", ylim=(-12, 12)
    )
    if first:
        words = f"True curves that {printable(method_name(results['method']))} put together"
        axes.set_ylabel(words, parse_math=False, fontsize=8)


def _usage(results: Results, axes: Axes) -> None:
    cluster_plots.usage(results["usage"], axes)
    axes.set_title(f"{canvas.text(method_name(results['method']))}\n% of tasks in each cluster")
