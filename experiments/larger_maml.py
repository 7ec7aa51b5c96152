"""MAML-L against TSA-MAML: is the gain only that of having more parameters?

python -m experiments.larger_maml --data_dir=data
python -m experiments.larger_maml --data_dir=data --dataset=aircraft_birds_fungi --settings=5x5
"""

from typing import Any

import jax
from absl import flags

from experiments import published
from experiments import study as shared
from experiments.study import Job, Setting, Study
from tsa_jax.core.errors import UserError
from tsa_jax.pipeline import presets
from tsa_jax.report.markup import Table

_NAMES = {"maml": "MAML", "maml_l": "MAML-L", "tsa_maml": "TSA-MAML"}


def parameters(given: dict[str, Any]) -> int:
    """The size of one initialization."""
    return sum(leaf.size for leaf in jax.tree.leaves(presets.resolve(given)[0].shapes()))


def plan(study: Study, setting: Setting, depth: int | None, filters: int | None) -> dict[str, Job]:
    """MAML-L has 12 layers; on a mixture, 7 wider ones with about 3 times MAML's parameters."""
    maml = study.plan("maml", setting)
    if maml.config.network != "conv4":
        raise UserError("MAML-L is a deeper conv net. Give an image --dataset.")
    mixture = len(maml.config.dataset) > 1 or study.dataset == published.GROUPED
    depth = depth or (7 if mixture else 12)
    filters = filters or round(maml.config.filters * (1.25 if mixture else 1))
    size = {"depth": depth, "filters": filters, "widening": maml.config.widening}
    large = study.plan("maml", setting, f"maml_{depth}x{filters}", **size)
    return {"maml": maml, "maml_l": large, "tsa_maml": study.plan("tsa_maml", setting)}


def run(study: Study, settings: list[Setting], values: flags.FlagValues) -> None:
    jobs = {s: plan(study, s, values.large_depth, values.large_filters) for s in settings}
    study.train()
    parts = {}
    header = ["Method", "Layers x filters", "Parameters", "Accuracy (%)", "Published"]
    for setting, row in jobs.items():
        results, rows = {name: study.results(job) for name, job in row.items()}, []
        tsa = results["tsa_maml"]
        for name, (_, given, config) in row.items():
            starts = f"{tsa['clustering']['clusters']} x " if config.clustered else ""
            rows.append(
                [
                    _NAMES[name],
                    f"{config.depth} x {config.filters}",
                    f"{starts}{parameters(given):,}",
                    shared.cell(results[name]),
                    published.accuracy(study.dataset, config.bn_mode, name, setting),
                    "" if config.clustered else shared.gain(tsa, results[name]),
                ]
            )
        if control := shared.control_of(tsa):
            scores = [shared.cell(control), shared.MISSING, shared.gain(tsa, control)]
            rows.insert(1, ["Control", *rows[0][1:3], *scores])
        parts[f"{setting}, {tsa['bn_mode']}"] = Table([*header, "TSA's paired gain"], rows, 5)
    study.publish("larger_maml", f"MAML-L against TSA-MAML on {study.dataset}", parts)


if __name__ == "__main__":
    own = shared.define_flags(shared.ALL_SETTINGS)
    flags.DEFINE_integer("large_depth", None, "MAML-L's layers.", 1, flag_values=own)
    flags.DEFINE_integer("large_filters", None, "MAML-L's filters.", 1, flag_values=own)
    shared.main(run, own, "cifar_fs")
