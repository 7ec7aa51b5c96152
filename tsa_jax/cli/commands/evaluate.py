"""`tsa-jax evaluate` and `tsa-jax distance`, which measure a model."""

from absl import flags

from tsa_jax.cli import command, outputs, runtime
from tsa_jax.cli import flags as settings
from tsa_jax.cli.commands.predict_images import ADAPT
from tsa_jax.core import parallel
from tsa_jax.core.config import SETTINGS, settings_with
from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import Role, Setting
from tsa_jax.io.results import write_record
from tsa_jax.kinds.kind import SPLITS
from tsa_jax.models.pretrained.loading import IMAGE_SIZE
from tsa_jax.pipeline import several_seeds, user_code
from tsa_jax.pipeline.pretrained import frozen_scoring, predict_scoring
from tsa_jax.report.summary import summarize

_EARLIER_RESULTS = rb'\{\s+"format_version": .*\n  "(episode_set|seeds)": '
_EARLIER_DISTANCES = rb'\{\s+"format_version": .*\n  "steps": \d+,\n  "models": '
_BUDGET = (
    Setting("episodes", 100, "Validation tasks for each domain; 100 by default.", (), 2, 10**6),
    Setting("steps", 100, "Steps towards each task's optimum; 100 by default.", (), 1, 10**6),
)


def _define_evaluate(values: flags.FlagValues) -> None:
    command.define_source(values)
    flags.DEFINE_enum("split", "test", SPLITS, "Which classes.", flag_values=values)
    outputs.define(values, "A JSON file for the results.")
    command.define_network(values)
    command.define_code(values, "method")
    settings.define_settings(values, settings_with(Role.SCORING))
    text = f"With no trained model: the side that images are given. [{IMAGE_SIZE}]"
    settings.define(values, SETTINGS["image_size"]._replace(help=text))
    text = "For a pretrained network: score all that predict does, on 60 episodes by default."
    flags.DEFINE_boolean("as_predict", False, text, flag_values=values)
    settings.define(values, ADAPT._replace(help=f"With --as_predict. {ADAPT.help}"))
    runtime.define_flags(values)


def _evaluate(values: flags.FlagValues, arguments: list[str]) -> None:
    if not (command.has_source(values) or values.network):
        raise UserError("Give one of --workdir=DIR and --model=FILE, or a pretrained --network.")
    source = command.source(values) if command.has_source(values) else None
    output = outputs.checked(values, _EARLIER_RESULTS, source)
    if source:
        command.refuse(values, ["image_size"], "cannot be changed in a trained model")
    given = settings.given_settings(values, but=["network"]) | {"network": values.network}
    if values.adapt is not None and not values.as_predict:
        raise UserError("--adapt and --noadapt say how predict answers. Add --as_predict.")
    runtime.start(values)
    changes = {name: value for name, value in given.items() if value is not None}
    if not source:
        how = {"as_predict": values.as_predict, "adapt": values.adapt}
        results = frozen_scoring.score_frozen(
            changes.pop("network"), values.split, **how, **changes
        )
    elif values.as_predict:
        results = predict_scoring.score_run(source, changes, values.split, values.adapt)
    else:
        results = several_seeds.evaluate(source, changes, values.split)
    if parallel.is_leader():
        print(summarize(results))
        if output:
            write_record(output, results)


def _define_distance(values: flags.FlagValues) -> None:
    command.string(values, "workdir", "The directory of a trained run.")
    outputs.define(values, "A JSON file for the estimates.")
    for setting in _BUDGET:
        settings.define(values, setting)
    command.define_code(values, *user_code.FLAGS)


def _distance(values: flags.FlagValues, arguments: list[str]) -> None:
    from tsa_jax.pipeline import distance

    folder = command.required(values, "workdir")
    output = outputs.checked(values, _EARLIER_DISTANCES, folder)
    budget = {one.name: one.check(values[one.name].value or one.default) for one in _BUDGET}
    runtime.prepare()
    result = distance.distances(folder, **budget, **command.code(values))
    print(distance.describe(result))
    if output:
        write_record(output, result)


EVALUATE = command.Command(
    "Score a trained model, or a pretrained network as it is.",
    "--workdir=DIR",
    _define_evaluate,
    _evaluate,
    (
        "--workdir=runs/cifar --ways=10 --shots=1 --output=10way.json",
        "--network=dinov2_small --dataset=photos --all_test --shots=5",
    ),
)
DISTANCE = command.Command(
    "Estimate the distance from initializations to the tasks' optima.",
    "--workdir=DIR",
    _define_distance,
    _distance,
    ("--workdir=runs/demo --steps=200",),
)
