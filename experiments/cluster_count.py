"""Accuracy against the number of clusters m. Every m starts from the same first phase.

python -m experiments.cluster_count --data_dir=data
"""

import functools
from collections.abc import Mapping, Sequence

from absl import flags
from matplotlib.axes import Axes

from experiments import published
from experiments import study as shared
from experiments.study import Job, Setting, Study
from tsa_jax.core.errors import UserError
from tsa_jax.io.results import Record
from tsa_jax.report import canvas
from tsa_jax.report.markup import Table
from tsa_jax.report.runs import metric_name, metric_scale


def plan(study: Study, setting: Setting, counts: Sequence[int]) -> dict[int, Job]:
    """The usual TSA run serves for its own m, and its control for every m."""
    usual = study.plan("tsa_maml", setting)
    jobs = {}
    for m in sorted(counts):
        changes = {"clusters": m, "control": False}
        same = m == usual.config.clusters
        jobs[m] = usual if same else study.plan("tsa_maml", setting, f"tsa_maml_m{m}", **changes)
    return jobs


def table(
    dataset: str, setting: Setting, singles: Mapping[str, Record], runs: Mapping[int, Record]
) -> Table:
    """`singles` are MAML and the control, by name."""
    maml, rows = singles["MAML"], []
    theirs = functools.partial(published.accuracy, dataset, maml["bn_mode"], setting=setting)
    for name, single in singles.items():
        figure = theirs("maml") if single is maml else shared.MISSING
        rows.append([name, shared.cell(single), figure, *[""] * len(singles)])
    for m, run in runs.items():
        figure = theirs("tsa_maml") if m == published.CLUSTERS else shared.MISSING
        gains = [shared.gain(run, single) for single in singles.values()]
        rows.append([f"TSA-MAML, m = {m}", shared.cell(run), figure, *gains])
    header = [metric_name(maml["metric"]), "Published", *(f"Paired gain: {n}" for n in singles)]
    return Table(["Method", *header], rows, len(header))


def draw(title: str, singles: Mapping[str, Record], runs: Mapping[int, Record], axes: Axes) -> None:
    metric = singles["MAML"]["metric"]
    scale = metric_scale(metric)
    mean, error = ([scale * run[field] for run in runs.values()] for field in ("mean", "ci95"))
    axes.errorbar(list(runs), mean, error, fmt="o-", ms=4, color="#0072B2", label="TSA-MAML")
    for (name, single), colour in zip(singles.items(), ("#777777", "#D55E00"), strict=False):
        level, width = scale * single["mean"], scale * single["ci95"]
        axes.axhline(level, ls="--", color=colour, label=name)
        axes.axhspan(level - width, level + width, color=colour, alpha=0.12, linewidth=0)
    axes.set(title=title, xlabel="Clusters m", ylabel=metric_name(metric), xticks=list(runs))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3)


def run(study: Study, settings: list[Setting], values: flags.FlagValues) -> None:
    if not values.counts or not all(text.isdecimal() for text in values.counts):
        raise UserError("--counts takes whole numbers, as in 3,5,7.")
    jobs = {s: plan(study, s, [int(text) for text in values.counts]) for s in settings}
    study.train()
    parts, panels = {}, []
    for setting, row in jobs.items():
        singles = {"MAML": study.results(study.plan("maml", setting))}
        if control := shared.control_of(study.results(study.plan("tsa_maml", setting))):
            singles["Control"] = control
        runs = {m: study.results(job) for m, job in row.items()}
        caption = f"{setting}, {singles['MAML']['bn_mode']}"
        parts[caption] = table(study.dataset, setting, singles, runs)
        panels.append(functools.partial(draw, caption, singles, runs))
    title = f"The number of clusters on {study.dataset}"
    study.publish("cluster_count", title, parts, canvas.png([panels]))


if __name__ == "__main__":
    own = shared.define_flags("10x1")
    flags.DEFINE_list("counts", "3,4,5,6,7,8,9,10,11", "The values of m.", flag_values=own)
    shared.main(run, own, "cifar_fs")
