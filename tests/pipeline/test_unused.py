"""A setting that a run would not read is refused, and is left out of its flags.txt."""

import json
import logging
import pathlib
import re
import shlex
import shutil

import jax
import pytest

import tsa_jax
from tests.cli.test_flags import parse
from tests.toys import write_classes
from tsa_jax import UserError
from tsa_jax.cli.main import main
from tsa_jax.core.config import GROUPS, SETTINGS
from tsa_jax.io.flag_file import flag_file
from tsa_jax.learners.registry import METHODS
from tsa_jax.pipeline import presets, run
from tsa_jax.pipeline.unused import unused_settings
from tsa_jax.report import across_seeds

ROOT = pathlib.Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
TABLE = f"--dataset={STORED}/tables_v1/shops.csv --task_column=shop --target_column=sales"


class Accepted(Exception):
    """The run has passed every check, and has written its settings."""


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    def stop(_):
        raise Accepted

    monkeypatch.setattr(run, "_train_and_test", stop)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return write_classes(folder, {f"c{i}": i for i in range(15)}, range(7))


def accept(folder, *arguments):
    """The record of the run that these flags begin."""
    with pytest.raises(Accepted):
        main(["train", f"--workdir={folder}", *arguments])
    return json.loads((folder / "settings.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "applies_to"),
    [
        ("--method=maml --clusters=10", "TSA, as with --method=tsa_maml"),
        ("--method=maml --clusters=5", "TSA"),
        ("--method=alpaca --inner_lr=0.5", "maml, fomaml, .* and not to alpaca"),
        (f"{TABLE} --filters=8", "--network=conv4 or resnet12, and this run has mlp"),
        (f"{TABLE} --image_size=64", "'images', and these are 'tables'"),
        ("--method=maml --ways=3", "tasks that draw their classes"),
        ("--method=maml --inner_batch=3", "reptile,"),
        ("--method=maml --warm_lr=0.1", "a run with a warm start"),
        ("--method=mmaml --activation=tanh", "--network=mlp, and this method builds its own"),
        ("--method=hsml --filters=8", "--network=conv4"),
        ("--routing_temperature=3.0", "--routing=soft"),
        ("--method=tsa_alpaca --gather=2", "a --routing other than evidence"),
        ("--nocontrol --controls=wide", "a run with --control"),
    ],
)
def test_a_flag_that_does_nothing_is_refused(tmp_path, capsys, arguments, applies_to):
    assert main(["train", f"--workdir={tmp_path / 'run'}", *arguments.split()]) == 1
    expected = f"{arguments.split()[-1]} would have no effect: it applies only to .*{applies_to}"
    assert re.search(expected, capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_python_and_evaluate_refuse_the_same(tmp_path, capsys):
    with pytest.raises(UserError, match="yours has no argument of that name"):
        tsa_jax.run(tmp_path, method=lambda network, loss_fn: _maml(network, loss_fn), inner_lr=0.5)
    with pytest.raises(UserError, match="this method builds its own"):
        tsa_jax.run(tmp_path, method=_maml(lambda n: tsa_jax.models.MLP((2,), n)), hidden=3)
    for folder, flag in (("tables_v1", "--test_steps=7"), ("v1/run", "--ways=3")):
        dataset = TABLE.split()[:1] if "tables" in folder else []
        assert main(["evaluate", f"--workdir={STORED / folder}", *dataset, flag]) == 1
        assert f"{flag} would have no effect" in capsys.readouterr().err


def _maml(network, loss_fn=tsa_jax.mean_squared_error):
    return tsa_jax.learners.maml(network(1), loss_fn)


@pytest.mark.parametrize(
    "arguments",
    [
        "--method=alpaca --inner_lr=0.003",
        "--method=maml --nocontrol --warm_muon=0 --cluster_steps=0",
        f"{TABLE} --method=mixed_effects",
        "--method=tsa_alpaca",
        "--dataset={images} --network=mlp --method=protonet",
        "--dataset={images} --depth=1 --controls=wide",
    ],
)
def test_flags_txt_holds_what_applies_and_repeats_the_run(tmp_path, images, arguments):
    first = accept(tmp_path / "first", *arguments.format(images=images).split())
    listed = parse(f"--flagfile={tmp_path / 'first/flags.txt'}")
    assert set(listed) == set(SETTINGS) - set(first["unused"])
    assert not {"filters", "hidden"} <= set(listed) and "inner_batch" not in listed
    again = accept(tmp_path / "again", f"--flagfile={tmp_path / 'first/flags.txt'}")
    scored = {"method": "", "metric": "", "split": ""}
    assert across_seeds.differences([first | scored, again | scored]) == []
    assert again["unused"] == first["unused"]


def test_a_flag_file_that_lists_every_setting_repeats_its_run(tmp_path):
    config = presets.resolve({"method": "maml", "clusters": 10, "filters": 8})[0].config.to_json()
    (tmp_path / "flags.txt").write_text(flag_file(config))
    assert accept(tmp_path / "run", f"--flagfile={tmp_path / 'flags.txt'}")["config"] == config

    # A run that was begun with such flags resumes with them, and without them.
    (tmp_path / "run/checkpoints/meta/1").mkdir(parents=True)
    accept(tmp_path / "run", "--method=maml", "--clusters=10", "--filters=8")
    accept(tmp_path / "run", "--method=maml")


def test_a_run_from_python_gives_each_notice_once(tmp_path, images, monkeypatch, caplog):
    """A resumed run works out its defaults twice, and each time finds the small class."""
    monkeypatch.setattr(logging.getLogger("tsa_jax"), "propagate", True)
    data = shutil.copytree(images, tmp_path / "data")
    (data / "c0" / "0.png").unlink()
    for _ in range(2):
        caplog.clear()
        with pytest.raises(Accepted):
            tsa_jax.run(tmp_path / "run", dataset=data, method="protonet", image_size=8)
        (tmp_path / "run/checkpoints/meta/1").mkdir(parents=True, exist_ok=True)
        assert len({id(x) for x in caplog.records if "small classes" in x.getMessage()}) == 1


def test_the_commands_of_the_kept_results_are_accepted(images):
    texts = [path.read_text("utf-8") for path in (ROOT / "results").glob("*/*.json")]
    commands = {x for text in texts for x in re.findall(r'tsa-jax train ([^"&;#]*)', text)}
    assert len(commands) > 40
    for command in sorted(commands):
        words = shlex.split(
            command.replace("SEED", "0").replace("=experiments", f"={ROOT}/experiments")
        )
        if re.search("_from=|_column=|--network=", command):
            continue  # These need other runs, or downloads.
        given = parse(*(x for x in words if not x.startswith(("--workdir", "--cpu_devices"))))
        if "regression" not in given.get("dataset", ["regression"])[0]:
            given |= {"dataset": [images] * len(given["dataset"]), "image_size": 8}
        plan, data = presets.resolve(given)
        unused = unused_settings(plan, type(data))
        assert [x for x in unused if given.get(x) and given[x] != "linear"] == [], command


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"protonet"}))
@pytest.mark.slow
def test_no_setting_that_is_called_unused_changes_the_learner(method):
    def program(**settings):
        plan, data = presets.resolve({"method": method, "hidden": 2, **settings})
        support = plan.problem.support
        task, key = tsa_jax.Task(support, support), jax.random.key(0)
        return plan, data, jax.jit(plan.base.loss).lower(plan.shapes(), key, task).as_text()

    plan, data, before = program()
    unused, changes = unused_settings(plan, type(data)), {}
    for setting in (*GROUPS["Network"].values(), *GROUPS["Adaptation"].values()):
        value = getattr(plan.config, setting.name)
        if setting.name in unused and isinstance(value, int | float):
            changes[setting.name] = not value if isinstance(value, bool) else value + 1
    changes.pop("mirror_average", None)  # It is refused without a prototype head.
    assert "depth" in changes and program(**changes)[2] == before
