"""`--output` replaces only the command's own earlier output, unless told otherwise."""

import pathlib
import shutil

import pytest

from tests.toys import write_classes
from tsa_jax.cli.main import main
from tsa_jax.io.files import write_atomically

STORED = pathlib.Path(__file__).parents[1] / "stored" / "v1"
COMMANDS = {
    "evaluate": "evaluate --workdir=run --episodes=2 --test_steps=1",
    "distance": "distance --workdir=run --episodes=2 --steps=1",
    "predict": "predict --model=model.safetensors --support=support new",
    "export": "export --workdir=run",
    "report": "report run",
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "run", "run", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copy(STORED / "export.safetensors", "model.safetensors")
    write_classes(tmp_path / "support", {"a": 0, "b": 1}, range(1))
    write_classes(tmp_path / "new", {"a": 0}, range(1, 2))
    (tmp_path / "labels.csv").write_text("path,label\na.png,cat\n")
    (tmp_path / "index.html").write_text("<!DOCTYPE html><title>Mine</title>")
    (tmp_path / "mine.json").write_text('{\n  "format_version": 1,\n  "method": "mine"\n}')
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_is_not_replaced(files, capsys, name):
    before, command = files(), COMMANDS[name].split()
    theirs = ["labels.csv", "index.html", "mine.json", "support/a/0.png", "new/a/1.png"]
    for path in theirs + ["model.safetensors"] * (name != "export"):
        assert main([*command, f"--output={path}"]) == 1
        assert f"would overwrite {path}" in capsys.readouterr().err
    for path, cause in (
        ("run/results.json", "is needed"),
        ("new", "is a directory"),
        ("labels.csv/x", "not a folder"),
    ):
        assert main([*command, f"--output={path}", "--overwrite"]) == 1
        assert cause in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize("name", COMMANDS)
def test_overwrite_replaces_it_and_an_earlier_output_needs_no_flag(files, capsys, name):
    command, path = [*COMMANDS[name].split(), "--output=labels.csv"], pathlib.Path("labels.csv")
    assert main([*command, "--overwrite"]) == 0 and b"a.png,cat" not in path.read_bytes()
    for other, line in COMMANDS.items():  # Each stops at the guard, or else at its missing source.
        line = line.replace("run", "gone").replace("model.safetensors", "gone")
        assert main([*line.split(), "--output=labels.csv"]) == 1
        assert ("would overwrite" in capsys.readouterr().err) == (other != name)


def test_a_redirected_stream_is_added_to(tmp_path):
    with open(tmp_path / "log", "a") as log:
        print("before", file=log, flush=True)
        write_atomically(f"/dev/fd/{log.fileno()}", "after\n")
    assert (tmp_path / "log").read_text() == "before\nafter\n"
