"""Made-up runs in the format that `train` writes."""

import json

import numpy as np

from tsa_jax.training.evaluation import estimate


def results(scores, *, method="maml", metric="accuracy", domains=("birds",), **extra):
    scores = np.asarray(scores, float)
    parts = {name: scores[i :: len(domains)] for i, name in enumerate(domains)}
    config = {"preset": "paper", "dataset": list(domains), "ways": 5, "shots": 1}
    return {
        "format_version": 1,
        "method": method,
        "metric": metric,
        **estimate(scores)._asdict(),
        "bn_mode": "support",
        "devices": 1,
        "split": "test",
        "episodes": len(scores) // len(domains),
        "episode_set": "one",
        "per_episode": scores.tolist(),
        "by_domain": {name: estimate(part)._asdict() for name, part in parts.items()},
        "config": {**config, "warm_steps": 0, "steps": 60, "cluster_steps": 40},
        **extra,
    }


def tsa_results(domains=("birds", "fungi"), metric="accuracy"):
    """A run with every optional part."""
    rng = np.random.default_rng(0)
    ours = rng.uniform(0.4, 0.8, 20 * len(domains))
    theirs = ours - rng.uniform(0, 0.05, len(ours))

    def control(part):
        difference, ci95 = estimate((ours - theirs)[part])
        return {
            **estimate(theirs[part])._asdict(),
            "difference": difference,
            "difference_ci95": ci95,
        }

    groups = np.arange(30) % len(domains)
    curve = {"support_loss": [2, 1, 0.5], "query_metric": [0.2, 0.5, 0.6], "ci95": [0.02] * 3}
    by_domain = {name: control(slice(i, None, len(domains))) for i, name in enumerate(domains)}
    return results(
        ours,
        method="tsa_maml",
        metric=metric,
        domains=domains,
        seconds={"meta": 12.0, "tsa": 9.0},
        usage=dict(zip(domains, np.eye(len(domains)).tolist(), strict=True)),
        control={**control(slice(None)), "per_episode": theirs.tolist(), "by_domain": by_domain},
        clustering={
            "clusters": len(domains),
            "sizes": np.bincount(groups).tolist(),
            "separation": 0.5,
            "grouped": True,
            "map": {
                "xy": (groups[:, None] + rng.normal(0, 0.2, (30, 2))).tolist(),
                "cluster": groups.tolist(),
                "domain": [domains[i] for i in groups],
            },
        },
        inner_curves={
            "steps": [0, 1, 2],
            "split": "val",
            "episodes": 20,
            "curves": {"Control": curve, "TSA-MAML": {**curve, "support_loss": [2, 0.8, 0.3]}},
        },
    )


def write_run(folder, content, phases=()):
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(json.dumps(content))
    lines = [
        json.dumps({"phase": phase, "step": step, "loss": 1 / step, "val": step / 50}) + "\n"
        for phase in phases
        for step in (10, 20, 40)
    ]
    if lines:
        (folder / "metrics.jsonl").write_text("".join(lines))
    return str(folder)
