"""Scores the default table model and GPBoost on `imports.csv.gz`, with rows split at random.

    python -m experiments.benchmarks.benchmark_imports --data_dir=data --workdir=runs/imports

This is the protocol of Sigrist (2023), on one of four folds: the tasks are known, and a quarter of
the rows are held out. GPBoost comes from the `benchmark` extra.
"""

import functools
import pathlib
import time

import numpy as np
import pandas as pd

import tsa_jax
from experiments.benchmarks import table_records
from tsa_jax.pipeline.predictor import load_predictor
from tsa_jax.training.evaluation import estimate

_TASK, _TARGET = "commodity_id", "trade_usd"
_DEPTHS, _LEAF_ROWS, _MOST_ROUNDS = (2, 5), (10, 100), 300
_EXACT = {"matrix_inversion_method": "cholesky"}
_FIXED = {"learning_rate": 0.1, "num_leaves": 1024, "metric": "mse", "verbose": -1}


def ours(train: pd.DataFrame, test: pd.DataFrame, workdir: pathlib.Path) -> np.ndarray:
    """The logarithms that a default run predicts, with all training rows as its known rows."""
    tsa_jax.run(workdir, dataset=train, task_column=_TASK, target_column=_TARGET)
    found = load_predictor(workdir).predict(train, test.drop(columns=_TARGET))
    return np.log(found.prediction.to_numpy())


def gpboost(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """The logarithms that GPBoost predicts, tuned on a fifth of the rows and then fitted to all."""
    import gpboost as gpb

    inputs = train.select_dtypes("number").columns.drop([_TASK, _TARGET])

    def dataset(rows: pd.DataFrame) -> gpb.Dataset:
        return gpb.Dataset(rows[inputs].to_numpy(), np.log(rows[_TARGET].to_numpy()))

    def slopes(rows: pd.DataFrame) -> np.ndarray:
        """As in the paper, each commodity has its own quadratic trend."""
        return ((rows.t - train.t.mean()) / train.t.std()).to_numpy()[:, None] ** [1, 2]

    def random_effects(rows: pd.DataFrame) -> gpb.GPModel:
        given = {"group_rand_coef_data": slopes(rows), "ind_effect_group_rand_coef": [1, 1]}
        return gpb.GPModel(group_data=rows[_TASK].to_numpy(), **given, **_EXACT)

    def asked(rows: pd.DataFrame) -> dict[str, np.ndarray]:
        return {
            "group_data_pred": rows[_TASK].to_numpy(),
            "group_rand_coef_data_pred": slopes(rows),
        }

    fitted, held = train[train.index % 5 > 0], train[train.index % 5 == 0]
    tried = []
    for depth, leaf_rows in ((depth, rows) for depth in _DEPTHS for rows in _LEAF_ROWS):
        settings = _FIXED | {"max_depth": depth, "min_data_in_leaf": leaf_rows}
        effects = random_effects(fitted)
        effects.set_prediction_data(**asked(held))
        stopping = {"valid_sets": dataset(held), "early_stopping_rounds": 10, "verbose_eval": False}
        booster = gpb.train(settings, dataset(fitted), _MOST_ROUNDS, effects, **stopping)
        tried.append((booster.best_score["valid_0"]["l2"], booster.best_iteration, settings))
    _, rounds, settings = min(tried, key=lambda one: one[0])
    booster = gpb.train(settings, dataset(train), rounds, random_effects(train))
    return booster.predict(test[inputs].to_numpy(), **asked(test))["response_mean"]


def main() -> None:
    given = table_records.parser(__doc__).parse_args()
    frame = pd.read_csv(given.data_dir / "tables" / "imports.csv.gz", dtype={"comm_code": str})
    frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    train, test = frame[frame.index % 4 > 0], frame[frame.index % 4 == 0]

    def summary(values: np.ndarray) -> dict[str, float]:
        """The mean over rows, with an interval that counts tasks."""
        sums = pd.Series(values - values.mean()).groupby(test[_TASK].to_numpy()).sum()
        return {"mean": values.mean(), "ci95": estimate(sums.values).ci95 * len(sums) / len(values)}

    errors, record, default = {}, {}, functools.partial(ours, workdir=given.workdir)
    for name, predict in (("model", default), ("gpboost", gpboost)):
        began = time.process_time()
        errors[name] = np.square(predict(train, test) - np.log(test[_TARGET].to_numpy()))
        record[name] = summary(errors[name]) | {"cpu_seconds": round(time.process_time() - began)}
    lead = summary(errors["model"] - errors["gpboost"])
    record["gpboost"] |= {"difference": lead["mean"], "difference_ci95": lead["ci95"]}
    command = f"python -m {__spec__.name} --data_dir=data --workdir=runs/imports"
    table_records.write(given.records, "imports_rows", command, {"metric": "mse", **record})
    print(record)


if __name__ == "__main__":
    main()
