"""An export and a report hold none of this machine's folders, whatever kind of run they are of."""

import json
import pathlib

import numpy as np
import pytest

from tests.report.helpers import results
from tsa_jax.cli.main import main
from tsa_jax.io.model_file import read_model, write_model
from tsa_jax.report import write_report

STORED = pathlib.Path(__file__).parents[1] / "stored"
PATHS = {
    "dataset": ["/home/ann/photos", "C:\\Users\\ann\\more.zip", "omniglot"],
    "data_dir": "/home/ann/data",
    "init_from": "gs://ann/runs/first",
    "network": "/home/ann/nets.py:Net",
    "network_options": {"vectors": "~ann/glove.txt", "parts": ["/home/ann/a.npy"], "depth": 2},
}


@pytest.mark.parametrize(
    "name", ["v1/export.safetensors", "adapters/export.safetensors", "tables_v1/model.safetensors"]
)
def test_an_export_keeps_only_the_last_part_of_each_path(tmp_path, capsys, name):
    model, output = read_model(STORED / name), tmp_path / "shared.safetensors"
    # The first format records no kind of task, so a task column would make its model a table's.
    column = "order_column" if name.startswith("v1/") else "task_column"
    model.about["config"] |= PATHS | {column: "/day"}
    write_model(tmp_path / "private.safetensors", model)
    assert main(["export", f"--workdir={tmp_path}/private.safetensors", f"--output={output}"]) == 0
    config = read_model(output).about["config"]
    assert "ann" not in json.dumps(list(config.values()))
    assert config["dataset"] == ["photos", "more.zip", "omniglot"]
    assert (config["network"], config[column]) == ("nets.py:Net", "/day")
    assert config["network_options"] == {"vectors": "glove.txt", "parts": ["a.npy"], "depth": 2}
    said = capsys.readouterr().out
    assert "the file holds this text" in said and "vectors=glove.txt, without the folder" in said


def test_a_report_tells_paths_apart_without_their_folders(tmp_path):
    runs = {name: results(np.linspace(0.2, 0.8, 10)) for name in ("first", "second")}
    runs["first"]["config"] |= PATHS | {"seed": 0}
    runs["second"]["config"] |= PATHS | {"seed": 1, "network": "/home/ann/old/nets.py:Net"}
    write_report(runs, str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert not any(folder in page for folder in ("/ann", "\\ann", "~ann"))
    assert "Settings that differ" in page and "nets.py:Net (2)" in page
