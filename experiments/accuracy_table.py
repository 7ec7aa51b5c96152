"""The CIFAR-FS and tieredImageNet tables: every method, four settings, both batch-norm modes.

python -m experiments.accuracy_table --data_dir=data
python -m experiments.accuracy_table --data_dir=data --dataset=tiered_imagenet
"""

from collections.abc import Mapping

from absl import flags

from experiments import published
from experiments import study as shared
from experiments.study import Setting, Study
from tsa_jax.core.errors import UserError
from tsa_jax.io.results import Record
from tsa_jax.models.modes import BN_MODES
from tsa_jax.report.markup import Table
from tsa_jax.report.runs import method_name

_METHODS = "matching_net,meta_lstm,reptile,hsml,mmaml,imaml,fomaml,maml,tsa_maml"


def table(dataset: str, bn_mode: str, results: Mapping[str, Mapping[Setting, Record]]) -> Table:
    """A row for each method, with ours and the published figure for each setting."""
    settings = list(next(iter(results.values())))
    rows: list[list[str]] = []
    for method, runs in results.items():
        lines: dict[str, list[str]] = {}
        for setting, run in runs.items():
            theirs = published.accuracy(dataset, bn_mode, method, setting)
            cells = {method_name(method): [shared.cell(run), theirs]}
            if control := shared.control_of(run):
                cells[f"{method_name(method)}'s control"] = [shared.cell(control), shared.MISSING]
                cells["Paired gain over it"] = [shared.gain(run, control), shared.MISSING]
            for name, pair in cells.items():
                lines.setdefault(name, [name]).extend(pair)
        rows += lines.values()
    header = [text for setting in settings for text in (str(setting), "Published")]
    return Table(["Method", *header], rows, len(header))


def run(study: Study, settings: list[Setting], values: flags.FlagValues) -> None:
    if not values.methods:
        raise UserError("--methods is empty. Name one or more, as in maml,tsa_maml.")
    if not values.bn_modes or set(values.bn_modes) - set(BN_MODES):
        raise UserError(f"--bn_modes takes one or more of: {', '.join(BN_MODES)}.")
    jobs = {method: {s: study.plan(method, s) for s in settings} for method in values.methods}
    # Reptile trains with fewer queries. Every method is scored on the same episodes.
    queries = max(job.config.queries for job in study.jobs.values())
    study.train()
    parts = {}
    for mode in values.bn_modes:
        results = {
            method: {s: study.results(job, bn_mode=mode, queries=queries) for s, job in row.items()}
            for method, row in jobs.items()
        }
        parts[f"Batch norm: {mode}"] = table(study.dataset, mode, results)
    study.publish("accuracy_table", f"Accuracy (%) on {study.dataset}", parts)


if __name__ == "__main__":
    own = shared.define_flags(shared.ALL_SETTINGS)
    flags.DEFINE_list("methods", _METHODS, "The rows.", flag_values=own)
    flags.DEFINE_list("bn_modes", "support_plus_one,transductive", "The tables.", flag_values=own)
    shared.main(run, own, "cifar_fs")
