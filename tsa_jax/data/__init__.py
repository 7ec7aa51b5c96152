"""Datasets, and the few-shot tasks drawn from them."""

from tsa_jax.data.arrays import dataset_from_arrays
from tsa_jax.data.catalog import load_dataset
from tsa_jax.data.dataset import ImageDataset
from tsa_jax.data.episodes import ImageTasks
from tsa_jax.data.regression import RegressionTasks

__all__ = ["ImageDataset", "ImageTasks", "RegressionTasks", "dataset_from_arrays", "load_dataset"]
