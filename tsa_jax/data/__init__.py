"""Datasets, and the few-shot tasks drawn from them."""

from tsa_jax.data.curves import RegressionTasks
from tsa_jax.data.images.arrays import dataset_from_arrays
from tsa_jax.data.images.catalog import load_dataset
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episodes import ImageTasks

__all__ = ["ImageDataset", "ImageTasks", "RegressionTasks", "dataset_from_arrays", "load_dataset"]
