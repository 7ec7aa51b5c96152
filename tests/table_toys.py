"""Small tables whose truth is known. Each has the task column `shop` and the target `y`."""

import numpy as np
import pandas as pd

from tsa_jax.pipeline import presets

COLUMNS = {"task_column": "shop", "target_column": "y"}


def shops(tasks=30, rows=40, seed=0):
    """y = 50 + 5a + 2b + an offset for the shop + noise of variance 1."""
    rng, shop = np.random.default_rng(seed), np.repeat(np.arange(tasks), rows)
    a, b, noise = rng.normal(size=(3, len(shop))).round(3)
    y = 50 + 5 * a + 2 * b + 3 * rng.normal(size=tasks)[shop] + noise
    return pd.DataFrame({"shop": [f"s{i}" for i in shop], "a": a, "b": b, "y": y.round(3)})


def counts():
    frame, rng = shops(), np.random.default_rng(1)
    return frame.assign(y=rng.poisson(np.exp(rng.normal(size=30).repeat(40) + frame.a)))


def small_counts():
    frame = shops()
    return frame.assign(y=np.random.default_rng(1).poisson(np.exp(0.2 * frame.a)).clip(0, 8))


def scales():
    """Shops that sell from 1 to 10,000, with noise of 5%."""
    frame, noise = shops(), np.random.default_rng(1).normal(0, 0.05, 1200)
    return frame.assign(y=(np.logspace(0, 4, 30).repeat(40) * np.exp(0.2 * frame.a + noise)))


def opened(frame, **given):
    """The table as a run would open it."""
    return presets.resolve({"dataset": frame, **COLUMNS, **given})[1]
