"""Which panels a run gets, in its picture and in the report."""

import functools
import pathlib

from tsa_jax.core.notices import some
from tsa_jax.report import score_plots
from tsa_jax.report.across_seeds import each_seed, first_seed
from tsa_jax.report.canvas import Panel, png
from tsa_jax.report.cluster_plots import cluster_panels
from tsa_jax.report.progress_plots import inner_panels, learning_panels
from tsa_jax.report.runs import Results, Run, method_name, task_with_mode


def overview(results: Results) -> bytes:
    """A PNG of the task, the scores, the paired differences and the clusters."""
    clusters = list(cluster_panels(first_seed(results)).values())
    rows = [row for row in (list(score_panels(results).values()), clusters) if row]
    if len(rows[0]) == 1:
        rows = [rows[0] + clusters]
    heading = title(method_name(results["method"]), results, "Clusters" if clusters else "")
    return png(rows, heading, score_plots.line_count(results))


def title(subject: str, results: Results, of_one_seed: str = "") -> list[str]:
    """A figure's two title lines: what was scored, and what the intervals cover.

    Args:
        of_one_seed: The name of the panels that show only the first seed, such as "Clusters".
    """
    first, seeds = first_seed(results), list(each_seed(results))
    split, config = results["split"], results["config"]
    if "table" in first:
        data = f"{config['target_column']} in {pathlib.PurePath(config['dataset'][0]).name}"
        count = f"{len(first['table']['tasks']):,} {split} tasks"
    else:
        data = some(results["by_domain"], 8)
        count = f"{results['episodes']:,} {split} episodes"
        if len(results["by_domain"]) > 1:
            count += " a domain"
    note = f"Means of {count}, with 95% intervals."
    if len(seeds) > 1:
        note = f"Means of {len(seeds)} seeds, each on {count}, with 95% intervals over both."
        if of_one_seed:
            note += f" {of_one_seed} are those of seed {seeds[0]}."
    return [f"{subject} on {data}: {task_with_mode(results)}", note]


def score_panels(results: Results) -> dict[str, Panel]:
    """The scores, and the paired differences if the run has baselines."""
    panels: dict[str, Panel] = {"Scores": functools.partial(score_plots.own_scores, results)}
    if score_plots.baselines_of(results):
        panels["Paired differences"] = functools.partial(score_plots.own_differences, results)
    return panels


def run_panels(run: Run) -> dict[str, Panel]:
    """Every panel that the report shows under a run's tables, by description."""
    panels = learning_panels(run)
    if "table" in run.results and score_plots.baselines_of(run.results):
        panels["Differences from the baselines"] = score_panels(run.results)["Paired differences"]
    return panels | cluster_panels(run.results) | inner_panels(run.results)
