"""`tsa-jax train`."""

import os

from absl import flags

from tsa_jax.cli import command, runtime
from tsa_jax.cli import flags as settings
from tsa_jax.core import parallel
from tsa_jax.core.config import SETTINGS
from tsa_jax.io import workdir
from tsa_jax.pipeline import duration
from tsa_jax.pipeline.run import DRY_RUN, run
from tsa_jax.pipeline.several_seeds import SEEDS
from tsa_jax.report.summary import summarize
from tsa_jax.training import profiling


def _define(values: flags.FlagValues) -> None:
    command.string(values, "workdir", "The directory for checkpoints, logs and results.")
    command.string(values, SEEDS.name, SEEDS.help)
    settings.define_settings(values, SETTINGS)
    runtime.define_flags(values)
    for switch in (DRY_RUN, profiling.SETTING):
        flags.DEFINE_bool(switch.name, False, switch.help, flag_values=values)


def _train(values: flags.FlagValues, arguments: list[str]) -> None:
    folder, given = command.required(values, "workdir"), settings.given_settings(values)
    given |= {"profile": values.profile, "dry_run": values.dry_run}
    runtime.start(values)
    results = run(folder, seeds=values.seeds, **given)
    if not parallel.is_leader():
        return
    if values.dry_run:
        print(f"From its start, it would take {duration.describe(results['estimated_seconds'])}.")
    else:
        print(f"\n{summarize(results)}\n")
        print(f"Results: {os.path.join(folder, 'results.json')}")
        print(f"Picture: {os.path.join(folder, workdir.PICTURE)}")


_EXAMPLES = (
    "--workdir=runs/demo",
    "--workdir=runs/photos --dataset=photos/",
    "--workdir=runs/shops --dataset=sales.csv --task_column=shop --target_column=sales",
    "--workdir=runs/three --dataset=cifar_fs,omniglot,signs/ --control",
    "--workdir=runs/alpaca --method=alpaca --seeds=3,4,5",
    "--workdir=runs/mine --dataset=cifar_fs --network=my_net.py:make --network_options=rate=0.2",
)
TRAIN = command.Command(
    "Train a method, or resume, then test it.", "--workdir=DIR", _define, _train, _EXAMPLES
)
