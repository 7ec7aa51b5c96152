"""Support loss and query accuracy against inner steps, for MAML and TSA-MAML, on the test tasks.

python -m experiments.inner_steps --data_dir=data
"""

import functools

from absl import flags

from experiments import published
from experiments import study as shared
from experiments.study import Job, Setting, Study
from tsa_jax.io import workdir
from tsa_jax.io.results import Record
from tsa_jax.pipeline import diagnostics
from tsa_jax.pipeline.trained import open_for_scoring
from tsa_jax.report import plots, tables
from tsa_jax.report.markup import Table


def measure(job: Job, most: int) -> Record:
    """The curves of a TSA run, its first phase and its control, from 0 to `most` steps."""
    config = job.config
    files = {"MAML": workdir.FIRST_PHASE, "Control": workdir.CONTROL, "TSA-MAML": workdir.MODEL}
    if not config.control:
        del files["Control"]
    trained, _, tasks = open_for_scoring(job.path, {}, "test")
    models = {name: trained.open_phase(file) for name, file in files.items()}
    steps, episodes = list(range(most + 1)), config.episodes * len(tasks.domains)
    curves = diagnostics.inner_curves(models, tasks, steps=steps, split="test", episodes=episodes)
    return {"metric": trained.plan.problem.metric, "inner_curves": curves}


def table(record: Record, theirs: dict[str, str]) -> Table:
    """A row for each number of steps, and one of published final scores, by model."""
    inner, header, last = record["inner_curves"], [], ["Published"]
    rows = [[str(step)] for step in inner["steps"]]
    for name, curve in inner["curves"].items():
        header += [f"{name}: support loss", f"{name}: query {record['metric']}"]
        last += [shared.MISSING, theirs.get(name, shared.MISSING)]
        for i, row in enumerate(rows):
            score = tables.score(record["metric"], curve["query_metric"][i], curve["ci95"][i])
            row += [f"{curve['support_loss'][i]:.4f}", score]
    return Table(["Steps", *header], [*rows, last], len(header))


def run(study: Study, settings: list[Setting], values: flags.FlagValues) -> None:
    jobs = {setting: study.plan("tsa_maml", setting) for setting in settings}
    study.train()
    parts, panels = {}, []
    for setting, job in jobs.items():
        path, mode = job.path / f"inner_steps-{values.most_steps}.json", job.config.bn_mode
        record = shared.kept(path, functools.partial(measure, job, values.most_steps))
        theirs = {
            name: published.accuracy(study.dataset, mode, method, setting)
            for name, method in (("MAML", "maml"), ("TSA-MAML", "tsa_maml"))
        }
        parts[f"{setting}, {mode}"] = table(record, theirs)
        panels.append(list(plots.inner_panels(record).values()))
    study.publish("inner_steps", f"Inner steps on {study.dataset}", parts, plots.png(panels))


if __name__ == "__main__":
    own = shared.define_flags("5x1")
    flags.DEFINE_integer("most_steps", 20, "The last number of inner steps.", 1, flag_values=own)
    shared.main(run, own, "tiered_imagenet")
