"""Accuracies (%) published by Zhou et al., "Task Similarity Aware Meta Learning" (UAI 2021).

They are printed beside ours for comparison. None of them was measured by this project.
"""

from experiments.study import MISSING, Setting

_SETTINGS = [(5, 1), (5, 5), (10, 1), (10, 5)]
_TABLES = {
    ("cifar_fs", "support_plus_one"): {
        "matching_net": (36.64, 42.68, 15.02, 32.53),
        "meta_lstm": (41.93, 61.40, 31.40, 41.25),
        "reptile": (51.26, 68.62, 35.73, 54.35),
        "hsml": (46.72, 68.76, 33.89, 53.94),
        "mmaml": (40.64, 49.64, 23.80, 37.19),
        "imaml": (49.72, 60.83, 30.02, 47.13),
        "fomaml": (47.03, 64.20, 34.65, 51.35),
        "maml": (51.98, 68.91, 38.48, 55.24),
        "tsa_maml": (53.07, 71.37, 39.77, 58.05),
    },
    ("cifar_fs", "transductive"): {
        "reptile": (54.03, 72.60, 38.41, 57.16),
        "hsml": (54.71, 69.62, 38.49, 55.51),
        "mmaml": (45.16, 58.56, 27.30, 41.26),
        "imaml": (55.13, 64.44, 34.23, 49.76),
        "fomaml": (49.30, 66.96, 37.83, 53.23),
        "maml": (57.46, 72.75, 39.97, 56.21),
        "maml_l": (55.66, 68.29, 40.77, 53.74),
        "tsa_maml": (58.21, 73.52, 42.18, 58.69),
    },
    ("tiered_imagenet", "support_plus_one"): {
        "maml": (48.50, 65.93, 32.41, 48.81),
        "tsa_maml": (48.82, 67.82, 34.48, 52.26),
    },
    ("tiered_imagenet", "transductive"): {
        "maml": (50.48, 68.06, 34.25, 51.69),
        "tsa_maml": (52.03, 68.97, 35.78, 52.50),
    },
}
GROUPED = "aircraft_birds_fungi"
_GROUPED = {  # 5-way 5-shot, transductive.
    "maml": {"aircraft": 67.82, "birds": 70.55, "fungi": 53.20},
    "tsa_maml": {"aircraft": 72.84, "birds": 74.80, "fungi": 56.86},
}
CLUSTERS = 5  # In the CIFAR-FS and tieredImageNet tables.


def accuracy(
    dataset: str, bn_mode: str, method: str, setting: Setting, domain: str | None = None
) -> str:
    """The published figure for exactly this case, as a table cell."""
    if (dataset, bn_mode, setting) == (GROUPED, "transductive", (5, 5)) and method in _GROUPED:
        domains = _GROUPED[method]
        figure = domains.get(domain) if domain else sum(domains.values()) / len(domains)
    else:
        row = _TABLES.get((dataset, bn_mode), {}).get(method, ())
        figure = dict(zip(_SETTINGS, row, strict=False)).get(setting)
    return MISSING if figure is None else f"{figure:.2f}"
