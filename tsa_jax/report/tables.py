"""The report's tables: scores, paired differences and settings."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tsa_jax.core.settings import as_text
from tsa_jax.io.results import used_settings
from tsa_jax.learners.fallback import USAGES
from tsa_jax.report.across_seeds import each_seed, first_seed
from tsa_jax.report.markup import Table
from tsa_jax.report.runs import (
    Results,
    Run,
    baseline_name,
    budget,
    domain_baselines,
    higher_is_better,
    method_name,
    metric_name,
    metric_scale,
    task_name,
)
from tsa_jax.report.seed_intervals import mean_of_seeds, share_tasks
from tsa_jax.training.evaluation import Estimate, estimate

# Up to this many runs on the same episodes are compared in all pairs. More are each compared with
# the first.
ALL_PAIRS_UP_TO = 4


class Comparison(NamedTuple):
    """The paired difference `a` minus `b`, with its 95% interval.

    Attributes:
        results: The results of `a`.
        counted: What the interval is taken over, such as `3 seeds × 600`.
    """

    a: str
    b: str
    results: Results
    counted: str
    mean: float
    ci95: float | None


def score(metric: str, mean: float, ci95: float | None, *, signed: bool = False) -> str:
    """`58.10 ± 0.90`, in the metric's unit."""
    scale, digits = metric_scale(metric), 2 if metric == "accuracy" else 3
    if scale == 1 and ci95 and 0 < ci95 < 0.001:
        digits = min(8, 1 - math.floor(math.log10(ci95)))
    text = f"{mean * scale:{'+' if signed else ''}.{digits}f}".replace("-", "−")
    return text if ci95 is None else f"{text} ± {ci95 * scale:.{digits}f}"


def paired_difference(first: Results, second: Results) -> Estimate | None:
    """`first` minus `second`, episode by episode; None unless they share their episodes."""
    if _episodes(first) is None or _episodes(first) != _episodes(second):
        return None
    gaps = np.subtract(first["per_episode"], second["per_episode"])
    return estimate(gaps, len(first.get("by_domain", ())) or 1)


def paired_by_seed(
    first: Results, second: Results
) -> tuple[tuple[float, float | None], int] | None:
    """`first` minus `second`, paired by seed and by episode.

    The interval covers the episodes, and the seeds if there are several. Two single runs need not
    have the same seed, only the same episodes.

    Returns:
        `((mean, ci95), the number of paired seeds)`, or None if nothing can be paired.
    """
    ours, theirs = each_seed(first), each_seed(second)
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    pairs = [(first_seed(first), first_seed(second))] if len(ours) == len(theirs) == 1 else pairs
    found = [(a, gap) for a, b in pairs if (gap := paired_difference(a, b))]
    if len(found) < 2:
        return (found[0][1], 1) if found else None
    records, gaps = zip(*found, strict=True)
    means, intervals = zip(*gaps, strict=True)
    return mean_of_seeds(means, intervals, share_tasks(records)), len(found)


def _episodes(results: Results) -> tuple[str, str, int] | None:
    if not results.get("episode_set"):
        return None
    return results["episode_set"], results["metric"], len(results["per_episode"])


def _counted(results: Results, seeds: int | None = None, split: str = "") -> str:
    """`600`, or `3 seeds × 139 test tasks`."""
    one, seeds = first_seed(results), seeds or len(each_seed(results))
    text = f"{len(one['per_episode']):,}"
    if seeds > 1:
        text = f"{seeds} seeds × {text}"
    if split:
        text += f" {split}"
    return f"{text} tasks" if "table" in one else text


def results_table(runs: Sequence[Run]) -> Table:
    """One row a run or a group of seeds, and one for each control. The runs share a metric."""
    metric, rows = runs[0].results["metric"], []
    for name, results, _ in runs:
        setting = [" + ".join(results["by_domain"]), task_name(results)]
        setting += [results["bn_mode"]] if metric == "accuracy" else []
        counted = _counted(results, split=results["split"])
        scored = [(method_name(results["method"]), budget(results), results)]
        base = method_name(results["method"].removeprefix("tsa_"))
        for role, part in domain_baselines(results).items():
            title = baseline_name(role, part)
            if role == "frozen":
                scored.append((title, "0", part))
            else:
                scored.append((f"{base} {title.lower()}", budget(results), part))
        for method, steps, part in scored:
            rows.append(
                [name, method, *setting, steps, counted, score(metric, part["mean"], part["ci95"])]
            )
    mode = ["Batch norm"] if metric == "accuracy" else []
    header = ["Run", "Method", "Data", "Task", *mode, "Steps", "Episodes", metric_name(metric)]
    return Table(header, rows, numbers=3)


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    """Each run against its baselines, then against other runs scored on the same episodes."""
    found: list[Comparison] = []
    groups: list[list[Run]] = []
    for run in runs:
        for role, part in domain_baselines(run.results).items():
            gap, name = (part["difference"], part["difference_ci95"]), baseline_name(role, part)
            found.append(
                Comparison(
                    run.name, f"its {name.lower()}", run.results, _counted(run.results), *gap
                )
            )
        met = (x for x in groups if any(paired_by_seed(run.results, one.results) for one in x))
        if group := next(met, None):
            group.append(run)
        else:
            groups.append([run])
    for group in groups:
        for b, a in itertools.combinations(group, 2):
            wanted = len(group) <= ALL_PAIRS_UP_TO or b is group[0]
            if wanted and (paired := paired_by_seed(a.results, b.results)):
                gap, seeds = paired
                found.append(
                    Comparison(a.name, b.name, a.results, _counted(a.results, seeds), *gap)
                )
    return found


def paired_table(runs: Sequence[Run]) -> Table:
    """The `comparisons`, with the better side of each."""
    rows = []
    for a, b, results, counted, mean, ci95 in comparisons(runs):
        metric, better = results["metric"], "A" if (mean > 0) == higher_is_better(results) else "B"
        better = better if ci95 is not None and abs(mean) > ci95 else "Unresolved"
        unit = "Accuracy, points" if metric == "accuracy" else metric_name(metric)
        rows.append([a, b, unit, counted, score(metric, mean, ci95, signed=True), better])
    return Table(["A", "B", "Metric", "Episodes", "A − B", "Better"], rows, numbers=3)


def domain_table(results: Results) -> Table:
    """One run's score on each domain, beside those of its control and its baselines."""
    metric, others, rows = results["metric"], domain_baselines(results), []
    for domain, part in results["by_domain"].items():
        rows.append([domain, score(metric, part["mean"], part["ci95"])])
        for theirs in (baseline["by_domain"][domain] for baseline in others.values()):
            rows[-1] += [
                score(metric, theirs["mean"], theirs["ci95"]),
                score(metric, theirs["difference"], theirs["difference_ci95"], signed=True),
            ]
    header = ["Domain", metric_name(metric)]
    header += [
        cell for item in others.items() for cell in (baseline_name(*item), "Paired difference")
    ]
    return Table(header, rows, numbers=len(header) - 1)


def answered_table(results: Results) -> Table:
    """The share of each domain's tasks that an adapter answered, or the frozen network."""
    header = ["% of tasks answered by", "an adapter", "frozen: no gain", "frozen: far from all"]
    rows = [
        [domain, *(f"{100 * shares[usage]:.0f}" for usage in USAGES)]
        for domain, shares in results["adapters"]["answered"].items()
    ]
    return Table(header, rows, numbers=3)


def flags(results: Results) -> str:
    """A run's settings as flags."""
    return " ".join(f"--{name}={as_text(value)}" for name, value in used_settings(results).items())
