"""Panels of progress: over the outer steps of each phase, and over inner steps."""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from tsa_jax.report import canvas
from tsa_jax.report.canvas import Panel
from tsa_jax.report.runs import Curve, Results, Run, method_name, metric_name, metric_scale

_FIRST = {"warm_start": "warm start", "meta": "meta-training"}
_LATER = "supervised, in clusters", "after clustering", "LoRA inside the network"
_MOST_POINTS = 40


def learning_panels(run: Run) -> dict[str, Panel]:
    """A panel for each stage, since their lengths and their losses differ too much to share axes.

    TSA and its controls share a stage.
    """
    panels: dict[str, Panel] = {}
    for kind, title in (("loss", "Loss"), ("val", "Validation")):
        stages: dict[str, dict[str, Curve]] = {name: {} for name in (*_FIRST.values(), *_LATER)}
        for (phase, logged), curve in run.curves.items():
            if logged == kind:
                stage, model = _stage_and_model(phase)
                stages[stage][model] = curve
        for stage, curves in stages.items():
            if curves:
                name = f"{title}: {stage}"
                panels[name] = functools.partial(_learning_curves, run.results, curves, kind, name)
    return panels


def _stage_and_model(phase: str) -> tuple[str, str]:
    """The wide control has first phases of its own, such as `control_meta`."""
    for first, stage in _FIRST.items():
        if phase.endswith(first):
            return stage, phase.removesuffix(f"_{first}")
    supervised, meta, lora = _LATER
    if phase.endswith("_lora"):
        return lora, phase.removesuffix("_lora")
    return supervised if phase.endswith("_warm") else meta, phase.removesuffix("_warm")


def inner_panels(results: Results) -> dict[str, Panel]:
    """Support loss and query score against inner steps, where the run has them."""
    panels: dict[str, Panel] = {}
    if results.get("inner_curves"):
        for kind, title in (("support_loss", "Support loss"), ("query_metric", "Query score")):
            title += " against inner steps"
            panels[title] = functools.partial(_inner_curves, results, kind, title)
    return panels


def _learning_curves(
    results: Results, curves: dict[str, Curve], kind: str, title: str, axes: Axes
) -> None:
    metric, entries = results.get("val_metric") or results["metric"], []
    for phase, curve in curves.items():
        points = np.array(sorted(curve.items()))
        if kind == "loss" and len(points) > _MOST_POINTS:  # Means of neighbours show the trend.
            points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
        values = points[:, 1] * (metric_scale(metric) if kind == "val" else 1)
        if phase in _FIRST and results["method"].startswith("tsa_"):
            label, (colour, marker) = "One initialization", (canvas.GREY, "o")
        elif phase in (*_FIRST, "tsa", "model"):
            label, (colour, marker) = method_name(results["method"]), canvas.look(canvas.METHOD)
        else:
            label, (colour, marker) = phase.replace("_", " ").capitalize(), canvas.look(phase)
        marker = marker if len(points) <= 30 else ""
        entries.append((label, *axes.plot(points[:, 0], values, c=colour, marker=marker, ms=3)))
    low, high = axes.get_ylim()
    if high - low < 1e-3 * abs(high):  # A flat curve: do not magnify its rounding errors.
        axes.set_ylim(low - 0.05 * abs(low), high + 0.05 * abs(high))
    ylabel = metric_name(metric) if kind == "val" else "Training loss"
    axes.set(title=title, xlabel="Step of this phase", ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    canvas.legend(axes, entries)


def _inner_curves(results: Results, kind: str, title: str, axes: Axes) -> None:
    inner, query = results["inner_curves"], kind == "query_metric"
    metric = results.get("val_metric") or results["metric"]
    scale, entries = metric_scale(metric) if query else 1, []
    # So TSA and its control get the colours that they have in the other panels.
    labels = sorted(inner["curves"], key=lambda x: (x[:3].lower() != "tsa", x.lower() != "control"))
    for label, colour in zip(labels, canvas.MODEL_COLOURS, strict=False):
        curve = inner["curves"][label]
        values = scale * np.array(curve[kind], float)
        lines = axes.plot(inner["steps"], values, "o-", color=colour, ms=2.5)
        entries.append(("Control" if label == "control" else method_name(label), *lines))
        if query:
            error = scale * np.array(curve["ci95"], float)
            band = values - error, values + error
            axes.fill_between(inner["steps"], *band, color=colour, alpha=0.18, linewidth=0)
    axes.set(
        title=title,
        xlabel=f"Inner steps ({inner['episodes']:,} {canvas.text(inner['split'])} episodes)",
        ylabel=metric_name(metric) if query else "Loss",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(axes, entries)
