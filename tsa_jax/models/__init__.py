"""Networks, and the layers and adapter for meta-learning your own."""

from tsa_jax.models.layers import BatchNorm, ConvBlock
from tsa_jax.models.model import Model, as_model
from tsa_jax.models.networks import MLP, ConvNet

__all__ = ["MLP", "BatchNorm", "ConvBlock", "ConvNet", "Model", "as_model"]
