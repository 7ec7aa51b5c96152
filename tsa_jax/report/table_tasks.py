"""The summary of a run on a table: how it compares with baselines, and how tasks cluster."""

from tsa_jax.core.notices import counted, some
from tsa_jax.report.markup import Table, escape
from tsa_jax.report.runs import Results, higher_is_better, metric_name, printable
from tsa_jax.report.tables import score

# A task is marked as unsettled if a smaller share of its episodes went to its cluster.
_FIRM = 0.75
_ONE_GROUP = "In the model that the run keeps, all tasks share one initialization."


def interval_note(results: Results) -> str:
    """What was scored, and what the intervals count."""
    table = results["table"]
    if "by_period" in table:
        periods = counted(len(table["by_period"]), "period")
        return (
            f"Forecasts of the next {counted(table['horizon'], 'row')}, by models trained on "
            f"earlier dates. Intervals count {len(table['tasks']):,} tasks and {periods}."
        )
    how = f"by {table['folds']}-fold cross-validation" if table["folds"] > 1 else "held out"
    return f"Intervals count {len(table['tasks']):,} {results['split']} tasks, {how}."


def ranked_baselines(results: Results) -> dict[str, Results]:
    """The control and the simple baselines, the best first."""
    found = results.get("baselines", {})
    found = found | {"control": results["control"]} if "control" in results else found
    best = sorted(found, key=lambda name: found[name]["mean"], reverse=higher_is_better(results))
    return {name: found[name] for name in best}


def simple_baselines(results: Results) -> dict[str, Results]:
    """The baselines that are not the model itself in another form, the best first."""
    ranked = ranked_baselines(results).items()
    return {name: one for name, one in ranked if name not in ("control", "model_alone")}


def baselines_table(results: Results) -> Table:
    """The method and each baseline, with their difference task by task."""
    metric = results["metric"]
    rows = [[results["method"], score(metric, results["mean"], results["ci95"]), ""]]
    for name, baseline in ranked_baselines(results).items():
        lead = score(metric, baseline["difference"], baseline["difference_ci95"], signed=True)
        rows.append([name, score(metric, baseline["mean"], baseline["ci95"]), lead])
    return Table(["With 95% intervals", metric_name(metric), "method − this"], rows, numbers=2)


def findings(results: Results) -> list[str]:
    """Sentences on the best baseline, the intervals' coverage, and folds that kept one cluster."""
    table, lines = results["table"], [winner(results)] if "baselines" in results else []
    if "coverage90" in results:
        lines.append(f"The 90% intervals held {results['coverage90']:.1%} of the targets.")
    if log_mse := table.get("log_mse"):
        lines.append(f"The MSE of the logarithm is {score('mse', **log_mse)}.")
    if len(periods := table.get("by_period", ())) > 1:
        scores = ", ".join(f"{value:,.4g}" for value in periods)
        lines.append(f"From the earliest period to the latest, the scores are {scores}.")
    if kept := [name for name in table.get("kept_baselines", ()) if name]:
        where = f" in {len(kept)} of the folds" if table["folds"] > 1 else ""
        lines.append(
            f"A baseline validated better and answered in the model's place{where}: "
            f"{some(dict.fromkeys(kept))}. The row model_alone has the score without that."
        )
    if single := table.get("clusters", []).count(1):
        where = f" in {single} of the folds" if table["folds"] > 1 else ""
        lines.append(f"One initialization was kept in place of clusters{where}.")
    return lines


def group_lines(results: Results) -> list[str]:
    """The first few tasks of each cluster."""
    lines = [f"  cluster {i} ({len(names):,}): {some(names, 16)}" for i, names in _groups(results)]
    return ["Tasks that fell together:", *lines] if len(lines) > 1 else [_ONE_GROUP]


def html(results: Results) -> list[str]:
    """The report's paragraphs and tables. A page is made to be shared, so it names no task."""
    text = " ".join([*findings(results), interval_note(results)])
    parts = [f"<p>{escape(text)}</p>", baselines_table(results).html()]
    rows = [
        [str(i), f"{len(group):,}", f"{sum(share < _FIRM for share in group.values()):,}"]
        for i, group in enumerate(results["table"].get("together", ()))
        if group
    ]
    if len(rows) == 1:
        parts.append(f"<p>{_ONE_GROUP}</p>")
    elif rows:
        note = (
            "How many tasks fell together, under the model that the run keeps. A task is unsettled "
            "if it often went elsewhere when other rows of it were known. This page names no task: "
            "the names are in the run's results.json, under table.together."
        )
        header = ["Cluster", "Tasks", "Unsettled"]
        parts += [f"<p>{escape(note)}</p>", Table(header, rows, numbers=2).html()]
    return parts


def winner(results: Results) -> str:
    """Whether the method beat the best simple baseline, by their difference task by task."""
    name, best = next(iter(simple_baselines(results).items()))
    gain = best["difference"] * (1 if higher_is_better(results) else -1)
    ours, margin = results["method"], best["difference_ci95"]
    size = f"by {score(results['metric'], abs(gain), margin)}"
    if gain > margin:
        return f"{ours} won: it beats the best simple baseline, {name}, {size}."
    if gain < -margin:
        return f"A simple baseline won: {name} beats {ours} {size}."
    ahead, behind = (ours, name) if gain > 0 else (name, ours)
    return f"A tie: {ahead} is ahead of {behind} {size}, which is within the interval."


def _groups(results: Results) -> list[tuple[int, list[str]]]:
    """The clusters that have tasks, with the names of those."""

    def names(group: dict[str, float]) -> list[str]:
        ordered = sorted(group, key=lambda name: (len(name) if name.isdigit() else 0, name))
        return [printable(f"{name}?" if group[name] < _FIRM else name) for name in ordered]

    groups = results["table"].get("together", ())
    return [(i, names(group)) for i, group in enumerate(groups) if group]
