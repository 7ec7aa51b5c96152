"""The scores that a result is read against: what guessing gets, and what no model can beat."""

import re

import numpy as np

from tsa_jax.data.curves import SUITES, RegressionTasks
from tsa_jax.report.across_seeds import each_seed
from tsa_jax.report.runs import Results, task_name

CHANCE, GUESS, NOISE = "Chance", "Chance: the support's mean", "Noise alone"


def levels(results: Results, domain: str | None = None) -> dict[str, float]:
    """By name, the levels that are known for a domain, or for all of them together."""
    if results["metric"] == "auc":
        return {CHANCE: 0.5}
    ways = re.match(r"(\d+)(?: to (\d+))?-way", task_name(results))
    if ways and results["metric"] == "accuracy":
        return {CHANCE: float(np.mean(1 / np.arange(int(ways[1]), int(ways[2] or ways[1]) + 1)))}
    suite = SUITES.get(results["config"]["dataset"][0])
    if suite is None or results["metric"] != "mse":
        return {}
    guesses = [_guess(one, domain) for one in each_seed(results).values()]
    return {GUESS: float(np.mean(guesses))} | ({NOISE: suite.noise**2} if suite.noise else {})


def _guess(results: Results, domain: str | None) -> float:
    """The error of predicting the mean of the support's targets, on the episodes scored."""
    config = results["config"]
    shape = {name: config[name] for name in ("shots", "queries", "seed")}
    tasks = RegressionTasks(config["dataset"][0], **shape)
    indices = np.arange(len(results["per_episode"]))
    if domain:
        indices = indices[tasks.domains.index(domain) :: len(tasks.domains)]
    support, query = tasks.sample(results["split"], indices)
    return float(np.square(query.targets - support.targets.mean(1, keepdims=True)).mean())
