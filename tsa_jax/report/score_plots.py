"""Panels of means with their intervals: scores beside chance, and paired differences."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from tsa_jax.data.curves import SUITES, RegressionTasks
from tsa_jax.report import canvas, table_tasks, tables
from tsa_jax.report.across_seeds import each_seed, first_seed
from tsa_jax.report.runs import (
    Results,
    Run,
    baseline_name,
    domain_baselines,
    higher_is_better,
    method_name,
    metric_name,
    metric_scale,
    task_name,
)

CHANCE, GUESS, NOISE = "Chance", "Chance: the support's mean", "Noise alone"


class Point(NamedTuple):
    """An estimate in a row of a panel. Points of one `series` share an entry of the legend."""

    row: int
    mean: float
    ci95: float | None
    colour: str
    marker: str = "o"
    series: str = ""


def baselines_of(results: Results) -> dict[str, Results]:
    """Every control and baseline that was scored on the run's episodes, by name."""
    on_a_table = "table" in first_seed(results)
    return table_tasks.ranked_baselines(results) if on_a_table else domain_baselines(results)


def line_count(results: Results) -> int:
    """How many lines of numbers `own_scores` writes, which sets the panel's height."""
    return len(_domains(results)) * (1 + len(baselines_of(results)))


def own_scores(results: Results, axes: Axes) -> None:
    """A run's score and its baselines', overall and on each domain."""
    models = {canvas.METHOD: results} | baselines_of(results)
    names = {role: baseline_name(role, part) for role, part in models.items()}
    names[canvas.METHOD] = method_name(results["method"])
    if "table" in first_seed(results):  # It has one domain, and many baselines.
        rows = [(names[role], results, part, canvas.look(role)[0]) for role, part in models.items()]
        return model_scores(rows, axes)
    domains = _domains(results)
    points = [
        Point(row, *_estimate(_within(part, domain)), *canvas.look(role), names[role])
        for role, part in models.items()
        for row, domain in enumerate(domains.values())
    ]
    levels = [reference_levels(results, domain) for domain in domains.values()]
    _scores(axes, list(domains), points, results, levels)


def own_differences(results: Results, axes: Axes) -> None:
    """A run minus each of its baselines, overall and on each domain."""
    baselines, domains = baselines_of(results), _domains(results)
    if "table" in first_seed(results):
        labels = [baseline_name(role, part) for role, part in baselines.items()]
        points = [Point(i, *_gap(part), "black") for i, part in enumerate(baselines.values())]
    else:
        labels = list(domains)
        points = [
            Point(
                row,
                *_gap(_within(part, x)),
                "black",
                canvas.look(role)[1],
                baseline_name(role, part),
            )
            for role, part in baselines.items()
            for row, x in enumerate(domains.values())
        ]
    only = baseline_name(*next(iter(baselines.items()))) if len(baselines) == 1 else "each baseline"
    _differences(axes, labels, points, results)
    axes.set_title(f"{canvas.text(method_name(results['method']))} − {canvas.text(only.lower())}")


def run_scores(runs: Sequence[Run], axes: Axes) -> None:
    """A line for each run, with its control. The runs share a metric."""
    points = [
        Point(row, *_estimate(part), *canvas.look(role), series)
        for row, run in enumerate(runs)
        for role, series, part in (
            (canvas.METHOD, "Run", run.results),
            ("control", "Its control", run.results.get("control")),
        )
        if part
    ]
    levels = [reference_levels(run.results) for run in runs]
    _scores(axes, [run.name for run in runs], points, runs[0].results, levels)


def model_scores(models: Sequence[tuple[str, Results, Results, str]], axes: Axes) -> None:
    """A line for each model, given as (name, its run's results, its own scores, colour)."""
    points = [Point(i, *_estimate(part), colour) for i, (*_, part, colour) in enumerate(models)]
    levels = [reference_levels(results) for _, results, _, _ in models]
    _scores(axes, [name for name, *_ in models], points, models[0][1], levels)


def run_differences(found: Sequence[tables.Comparison], axes: Axes) -> None:
    """A line for each comparison. They share a metric."""
    points = [Point(row, one.mean, one.ci95, "black") for row, one in enumerate(found)]
    _differences(axes, [""] * len(found), points, found[0].results)
    labels = [f"{canvas.text(one.a)}\n− {canvas.text(one.b)}" for one in found]
    axes.set_yticks(range(len(found)), labels)
    axes.set_title("Paired differences")


def reference_levels(results: Results, domain: str | None = None) -> dict[str, float]:
    """The scores of chance and of irreducible noise, where known, for one domain or all."""
    if results["metric"] == "auc":
        return {CHANCE: 0.5}
    ways = re.match(r"(\d+)(?: to (\d+))?-way", task_name(results))
    if ways and results["metric"] == "accuracy":
        return {CHANCE: float(np.mean(1 / np.arange(int(ways[1]), int(ways[2] or ways[1]) + 1)))}
    suite = SUITES.get(results["config"]["dataset"][0])
    if suite is None or results["metric"] != "mse":
        return {}
    guesses = [_guess(one, domain) for one in each_seed(results).values()]
    return {GUESS: float(np.mean(guesses))} | ({NOISE: suite.noise**2} if suite.noise else {})


def _guess(results: Results, domain: str | None) -> float:
    """The error of predicting the mean of the support's targets, on the episodes scored."""
    config = results["config"]
    shape = {name: config[name] for name in ("shots", "queries", "seed")}
    tasks = RegressionTasks(config["dataset"][0], **shape)
    indices = np.arange(len(results["per_episode"]))
    if domain:
        indices = indices[tasks.domains.index(domain) :: len(tasks.domains)]
    support, query = tasks.sample(results["split"], indices)
    return float(np.square(query.targets - support.targets.mean(1, keepdims=True)).mean())


def _domains(results: Results) -> dict[str, str | None]:
    """Each line's label, and its domain. That of all the domains together is None."""
    names = list(results["by_domain"])
    return {names[0]: None} if len(names) == 1 else {"All domains": None} | {x: x for x in names}


def _within(part: Results, domain: str | None) -> Results:
    return part if domain is None else part["by_domain"][domain]


def _estimate(part: Results) -> tuple[float, float | None]:
    return part["mean"], part["ci95"]


def _gap(part: Results) -> tuple[float, float | None]:
    return part["difference"], part["difference_ci95"]


def _scores(
    axes: Axes,
    labels: Sequence[str],
    points: Sequence[Point],
    results: Results,
    levels: Sequence[Mapping[str, float]],
) -> None:
    metric, style = results["metric"], {NOISE: ":"}
    entries = _points(axes, labels, points, metric, signed=False)
    for row, named in enumerate(levels):
        for name, level in named.items():
            x, y = [level * metric_scale(metric)] * 2, [row - 0.5, row + 0.5]
            (entries[name],) = axes.plot(x, y, color=canvas.GREY, ls=style.get(name, "--"), lw=1)
    if GUESS in entries:  # Errors span orders of magnitude from there.
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(title="Scores", xlabel=metric_name(metric))
    if entries:
        canvas.legend_below(axes, list(entries.items()), 34, 2 if GUESS in entries else 3)


def _differences(
    axes: Axes, labels: Sequence[str], points: Sequence[Point], results: Results
) -> None:
    metric, side = results["metric"], "right" if higher_is_better(results) else "left"
    entries = _points(axes, labels, points, metric, signed=True)
    axes.axvline(0, color="black", lw=0.8)
    unit = "points" if metric == "accuracy" else metric_name(metric)
    axes.set_xlabel(f"Paired difference, {unit}; {side} is better")
    if len(entries) > 1:
        canvas.legend_below(axes, list(entries.items()), 34, 3)


def _points(
    axes: Axes, labels: Sequence[str], points: Sequence[Point], metric: str, signed: bool
) -> dict[str, Any]:
    """Draws the points, and writes their values in the margin. Returns the legend's entries."""
    scale, entries = metric_scale(metric), {}
    for row in range(len(labels)):
        here = [point for point in points if point.row == row]
        heights = row + (np.arange(len(here)) - (len(here) - 1) / 2) * 0.8 / len(here)
        for point, y in zip(here, heights, strict=True):
            error = scale * np.nan_to_num(point.ci95 or 0.0, posinf=0)
            look: Any = {"fmt": point.marker, "ms": 4.5, "color": point.colour, "lw": 1.2}
            entries[point.series] = axes.errorbar(scale * point.mean, y, xerr=error, **look).lines[
                0
            ]
            figure = tables.score(metric, point.mean, point.ci95, signed=signed)
            place = axes.get_yaxis_transform()
            axes.text(1.02, y, figure, transform=place, va="center", c=point.colour, size=8)
    axes.set_yticks(range(len(labels)), map(canvas.text, labels))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")
    entries.pop("", None)
    return entries
