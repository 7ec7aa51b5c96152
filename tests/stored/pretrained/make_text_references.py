"""Writes `text_references.npz`: what transformers computes with MiniLM and with tiny BERTs.

It needs torch and transformers, but not JAX:

    python tests/stored/pretrained/make_text_references.py
"""

import pathlib
import zlib

import numpy as np

TEXTS = ["hi", "What is my checking account's balance?", "Réservez une table pour 2, à 19h30 !"]
TINY = {
    "model_type": "bert",
    "vocab_size": 40,
    "max_position_embeddings": 16,
    "type_vocab_size": 2,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
VARIANTS = {
    "default": {},
    "gelu_new": {"hidden_act": "gelu_new"},
    "gelu_pytorch_tanh": {"hidden_act": "gelu_pytorch_tanh"},
    "relu": {"hidden_act": "relu"},
    "silu": {"hidden_act": "silu"},
    "swish": {"hidden_act": "swish"},
    "epsilon": {"layer_norm_eps": 0.1},
}
TINY_INPUTS = {
    "input_ids": np.array([[1, 7, 39, 2, 5, 2], [1, 9, 2, 0, 0, 0]]),
    "attention_mask": np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]),
    "token_type_ids": np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0]]),
}


def tiny_tensors():
    """Made-up weights for `TINY`, under transformers' names."""
    width, hidden = TINY["hidden_size"], TINY["intermediate_size"]
    layers = {"embeddings.LayerNorm": (width,)}
    for i in range(TINY["num_hidden_layers"]):
        block = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
        block |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
        block |= {"intermediate.dense": (hidden, width), "output.dense": (width, hidden)}
        block |= {"output.LayerNorm": (width,)}
        layers |= {f"encoder.layer.{i}.{name}": shape for name, shape in block.items()}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    rows = {"word": "vocab_size", "position": "max_position_embeddings"}
    for name, size in (rows | {"token_type": "type_vocab_size"}).items():
        shapes[f"embeddings.{name}_embeddings.weight"] = (TINY[size], width)

    def tensor(name, shape):  # `RandomState` draws the same numbers in every version of NumPy.
        values = 0.4 * np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)
        return np.float32(values + name.endswith("LayerNorm.weight"))

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def main():
    import torch
    import transformers

    def features(model, inputs):
        tokens = model.eval()(**inputs).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        pooled = (tokens * mask).sum(1) / mask.sum(1), tokens[:, 0]
        return [torch.nn.functional.normalize(x).numpy() for x in pooled]

    torch.set_grad_enabled(False)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    values = {key: inputs[key].numpy() for key in ("input_ids", "attention_mask")}
    values["minilm"], _ = features(transformers.AutoModel.from_pretrained(name), inputs)
    inputs = {key: torch.tensor(x) for key, x in TINY_INPUTS.items()}
    for variant, changes in VARIANTS.items():
        config = transformers.BertConfig.from_dict(TINY | changes)
        model = transformers.BertModel(config, add_pooling_layer=False)
        model.load_state_dict({key: torch.tensor(x) for key, x in tiny_tensors().items()})
        values[f"{variant} mean"], values[f"{variant} cls"] = features(model, inputs)
    np.savez_compressed(pathlib.Path(__file__).with_name("text_references.npz"), **values)


if __name__ == "__main__":
    main()
