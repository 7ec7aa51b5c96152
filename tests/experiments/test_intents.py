"""The text example, on made-up intents and a tiny BERT."""

import json
import zipfile

import numpy as np
import pytest

from experiments.examples import intents
from tests.models.test_load_pretrained import write_bert
from tests.stored.pretrained.make_text_references import tiny_tensors
from tsa_jax.models import load_pretrained


@pytest.fixture
def tasks(tmp_path):
    """Two domains of 15 intents. A text is its domain, its intent and two random words."""
    rng = np.random.default_rng(0)
    domains = {str(d): [str(10 + 15 * d + i) for i in range(15)] for d in range(2)}
    data = {
        split: [
            [f"{domain} {name} {rng.integers(2, 10)} {rng.integers(2, 10)}", name]
            for domain, names in domains.items()
            for name in names * 4
        ]
        for split in intents.SPLITS
    }
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data_full.json", json.dumps(data))
        archive.writestr("domains.json", json.dumps(domains))

    def tokenize(texts):
        ids = np.array([text.split() for text in texts]).astype(np.int32)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    return intents.Intents(tmp_path / "data.zip", tokenize)


def test_splits_share_no_intent_and_labels_follow_the_intents(tasks):
    seen = []
    for split in intents.SPLITS:
        support, query = tasks.sample(split, np.arange(40))
        known, asked = support.inputs["input_ids"], query.inputs["input_ids"]
        assert np.all(asked[..., 0] == np.arange(40)[:, None] % 2)
        assert np.all(support.targets == np.arange(4))
        assert np.all(np.take_along_axis(known[..., 1], query.targets, 1) == asked[..., 1])
        seen.append(set(known[..., 1].flat))
    assert [len(x) for x in seen] == [14, 8, 8] and len(set.union(*seen)) == 30


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_training_teaches_the_encoder_to_ignore_the_random_words(tasks, tmp_path, capsys):
    tensors = {name: x for name, x in tiny_tensors().items() if "layer.1." not in name}
    encoder = load_pretrained(write_bert(tmp_path / "bert", tensors, num_hidden_layers=1))
    record = intents.compare(encoder, tasks, "value", (0.03,), steps=40, episodes=64)
    for name in "single", "clustered":
        gain = record["scores"][name]["against"]["frozen"]
        assert gain["difference"] > gain["difference_ci95"]
    intents.show(record)
    assert " on single" in capsys.readouterr().out
