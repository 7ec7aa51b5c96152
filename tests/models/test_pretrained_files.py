"""What is said when a pretrained network's files are missing, damaged or of another kind."""

import json

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.frozen_toys import write_checkpoint
from tsa_jax import UserError
from tsa_jax.models.pretrained import hub
from tsa_jax.models.pretrained.loading import open_pretrained


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "models--x" / "snapshots" / "abc", 0)


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *a, **k: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)


def test_offline_with_no_cached_weights(uncached):
    with pytest.raises(UserError, match=r"not in the cache, and TSA_JAX_OFFLINE.*into a folder"):
        open_pretrained("dinov2_small")


def test_a_first_download_says_its_size_and_a_failed_one_what_to_do(uncached, monkeypatch):
    def download(*arguments, **options):
        raise ConnectionError("no route")

    told = []
    monkeypatch.delenv("TSA_JAX_OFFLINE")
    monkeypatch.setattr(hub, "notice", told.append)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"Could not download .*no route.*Try again online"):
        open_pretrained("dinov2_small")
    assert told == ["Downloading facebook/dinov2-small (88 MB), once."]


def test_damaged_weights_in_the_cache_name_the_folder_to_delete(folder, monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda published: hub.in_folder(folder))
    with pytest.raises(UserError, match=r"cut off or damaged. Delete \S*models--x and"):
        open_pretrained("dinov2_small")


@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "is cut off"), ("config.json", "is damaged")]
)
def test_a_cut_off_or_missing_file(folder, name, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{name} {message}"):
        open_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises(UserError, match=f"lacks {name}"):
        open_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "clip"}, "'clip', which is not supported. Use a DINOv2"),
        ({"use_swiglu_ffn": True}, "Only DINOv2 with a GELU MLP"),
        ({"num_hidden_layers": 3}, "does not fit its config.json"),
    ],
)
def test_another_architecture(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        open_pretrained(folder)


def change_tensors(folder, changes):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: np.float32(x) for name, x in changes.items()}, path)


def test_a_tensor_with_no_place_is_refused_and_a_head_is_not(folder):
    head = {"classifier.weight": np.ones((3, 32)), "embeddings.mask_token": np.ones((1, 16))}
    change_tensors(folder, head)
    assert open_pretrained(folder).module.depth == 2
    change_tensors(folder, {"embeddings.register_tokens": np.ones((1, 4, 16))})
    with pytest.raises(UserError, match=r"no place for embeddings\.register_tokens"):
        open_pretrained(folder)


def test_a_tensor_of_another_size_is_refused(folder):
    wider = {"weight": np.ones((32, 16)), "bias": np.ones(32)}
    change_tensors(folder, {f"encoder.layer.1.mlp.fc1.{k}": x for k, x in wider.items()})
    with pytest.raises(UserError, match=r"does not fit its config\.json.*fc1"):
        open_pretrained(folder)


@pytest.mark.parametrize(
    ("processor", "standardize"),
    [
        ({"image_mean": [0.5] * 3, "image_std": 0.25}, lambda x: (x - 0.5) / 0.25),
        ({"do_normalize": False}, lambda x: x),
        ({"do_rescale": False, "image_mean": 128, "image_std": 64}, lambda x: (255 * x - 128) / 64),
    ],
)
def test_the_preprocessors_scale_is_used(folder, processor, standardize):
    usual, images = open_pretrained(folder), np.random.default_rng(0).random((2, 8, 8, 3), "f4")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    own = open_pretrained(folder)
    # The images that ImageNet's scale takes to the same values.
    twins = standardize(images) * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]
    expected = jax.jit(usual.module.apply)(usual.weights, twins)
    np.testing.assert_allclose(jax.jit(own.module.apply)(own.weights, images), expected, atol=1e-4)
    assert own.sha256 != usual.sha256  # Cached features and adapters belong to one of them.


def resnet_folder(folder, stages, **config):
    """A ResNet of basic blocks in timm's layout, under the config of a ResNet-18."""
    layers, width = {("conv1", "bn1"): (64, 3, 7, 7)}, 64
    for stage, count in enumerate(stages):
        for block in range(count):
            at, before, width = f"layer{stage + 1}.{block}", width, 64 << stage
            layers[f"{at}.conv1", f"{at}.bn1"] = (width, before, 3, 3)
            layers[f"{at}.conv2", f"{at}.bn2"] = (width, width, 3, 3)
            if before != width:
                layers[f"{at}.downsample.0", f"{at}.downsample.1"] = (width, before, 1, 1)
    tensors = {}
    for (convolution, norm), shape in layers.items():
        tensors[f"{convolution}.weight"] = np.zeros(shape, np.int8)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = np.ones(shape[0], np.int8)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", **config}))
    return folder


def test_a_resnet_is_the_one_that_its_config_describes(tmp_path):
    halves = {"mean": [0.5] * 3, "std": [0.5] * 3}
    network = open_pretrained(resnet_folder(tmp_path, (2, 2, 2, 2), pretrained_cfg=halves))
    assert network.module.input_scale == ((0.5,) * 3, (0.5,) * 3)
    with pytest.raises(UserError, match="global_pool 'avg' are supported, not 'max'"):
        open_pretrained(resnet_folder(tmp_path, (2, 2, 2, 2), global_pool="max"))
    with pytest.raises(UserError, match=r"resnet18 has no place for layer1\.2\."):
        open_pretrained(resnet_folder(tmp_path, (3, 4, 6, 3)))
