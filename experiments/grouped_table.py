"""The grouped-data table: accuracy on each domain of a mixture, and the clusters that it uses.

python -m experiments.grouped_table --data_dir=data
"""

from collections.abc import Mapping

from absl import flags

from experiments import published
from experiments import study as shared
from experiments.study import Setting, Study
from tsa_jax.core.errors import UserError
from tsa_jax.io.results import Record
from tsa_jax.report import tables
from tsa_jax.report.markup import Table
from tsa_jax.report.runs import method_name


def table(dataset: str, setting: Setting, results: Mapping[str, Record]) -> Table:
    """A row for each method, with ours and the published figure for each domain."""
    domains, rows = [*next(iter(results.values()))["by_domain"], None], []
    for method, run in results.items():
        name = method_name(method)
        ours, controls, gains = [name], [f"{name}'s control"], ["Paired gain over it"]
        for domain in domains:
            theirs = published.accuracy(dataset, run["bn_mode"], method, setting, domain)
            ours += [shared.cell(run, domain), theirs]
            if control := run.get("control"):
                part = control["by_domain"][domain] if domain else control
                gain = part["difference"], part["difference_ci95"]
                controls += [shared.cell(run, domain, control=True), shared.MISSING]
                gains += [tables.score(run["metric"], *gain, signed=True), shared.MISSING]
        rows += [ours, controls, gains] if "control" in run else [ours]
    header = [text for domain in domains for text in (domain or "All", "Published")]
    return Table(["Method", *header], rows, len(header))


def usage_table(usage: Mapping[str, list[float]]) -> Table:
    rows = [[domain, *(f"{100 * x:.1f}" for x in shares)] for domain, shares in usage.items()]
    clusters = len(rows[0]) - 1
    return Table(["Domain", *(f"Cluster {i}" for i in range(clusters))], rows, clusters)


def run(study: Study, settings: list[Setting], values: flags.FlagValues) -> None:
    if not values.methods:
        raise UserError("--methods is empty. Name one or more, as in maml,tsa_maml.")
    jobs = {s: {method: study.plan(method, s) for method in values.methods} for s in settings}
    queries = max(job.config.queries for job in study.jobs.values())
    study.train()
    parts, mode = {}, study.overrides.get("bn_mode", "transductive")
    for setting, row in jobs.items():
        results = {m: study.results(job, bn_mode=mode, queries=queries) for m, job in row.items()}
        parts[f"{setting}, {mode}: accuracy (%)"] = table(study.dataset, setting, results)
        for method, found in results.items():
            if "usage" in found:
                caption = f"{setting}: test tasks that {method_name(method)} sends to a cluster (%)"
                parts[caption] = usage_table(found["usage"])
    study.publish("grouped_table", f"Grouped data: {study.dataset}", parts)


if __name__ == "__main__":
    own = shared.define_flags("5x5")
    flags.DEFINE_list("methods", "maml,tsa_maml", "The rows.", flag_values=own)
    shared.main(run, own, published.GROUPED)
