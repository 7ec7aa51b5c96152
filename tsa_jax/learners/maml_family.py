"""The `Method` records of MAML, FOMAML, ANIL and Meta-SGD, each of which takes either head."""

import functools
from typing import Any

from tsa_jax.core.config import PartialConfig
from tsa_jax.learners.heads import builder, maml_with_head
from tsa_jax.learners.maml import maml
from tsa_jax.learners.method import CONV_NET, Method


def _member(title: str, head_only: bool = False, **fixed: Any) -> Method:
    """The record of a method that is MAML with the options `fixed`."""
    build = builder(functools.partial(maml_with_head, **fixed), head_only=head_only)
    return Method(title, build, maml, clusterable=True, prototype_head=True)


def _anil_paper(run: PartialConfig) -> dict[str, Any]:
    images = dict(CONV_NET, filters=64, inner_lr=0.1, test_steps=5, meta_batch=32)
    return images if run.images else {}


def _anil_quick(run: PartialConfig) -> dict[str, Any]:
    # With a prototype head none of ANIL's weights move, so there is no change to cluster.
    return {"signature": "moments"} if run.images else _five_steps(run)


def _meta_sgd_paper(run: PartialConfig) -> dict[str, Any]:
    return {"inner_steps": 1, "test_steps": 1, **({"inner_lr": 0.01} if run.images else {})}


def _five_steps(run: PartialConfig) -> dict[str, Any]:
    return {} if run.images else {"inner_steps": 5, "test_steps": 5}


MAML = _member("MAML")
FOMAML = _member("FOMAML", first_order=True)
ANIL = _member("ANIL", head_only=True)._replace(paper=_anil_paper, quick=_anil_quick)
META_SGD = _member("Meta-SGD", learn_rates=True)._replace(paper=_meta_sgd_paper, quick=_five_steps)
