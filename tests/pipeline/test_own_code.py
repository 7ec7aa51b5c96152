"""A user's network, method and tasks go through a whole run, from flags and from Python."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import tsa_jax
from experiments.examples import layer_rates, tokens
from tests.toys import class_image, write_classes
from tsa_jax import UserError
from tsa_jax.cli.main import main
from tsa_jax.io import checkpoints, metrics_log

pytestmark = pytest.mark.slow

EXAMPLES = pathlib.Path(tokens.__file__).parent
SMALL = {"clusters": 2, "cluster_tasks": 20, "validations": 1, "control": True, "inner_steps": 1}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def test_a_residual_net_goes_through_every_phase(tmp_path, monkeypatch, capsys):
    net = pathlib.Path(shutil.copy(EXAMPLES / "residual.py", tmp_path / "net.py"))
    data = write_classes(tmp_path / "data", {f"c{i}": i for i in range(16)}, range(4))
    run, model, network = tmp_path / "run", tmp_path / "m.safetensors", f"--network={net}:Residual"
    settings = SMALL | {"workdir": run, "dataset": data, "image_size": 8, "ways": 3, "shots": 2}
    settings |= {"steps": 2, "warm_steps": 30, "cluster_warm_steps": 4, "warm_batch": 32}
    settings |= {"network_options": "width=8,stages=1", "episodes": 16, "checkpoint_every": 10}
    settings |= {"val_episodes": 8}
    train = ["train", network, *flags(settings)]

    def dying(self, step, *rest, save=checkpoints.Checkpoints.save):
        save(self, step, *rest)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "save", dying)
        assert main(train) == 130
    source = net.read_text()
    net.write_text(source.replace("= 0.1", "= 0.5"))
    assert main(train) == 1 and "has changed since" in capsys.readouterr().err
    net.write_text(source)
    assert main(train) == 0

    results = json.loads((run / "results.json").read_text())
    assert results["mean"] > 0.7 and results["control"]["mean"] > 0.7  # Chance is a third.
    assert results["bn_mode"] == "stored"
    phases = {line["phase"] for line in metrics_log.read_lines(run)}
    controls = {"control_warm", "control", "single_control_warm", "single_control"}
    assert phases == {"warm_start", "meta", "tsa_warm", "tsa", *controls}
    warm, first = (load_file(run / f"{name}.safetensors") for name in ("warm_start", "first_phase"))
    np.testing.assert_allclose(
        first["weights.head.Conv_0.kernel"], warm["weights.Conv_0.kernel"], atol=2e-3
    )

    moved = net.rename(tmp_path / "moved.py")  # Neither of these needs the code.
    assert main(["export", f"--workdir={run}", f"--output={model}"]) == 0
    assert main(["report", str(run), f"--output={tmp_path / 'report.html'}"]) == 0
    assert str(tmp_path).encode() not in model.read_bytes()
    support = write_classes(tmp_path / "support", {"a": 100, "b": 101}, range(2))
    new = write_classes(tmp_path / "new", {"b": 101}, [5]) / "b" / "5.png"
    predict = ["predict", f"--model={model}", f"--support={support}", str(new)]
    capsys.readouterr()
    assert main(predict) == 1 and "--network=net.py:Residual" in capsys.readouterr().err
    assert main([*predict, f"--network={moved}:Residual"]) == 0
    assert f"{new},b," in capsys.readouterr().out
    predictor = tsa_jax.load(model, network=f"{moved}:Residual")
    found = predictor.predict(support, [class_image(100, 9), new, new])  # No dropout, no mixing.
    assert found.labels == ["a", "b", "b"]
    np.testing.assert_array_equal(found.probabilities[1], found.probabilities[2])


def test_own_tasks_and_method_under_tsa_give_the_same_from_flags_and_from_python(tmp_path, capsys):
    settings = SMALL | {"steps": 300, "cluster_steps": 20, "episodes": 40, "tsa": True}
    settings |= {"inner_lr": 1.0, "outer_lr": 0.03, "cluster_lr": 1e-3, "shots": 3}
    references = {
        "dataset": f"{EXAMPLES / 'tokens.py'}:Topics",
        "network": "experiments.examples.tokens:BagOfTokens",
        "method": f"{EXAMPLES / 'layer_rates.py'}:layer_rates",
    }
    assert main(["train", f"--workdir={tmp_path / 'flags'}", *flags(settings | references)]) == 0
    assert "tsa_layer_rates: 3-way 3-shot," in capsys.readouterr().out
    theirs = json.loads((tmp_path / "flags" / "results.json").read_text())
    assert theirs["mean"] > 0.6 and theirs["metric"] == "accuracy"

    # Python takes up the same run before its last phase, with the objects themselves.
    run = shutil.copytree(tmp_path / "flags", tmp_path / "python")
    for name in ("results.json", "model.safetensors"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints" / "tsa")
    objects = {"dataset": tokens.Topics, "network": tokens.BagOfTokens}
    ours = tsa_jax.run(run, **settings, **objects, method=layer_rates.layer_rates)
    for key in ("per_episode", "control", "usage", "episode_set"):
        assert ours[key] == theirs[key]

    evaluate = ["evaluate", f"--workdir={run}", "--episodes=4", "--shots=1"]
    for flag in ("method", "network", "dataset"):
        assert main(evaluate) == 1 and f"--{flag}=" in capsys.readouterr().err
        evaluate.append(f"--{flag}={references[flag]}")
    assert main([*evaluate, "--ways=4"]) == 1 and "tells 3 classes" in capsys.readouterr().err
    assert main([*evaluate, "--test_steps=9"]) == 1 and "no argument" in capsys.readouterr().err
    assert main(evaluate) == 0 and "3-way 1-shot" in capsys.readouterr().out


def test_frozen_parameters_are_not_stored_and_other_values_are_noticed(tmp_path):
    def network(outputs, scale=np.ones(1, np.float32)):  # noqa: B008
        start = {"fixed": scale.copy(), "free": np.zeros((1, outputs), np.float32)}
        return tsa_jax.models.as_model(lambda p, x: (p["fixed"] * x) @ p["free"], start)

    small = {"method": "maml", "steps": 3, "episodes": 2, "val_episodes": 2, "validations": 1}
    tsa_jax.run(tmp_path, network=network, frozen="^fixed", **small)
    assert list(load_file(tmp_path / "model.safetensors")) == ["weights.free"]
    assert tsa_jax.load(tmp_path, network=network).params["weights"]["free"] != 0
    network.__defaults__[0][0] = 2
    with pytest.raises(UserError, match="other values"):
        tsa_jax.load(tmp_path, network=network)


BAD = """
import flax.linen as nn
import numpy as np
import tsa_jax
from tsa_jax import Batch, Task, learners

number = 3
def nothing(*arguments, **options): return None
def no_arguments(): return None
def narrow(outputs): return nn.Dense(2)
def no_features(outputs): return nn.Sequential([nn.Dense(outputs or 1), lambda x: x[:, 0]])
def failing(outputs): return open("no_such_weights.npz")
def base(network, loss_fn, outputs): return learners.maml(network(outputs), loss_fn)
def bare_loss(network, loss_fn, outputs):
    return base(network, loss_fn, outputs)._replace(loss=lambda *_: np.float32(0))
def no_descent(network, loss_fn): return learners.matching_net(network(None), readout="regression")
def unmasked(network, loss_fn, outputs):
    inner = base(network, loss_fn, outputs)
    return inner._replace(
        loss=lambda p, key, task: inner.loss(p, key, Task(*(Batch(*b[:2]) for b in task))))

class Source:
    domains = ("one",)
    def __init__(self, seed, fault=""): self.fault = fault
    def sample(self, split, indices):
        split = "" if self.fault == "no_split" else split
        x = np.float32(indices[:, None, None] + len(split) + np.arange(4)[:, None])
        y = np.tile([0, 1, 0, -1 if self.fault == "labels" else 1], (len(indices), 1))
        batch = {
            "unstacked": Batch(x[0], y[0]),
            "nan": Batch(x * np.nan, y),
            "dict": Batch({"x": x}, y),
            "padded": tsa_jax.Padded(x, y, np.tile([True, True, True, False], (len(x), 1))),
        }.get(self.fault, Batch(x, y))
        return (x, y) if self.fault == "tuple" else Task(batch, batch)
"""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--network=absent.py:net", "no file"),
        ("--network=absent.module:net", "no module absent"),
        ("--network=bad.py", "FILE.py:NAME"),
        ("--network=bad.py:narow", "Did you mean narrow"),
        ("--network=bad.py:number", "is a int"),
        ("--network=bad.py:no_arguments", "NAME(outputs)"),
        ("--network=bad.py:nothing", "returned a NoneType"),
        ("--network=bad.py:narrow", "Expected shape (5, 1)"),
        ("--network=bad.py:no_features --method=anil", "Expected features"),
        ("--network=bad.py:narrow --network_options=wide=1", "'wide'"),
        ("--network=bad.py:narrow --method=mmaml", "networks of its own"),
        ("--network_options=wide", "NAME=VALUE"),
        ("--frozen=nothing", "nothing"),
        ("--method=imaml --method_options=strenght=2", "Did you mean strength"),
        ("--method=maml --method_options=inner_lr=2", "as a flag"),
        ("--method=bad.py:number", "is a int"),
        ("--method=bad.py:nothing", "Expected tsa_jax.Learner"),
        ("--method=bad.py:bare_loss", "a scalar and a dict"),
        ("--method=bad.py:no_descent --tsa", "cannot be wrapped"),
        ("--method=bad.py:base --control", "Add --tsa"),
        ("--method=hsml --tsa", "descends"),
        ("--dataset=bad.py:nothing", "Expected a TaskSource"),
        ("--dataset=bad.py:no_arguments", "NAME(seed=)"),
        ("--dataset=bad.py:Source,regression", "mixed"),
        ("--dataset=bad.py:Source --shots=7", "have 2"),
        ("--dataset=bad.py:Source --warm_steps=5", "needs an image dataset"),
        ("--dataset=bad.py:Source --dataset_options=fault=tuple", "Expected tsa_jax.Task"),
        ("--dataset=bad.py:Source --dataset_options=fault=unstacked", "(tasks, rows)"),
        ("--dataset=bad.py:Source --dataset_options=fault=nan", "NaN"),
        ("--dataset=bad.py:Source --dataset_options=fault=no_split", "train and test splits"),
        ("--dataset=bad.py:Source --dataset_options=fault=labels", "labels from -1"),
        ("--dataset=bad.py:Source --dataset_options=fault=dict", "your own --network"),
        (
            "--dataset=bad.py:Source --dataset_options=fault=padded --method=bad.py:unmasked",
            "padding",
        ),
    ],
)
def test_wrong_code_is_named_before_anything_is_written(
    tmp_path, monkeypatch, capsys, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.py").write_text(BAD)
    assert main(["train", "--workdir=run", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_error_in_the_users_code_keeps_its_traceback(tmp_path):
    (tmp_path / "bad.py").write_text(BAD)
    (tmp_path / "worse.py").write_text("import not_installed_anywhere")
    for file, name, kind in (("bad", "failing", OSError), ("worse", "net", ModuleNotFoundError)):
        with pytest.raises(kind) as caught:
            main(["train", f"--workdir={tmp_path}/run", f"--network={tmp_path / file}.py:{name}"])
        assert caught.traceback[-1].path == tmp_path / f"{file}.py"


def test_an_edit_to_a_neighbouring_file_or_a_bound_value_is_noticed(tmp_path):
    from tsa_jax.pipeline.user_code import load

    (tmp_path / "tsa_neighbour.py").write_text("def width(): return 3")
    (tmp_path / "net.py").write_text("from tsa_neighbour import width\ndef make(outputs): pass")
    before = load("network", f"{tmp_path / 'net.py'}:make").digest
    assert load("network", f"{tmp_path / 'net.py'}:make").digest == before
    (tmp_path / "tsa_neighbour.py").write_text("def width(): return 4")
    assert load("network", f"{tmp_path / 'net.py'}:make").digest != before

    def of_width(width):
        return lambda outputs: tsa_jax.models.MLP((width,), outputs)

    assert len({load("network", of_width(width)).digest for width in (3, 3, 4)}) == 2


@pytest.mark.optimized
def test_resnet12_scores_tasks_of_varied_ways_and_shots(tmp_path):
    data = write_classes(tmp_path / "data", {f"c{i}": i for i in range(16)}, range(4))
    shape = {"ways": 3, "min_ways": 2, "shots": 2, "min_shots": 1, "image_size": 16}
    small = {"steps": 0, "episodes": 24}
    results = tsa_jax.run(
        tmp_path / "run",
        dataset=data,
        method="protonet",
        network="resnet12",
        filters=2,
        **shape,
        **small,
    )
    assert results["task"] == "2 to 3-way 1 to 2-shot" and results["mean"] > 0.7  # Chance is 0.42.
    arrays = load_file(tmp_path / "run" / "model.safetensors").values()
    assert {x.shape[-1] for x in arrays} == {2, 5, 10, 20}
