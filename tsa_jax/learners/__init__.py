"""Meta-learning methods. Each function returns a `Learner`."""

from tsa_jax.clustering.routes import (
    route_by_centroid,
    route_by_evidence,
    route_by_initialization,
    route_by_support_loss,
    route_softly,
)
from tsa_jax.learners.alpaca import alpaca
from tsa_jax.learners.cavia import cavia
from tsa_jax.learners.hsml import hsml
from tsa_jax.learners.imaml import imaml
from tsa_jax.learners.maml import anil, fomaml, maml, meta_sgd
from tsa_jax.learners.maml_plus_plus import maml_plus_plus
from tsa_jax.learners.matching_net import matching_net
from tsa_jax.learners.meta_lstm import meta_lstm
from tsa_jax.learners.mixed_effects import mixed_effects
from tsa_jax.learners.mmaml import mmaml
from tsa_jax.learners.proto_maml import proto_maml
from tsa_jax.learners.protonet import protonet
from tsa_jax.learners.r2d2 import r2d2
from tsa_jax.learners.reptile import reptile
from tsa_jax.learners.tsa import tsa
from tsa_jax.learners.xb_maml import xb_maml

__all__ = [
    "alpaca",
    "anil",
    "cavia",
    "fomaml",
    "hsml",
    "imaml",
    "maml",
    "maml_plus_plus",
    "matching_net",
    "meta_lstm",
    "meta_sgd",
    "mixed_effects",
    "mmaml",
    "proto_maml",
    "protonet",
    "r2d2",
    "reptile",
    "route_by_centroid",
    "route_by_evidence",
    "route_by_initialization",
    "route_by_support_loss",
    "route_softly",
    "tsa",
    "xb_maml",
]
