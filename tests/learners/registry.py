"""Every learner, built on tiny networks. Add an entry, and the contract suite runs on it."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax

from tsa_jax.clustering.routes import route_by_evidence
from tsa_jax.core.losses import cross_entropy
from tsa_jax.core.padding import cleared, mean_of_rows, side_by_side
from tsa_jax.core.types import Clustered
from tsa_jax.learners.alpaca import alpaca
from tsa_jax.learners.cavia import cavia
from tsa_jax.learners.hsml import hsml
from tsa_jax.learners.imaml import imaml
from tsa_jax.learners.maml import anil, fomaml, maml, meta_sgd
from tsa_jax.learners.maml_plus_plus import maml_plus_plus
from tsa_jax.learners.matching_net import matching_net
from tsa_jax.learners.meta_lstm import meta_lstm
from tsa_jax.learners.mmaml import mmaml
from tsa_jax.learners.proto_maml import proto_maml
from tsa_jax.learners.protonet import protonet
from tsa_jax.learners.r2d2 import r2d2
from tsa_jax.learners.reptile import reptile
from tsa_jax.learners.tsa import tsa
from tsa_jax.learners.xb_maml import xb_maml
from tsa_jax.models import MLP, BatchNorm, ConvNet
from tsa_jax.models.modulated import ImageEncoder, ModulatedConvNet

WAYS = 3
WIDTH = 16


class Networks(NamedTuple):
    """A classifier, the same without its head, and MMAML's pair. All have batch norm."""

    model: Any
    body: Any
    modulated: Any
    encoder: Any


class VectorNet(nn.Module):
    outputs: int | None = None
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, train=False):
        x, (gamma, beta) = x if isinstance(x, tuple) else (x, (0, 0))
        x = nn.Dropout(self.dropout)(side_by_side(x), deterministic=not train)
        x = nn.relu((1 + gamma) * BatchNorm()(nn.Dense(WIDTH, use_bias=False)(x)) + beta)
        return x if self.outputs is None else nn.Dense(self.outputs)(x)


class VectorEncoder(nn.Module):
    @nn.compact
    def __call__(self, support):
        mean = mean_of_rows(side_by_side(support.inputs), support.mask)
        return 0.1 * nn.Dense(2 * WIDTH)(mean).reshape(2, WIDTH)


VECTORS = Networks(VectorNet(WAYS), VectorNet(), VectorNet(WAYS), VectorEncoder())
DROPPING = Networks(
    VectorNet(WAYS, 0.5), VectorNet(None, 0.5), VectorNet(WAYS, 0.5), VectorEncoder()
)
IMAGES = Networks(
    ConvNet(WAYS, filters=2, depth=1),
    ConvNet(filters=2, depth=1),
    ModulatedConvNet(WAYS, widths=(2,)),
    ImageEncoder(widths=(2,), code_size=4),
)

_INNER = {"inner_lr": 0.5, "inner_steps": 3}
_REPTILE = {"inner_lr": 0.1, "inner_steps": 16, "test_steps": 8, "inner_batch": 6, "test_batch": 6}


def _two_clusters(base):
    """TSA whose tasks are routed by the sign of one input."""

    def route(params, key, support):
        return (side_by_side(cleared(support).inputs)[0, 0] > 0).astype(int)

    wrapped = tsa(base, route)

    def init(key, support):
        one = wrapped.init(key, support)
        doubled = jax.tree.map(lambda x: x.repeat(2, 0), (one.initializations, one.centroids))
        return one._replace(initializations=doubled[0], centroids=doubled[1])

    return wrapped._replace(init=init)


def _by_evidence(base):
    """TSA that mixes two different initializations."""

    def init(key, support):
        stack = jax.vmap(base.init, (0, None))(jax.random.split(key), support)
        return Clustered(stack, jax.tree.map(lambda x: x[0], stack), jax.numpy.zeros((2, 1)))

    return tsa(base, route_by_evidence(base))._replace(init=init)


def _two_bases(networks, **options):
    """XB-MAML just after its first step, which added a second basis. It has room for a third."""
    growth = {"least_bases": 2, "most_bases": 3, "noise": 0.1}
    learner = xb_maml(networks.model, cross_entropy, **_INNER, **growth, **options)

    def init(key, support):
        params = learner.init(key, support)
        return learner.loss.post_update(params, params, {"drift": 0.0})

    return learner._replace(init=init)


# name -> (networks, **options) -> Learner. The options are `bn_mode`, and `test_steps` except
# for the learners in WITHOUT_INNER_LOOP.
LEARNERS = {
    "maml": lambda n, **o: maml(n.model, cross_entropy, **_INNER, **o),
    "fomaml": lambda n, **o: fomaml(n.model, cross_entropy, **_INNER, **o),
    "anil": lambda n, **o: anil(n.body, MLP((), WAYS), cross_entropy, **_INNER, **o),
    "meta_sgd": lambda n, **o: meta_sgd(n.model, cross_entropy, inner_lr=0.5, **o),
    "maml_plus_plus": lambda n, **o: maml_plus_plus(n.model, cross_entropy, **_INNER, **o),
    "cavia": lambda n, **o: cavia(
        MLP((), WAYS), cross_entropy, body=n.body, context_size=WIDTH, **_INNER, **o
    ),
    "reptile": lambda n, **o: reptile(n.model, cross_entropy, **_REPTILE | o),
    "imaml": lambda n, **o: imaml(n.model, cross_entropy, **_INNER, **o),
    "meta_lstm": lambda n, **o: meta_lstm(n.model, cross_entropy, units=2, **_INNER, **o),
    "hsml": lambda n, **o: hsml(n.model, cross_entropy, width=4, **_INNER, **o),
    "mmaml": lambda n, **o: mmaml(
        n.modulated, n.encoder, cross_entropy, masked_encoder=True, **_INNER, **o
    ),
    "xb_maml": _two_bases,
    "matching_net": lambda n, **o: matching_net(n.body, **o),
    "matching_net_fce": lambda n, **o: matching_net(n.body, full_context=True, **o),
    "protonet": lambda n, **o: protonet(n.body, **o),
    "r2d2": lambda n, **o: r2d2(n.body, cross_entropy, penalty=1.0, **o),
    "proto_maml": lambda n, **o: proto_maml(n.body, inner_lr=0.02, inner_steps=1, **o),
    "tsa_maml": lambda n, **o: _two_clusters(LEARNERS["maml"](n, **o)),
}
# name -> networks -> Learner. They regress, here on one-hot targets, and have one batch-norm mode.
REGRESSORS = {
    "alpaca": lambda n: alpaca(n.body, rank=4),
    "tsa_alpaca": lambda n: _by_evidence(REGRESSORS["alpaca"](n)),
}
WITHOUT_INNER_LOOP = {"matching_net", "matching_net_fce", "protonet", "r2d2"}
