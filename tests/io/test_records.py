import json
import pathlib

import pytest

from tsa_jax.core.errors import UserError
from tsa_jax.io.metrics_log import MetricsLog, read_lines
from tsa_jax.io.results import read_record, write_record
from tsa_jax.report.summary import summarize

STORED = pathlib.Path(__file__).parents[1] / "stored" / "v1"


def test_stray_lines_of_a_log_are_named_and_passed_over(tmp_path, caplog):
    good = '{"phase": "meta", "step": 1, "loss": 0.5}\n'
    stray = ["{}", "3", "a note", '{"phase": "meta"}', '{"phase": "meta", "step": 2, "loss": "x"}']
    (tmp_path / "metrics.jsonl").write_text(good + "\n".join(stray) + '\n\n{"phase": "me')
    assert read_lines(tmp_path) == [{"phase": "meta", "step": 1, "loss": 0.5}]
    assert "metrics.jsonl that are not metrics: 2, 3, 4, 5, 6." in caplog.text
    MetricsLog(tmp_path).close()
    assert (tmp_path / "metrics.jsonl").read_text() == good


def test_a_missing_key_names_its_file(tmp_path):
    write_record(tmp_path / "results.json", {"control": {"mean": 1.0}})
    record = read_record(tmp_path / "results.json")
    assert record.get("mean") is None and record["control"] == {"mean": 1.0}
    with pytest.raises(UserError, match=r"results.json lacks the key 'ci95'"):
        record["control"]["ci95"]


@pytest.mark.parametrize("name", ["run", "image_run"])
def test_no_key_of_the_results_is_missed_without_a_name(tmp_path, name):
    whole = json.loads((STORED / name / "results.json").read_text())
    places = [(whole, key) for key in whole]
    places += [(part, key) for part in whole.values() if isinstance(part, dict) for key in part]
    for part, key in places:
        value = part.pop(key)
        (tmp_path / "results.json").write_text(json.dumps(whole))
        try:
            assert "±" in summarize(read_record(tmp_path / "results.json"))
        except UserError as error:
            assert "results.json" in str(error)
        part[key] = value
