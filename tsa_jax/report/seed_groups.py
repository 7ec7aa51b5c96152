"""Grouping runs that differ only in seed, and the tables that describe the groups."""

import posixpath
from collections.abc import Sequence

from tsa_jax.core.settings import as_text
from tsa_jax.io.seed_folders import folder_name
from tsa_jax.report import across_seeds
from tsa_jax.report.across_seeds import each_seed, seed_of
from tsa_jax.report.markup import Table
from tsa_jax.report.runs import (
    Results,
    Run,
    baseline_name,
    domain_baselines,
    method_name,
    metric_name,
)
from tsa_jax.report.tables import score


def grouped(runs: Sequence[Run]) -> list[Run]:
    """One run for each group, in the order given. A run that is alone in its group is unchanged."""
    groups: list[list[Run]] = []
    for run in runs:
        if home := next((group for group in groups if _belongs(run, group)), None):
            home.append(run)
        else:
            groups.append([run])
    return [_joined(group) if len(group) > 1 else group[0] for group in groups]


def _belongs(run: Run, group: Sequence[Run]) -> bool:
    seed, taken = seed_of(run.results), [seed_of(other.results) for other in group]
    new = None not in (seed, *taken) and seed not in taken
    return new and not across_seeds.differences([run.results, group[0].results])


def _joined(group: Sequence[Run]) -> Run:
    """Combines a group into one run, named after its seeds' directory or else its members."""
    ends = [posixpath.split(run.name) for run in group]
    seeded = [name for _, name in ends] == [folder_name(seed_of(run.results)) for run in group]
    names = dict.fromkeys(
        parent if seeded and parent else run.name
        for (parent, _), run in zip(ends, group, strict=True)
    )
    return Run(", ".join(names), across_seeds.combine([run.results for run in group]), {})


def settings_table(groups: Sequence[Run]) -> Table:
    """A row for each setting on which the groups disagree."""
    each = [across_seeds.settings_of(run.results) for run in groups]
    rows = [
        [name, *(as_text(settings[name]) if name in settings else "n/a" for settings in each)]
        for name in across_seeds.differences([run.results for run in groups])
    ]
    seeds = [", ".join(each_seed(run.results)).replace("None", "n/a") for run in groups]
    if len(set(seeds)) > 1:
        rows.append(["seeds", *seeds])
    return Table(["Setting", *(run.name for run in groups)], rows)


def seeds_table(results: Results) -> Table:
    """Each seed's score and paired differences, and then their means."""
    metric, baselines, rows = results["metric"], domain_baselines(results), []
    for name, one in [*each_seed(results).items(), ("mean", results)]:
        rows.append([name, score(metric, one["mean"], one["ci95"])])
        for theirs in map(domain_baselines(one).__getitem__, baselines):
            rows[-1] += [
                score(metric, theirs["mean"], theirs["ci95"]),
                score(metric, theirs["difference"], theirs["difference_ci95"], signed=True),
            ]
    header = ["Seed", f"{method_name(results['method'])}, {metric_name(metric)}"]
    header += [
        cell for item in baselines.items() for cell in (baseline_name(*item), "Paired difference")
    ]
    return Table(header, rows, numbers=len(header) - 1)
