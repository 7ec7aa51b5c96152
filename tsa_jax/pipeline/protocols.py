"""Kinds of task that are tested and answered in a way of their own. Others use `scoring`'s."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tsa_jax.io.results import Record
from tsa_jax.kinds.tables.table_kind import Tables
from tsa_jax.pipeline import table_runs
from tsa_jax.pipeline.trained import Trained


class Protocol(NamedTuple):
    """What becomes of a trained model.

    Attributes:
        test: `(run, (params, control), train) -> scores`, where `train(run)` gives such a pair
            for another run of the same plan.
        evaluate: `(trained, data, split) -> scores`.
        predictor: `trained -> what load returns`.
    """

    test: Callable[..., Record]
    evaluate: Callable[[Trained, Any, str], Record]
    predictor: Callable[[Trained], Any]


PROTOCOLS = {
    Tables.name: Protocol(table_runs.score_run, table_runs.score_again, table_runs.predictor),
}
