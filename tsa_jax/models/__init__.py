"""Built-in and pretrained networks, `as_model` to wrap your own, and `lora` to adapt either."""

from tsa_jax.models.layers import BatchNorm, ConvBlock
from tsa_jax.models.low_rank import lora
from tsa_jax.models.model import Model, as_model
from tsa_jax.models.networks import MLP, ConvNet
from tsa_jax.models.pretrained.loading import load_pretrained
from tsa_jax.models.resnet12 import ResNet12

__all__ = [
    "MLP",
    "BatchNorm",
    "ConvBlock",
    "ConvNet",
    "Model",
    "ResNet12",
    "as_model",
    "load_pretrained",
    "lora",
]
