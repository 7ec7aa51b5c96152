import re

import pytest
from absl import flags

from tsa_jax import UserError
from tsa_jax.cli import flags as settings
from tsa_jax.cli.main import main
from tsa_jax.core.config import GROUPS, SETTINGS, Config
from tsa_jax.io.flag_file import flag_file
from tsa_jax.pipeline import presets


def parse(*arguments):
    values = flags.FlagValues()
    settings.define_settings(values, SETTINGS)
    assert settings.parse(values, arguments) == []
    return settings.given_settings(values)


@pytest.mark.parametrize(
    "content",
    [
        b"--steps=7\n--hidden=3,4\n--control\n",
        b"\xef\xbb\xbf--steps=7\r\n\r\n--hidden=3,4\r\n--control\r\n",
        "--steps=7\n--hidden=3,4\n--control".encode("utf-16"),
        b"My experiment\n\n# a comment\n --Steps 7  # why\n--hidden='3,4'\n--control=true \\\n",
        b'--steps;7;\n;;\n"--hidden=3,4";\n--CONTROL;\n',
    ],
)
def test_flag_files_read_the_same_however_they_were_saved(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    assert parse(f"--flagfile={tmp_path / 'f'}") == {"steps": 7, "hidden": (3, 4), "control": True}


@pytest.mark.parametrize("content", ["steps=7", "--seed=1\noops", "--seed=1 --steps=2"])
def test_a_line_that_is_not_one_flag_is_named(tmp_path, content):
    (tmp_path / "f").write_text(content)
    with pytest.raises(UserError, match=r"line \d"):
        parse("--flagfile", str(tmp_path / "f"))


def test_the_command_line_overrides_a_flag_file(tmp_path):
    (tmp_path / "f").write_text("--dataset=a\n--dataset=b,c\n--steps=1")
    file = f"--flagfile={tmp_path / 'f'}"
    assert parse(file)["dataset"] == ("a", "b", "c")
    assert parse(file, "--dataset=d", "--steps=2") == {"dataset": ("d",), "steps": 2}


def test_saved_flags_resolve_to_the_same_settings(tmp_path):
    given = {"inner_steps": 2, "clusters": "auto", "data_dir": "my #2 data", "method": "imaml"}
    config = presets.resolve(given | {"method_options": "strength=2,damping=(0, 1)"})[0].config
    (tmp_path / "f").write_text(flag_file(config.to_json()))
    given = parse(f"--flagfile={tmp_path / 'f'}")
    assert Config(**given) == presets.resolve(given)[0].config == config


@pytest.mark.parametrize(
    "name",
    [
        *("batch # 2", "a;", "a\\", " a ", "'a'", 'it\'s "a" # 1', "a --b", "$'a'", "a\nb"),
        *("caf\udce9", "猫\u2028", r"C:\new # 1", "#1", "a=b"),
    ],
)
def test_any_name_comes_back_from_saved_flags(tmp_path, name):
    config = {"dataset": [f"/gone/{name}"], "frozen": name, "method_options": {"note": name}}
    (tmp_path / "f").write_text(flag_file(config), "utf-8")
    values = flags.FlagValues()
    settings.define_settings(values, config)
    settings.parse(values, [f"--flagfile={tmp_path / 'f'}"])
    assert (values.dataset, values.frozen) == (config["dataset"], name)
    assert settings.given_settings(values)["method_options"] == {"note": name}


def test_a_path_that_exists_keeps_what_looks_like_a_comment(tmp_path):
    (folder := tmp_path / "batch # 2").mkdir()
    (tmp_path / "f").write_text(f"--dataset={folder}\n--data_dir={tmp_path} # mine")
    given = parse(f"--flagfile={tmp_path / 'f'}")
    assert given == {"dataset": (str(folder),), "data_dir": str(tmp_path)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "not a command"),
        ("train", "--workdir is required"),
        ("train --workdir=W --stesp=3", "stesp"),
        ("train --workdir=W --steps=many", "--steps"),
        ("train --workdir=W --steps=-1", "at least 0"),
        ("train --workdir=W --inner_lr=nan", "finite"),
        ("train --workdir=W --clusters=some", "whole number or auto"),
        ("train --workdir=W --method=svm", "tsa_maml"),
        ("train --workdir=W --method=protonet", "only classifies"),
        ("train --workdir=W --method=maml --control", "no clusters"),
        ("train --workdir=W --dataset=regression,omniglot", "cannot be mixed"),
        ("train --workdir=W --dataset=no_such_data", "no_such_data"),
        ("train --workdir=W --clusters=9 --cluster_tasks=4", "more than"),
        ("train --workdir=W --init_from=elsewhere", "holds no run"),
        ("train --workdir=W --num_processes=2", "--coordinator"),
        ("train --workdir=W --flagfile=missing", "no flag file"),
        ("train --workdir=W steps=3", "Unexpected argument"),
        ("evaluate --workdir=.", "holds no run"),
        ("predict --workdir=W --support=S", "images"),
        ("report W", "W"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    message = capsys.readouterr().err
    assert cause in message and len(message.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_help_lists_every_setting(capsys):
    assert main(["train", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"--{name} " in text for name in SETTINGS)
    assert all(f"\n{heading}:\n" in text for heading in GROUPS)
    flat = " ".join(text.split())
    assert "cifar_fs" in flat and "resnet12" in flat and "tsa-jax train --workdir=runs/" in flat
    assert re.search(r"--ways Classes in a task. \[5\]", flat)
