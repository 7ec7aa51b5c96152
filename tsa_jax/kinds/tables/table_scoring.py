"""Scoring a table's model, its control and the classical baselines on one fold, task by task.

The unit of every mean and interval is a task, since episodes of one task share their rows.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core import parallel
from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Task
from tsa_jax.data.tables.boosted_trees import one_thread
from tsa_jax.data.tables.encoding import POSITIVE
from tsa_jax.data.tables.table_episodes import TableTasks
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import MODEL, Contender
from tsa_jax.kinds.tables import intervals
from tsa_jax.kinds.tables.baselines import Baseline, fit_baselines
from tsa_jax.kinds.tables.intervals import FACTORS, AsEstimates, Estimates
from tsa_jax.kinds.tables.metrics import episode_scores, row_mean, task_scores
from tsa_jax.training.evaluation import estimate, measure, measuring_calls

MODEL_ALONE = "model_alone"
"""The name of the model's own scores, where a baseline was kept in its place."""

_BLOCK_NUMBERS = 1 << 23
_MEMBERSHIP_EPISODES = 10
_LEAST_LEAD = 0.03  # A baseline must lead by this share of the score to replace the model.


class Validated(NamedTuple):
    """What validation decides besides the weights.

    Attributes:
        kept: The name of the baseline that answers in the model's place, if there is one.
        coverages: For each validation task, what its intervals hold under each of `FACTORS`.
    """

    baselines: Mapping[str, Baseline]
    kept: str | None = None
    coverages: list[list[float]] | None = None

    def kept_record(self) -> Record | None:
        """The kept baseline and its name, as JSON."""
        return {"name": self.kept, **self.baselines[self.kept].to_json()} if self.kept else None


class FoldScorer:
    """Scores on the episodes of one fold.

    Args:
        metric: What is reported.
    """

    def __init__(self, tasks: TableTasks, metric: str, config: Config) -> None:
        self._tasks, self._metric, self._config = tasks.for_scoring(), metric, config
        self._fold, self._encoding = tasks.fold, tasks.fold.encoding
        self._statistic = AsEstimates(bool(self._encoding.classes))

    def validate(self, model: Contender) -> Validated:
        """Tunes the baselines, and keeps the best if it clearly beats the model."""
        config, episodes = self._config, self._episodes("val", self._config.val_episodes)

        def tune() -> dict[str, Baseline]:
            validation = next(self._blocks("val", config.val_episodes))[1]
            return fit_baselines(self._tasks, self._metric, validation, config.seed)

        baselines = parallel.from_leader(tune)
        if config.table_format == 1:
            return Validated(baselines)
        found, kept = self._answers(model, "val", episodes)[0], None
        if config.clustered and config.fall_back:
            kept = self._clear_winner("val", found, baselines)
        if kept and self._fold.periods:
            # All tasks share the surprises of one period, so a win there could still be luck.
            earlier = self._answers(model, "train", episodes)[0]
            kept = self._clear_winner("train", earlier, {kept: baselines[kept]})
        coverages = self._coverages("val", self._as_kept("val", found, baselines, kept))
        return Validated(baselines, kept, coverages)

    def score(
        self, contenders: Mapping[str, Contender], split: str, episodes: int, validated: Validated
    ) -> Record:
        """The names of the split's tasks, and each contender's score on each; None if undefined."""
        count = len(self._fold.tasks[split])
        episodes, (baselines, kept, _) = self._episodes(split, episodes), validated
        answers = {name: self._answers(one, split, episodes) for name, one in contenders.items()}
        found, routed = answers[MODEL]
        ours = self._as_kept(split, found, baselines, kept)
        means = {name: ours.mean if kept else one.mean for name, (one, _) in answers.items()}
        means |= {MODEL_ALONE: found.mean} if kept else {}
        scores = self._scores(split, means, baselines, in_units=True)
        record: Record = {
            "tasks": [self._tasks.table.tasks[task] for task in self._fold.tasks[split]],
            "episodes": episodes,
            "scores": {k: [None if np.isnan(x) else x for x in v] for k, v in scores.items()},
            "baseline": validated.kept_record(),
        }
        if self._encoding.target_type == POSITIVE:
            encoded = self._scores(split, {MODEL: ours.mean}, {}, in_units=False)[MODEL]
            record["log_scores"] = (encoded * self._encoding.scale**2).tolist()
        if coverages := self._coverages(split, ours):
            record["coverage90"] = [row[intervals.UNCHANGED] for row in coverages]
            if validated.coverages:
                record["coverages"] = {"val": validated.coverages, "test": coverages}
            elif self._config.table_format > 1:
                record["coverages"] = {"test": coverages}
        if routed is not None:
            record["clusters"] = len(contenders[MODEL].params.centroids)
            record["cluster_in_fold"] = _votes(routed, count).argmax(1).tolist()
        return record

    def members(self, model: Contender) -> list[dict[str, float]]:
        """For each cluster its test tasks, each with the share of its episodes that went there."""
        tasks, names = self._fold.tasks["test"], self._tasks.table.tasks
        groups: list[dict[str, float]] = [{} for _ in model.params.centroids]
        if len(groups) == 1:
            return [{names[task]: 1.0 for task in tasks}]
        episodes = min(
            _MEMBERSHIP_EPISODES * len(tasks), self._episodes("test", self._config.episodes)
        )
        clusters = self._answers(model, "test", episodes)[1]
        assert clusters is not None
        for task, votes in zip(tasks, _votes(clusters, len(tasks)), strict=True):
            groups[votes.argmax()][names[task]] = round(float(votes.max()), 2)
        return groups

    def calls(self, contender: Contender) -> list[parallel.Call]:
        """The programs that `score` would run."""
        chunk = self._config.task_chunk
        return measuring_calls(*contender[:2], self._tasks, self._statistic, "test", chunk)

    def _episodes(self, split: str, wanted: int) -> int:
        """At least so many episodes, with as many for each task."""
        count = len(self._fold.tasks[split])
        return count * -(-wanted // count)

    def _answers(
        self, contender: Contender, split: str, episodes: int
    ) -> tuple[Estimates, np.ndarray | None]:
        found, clusters = measure(
            contender.learner,
            contender.params,
            self._tasks,
            self._statistic,
            split,
            episodes,
            seed=self._config.seed,
            task_chunk=self._config.task_chunk,
        )
        if not np.isfinite(found.mean).all():
            raise UserError(f"Adaptation of {contender.title} diverged. Lower --inner_lr.")
        return found, clusters

    def _blocks(self, split: str, episodes: int) -> Iterator[tuple[np.ndarray, Task]]:
        tasks = self._tasks
        size = max(1, _BLOCK_NUMBERS // ((tasks.shots + tasks.queries) * tasks.inputs.shape[1]))
        for start in range(0, episodes, size):
            block = np.arange(start, min(start + size, episodes))
            yield block, tasks.sample(split, block)

    def _as_kept(
        self, split: str, found: Estimates, baselines: Mapping[str, Baseline], kept: str | None
    ) -> Estimates:
        if kept is None:
            return found
        blocks = self._blocks(split, len(found.mean))
        parts = [baselines[kept](task.support, task.query.inputs) for _, task in blocks]
        return found.moved_to(np.concatenate(parts))

    def _scores(
        self,
        split: str,
        means: Mapping[str, np.ndarray],
        baselines: Mapping[str, Baseline],
        *,
        in_units: bool,
    ) -> dict[str, np.ndarray]:
        """Each task's score, in the target's units or on the scale that the models work on."""
        encoding, parts = self._encoding, []
        with one_thread():
            for block, (support, query) in self._blocks(split, len(means[MODEL])):
                said = {name: x[block] for name, x in means.items()}
                said |= {name: one(support, query.inputs) for name, one in baselines.items()}
                if in_units and not encoding.classes:
                    said = {k: intervals.decoded(encoding, x, support) for k, x in said.items()}
                    query = query._replace(targets=encoding.decode(query.targets))
                parts.append({k: episode_scores(self._metric, x, query) for k, x in said.items()})
        return {name: self._by_task(split, [x[name] for x in parts]) for name in parts[0]}

    def _by_task(self, split: str, parts: list[np.ndarray]) -> np.ndarray:
        scores = np.concatenate(parts)
        # Training episodes do not go through the tasks in turn, so each is a unit of its own.
        return scores if split == "train" else task_scores(scores, len(self._fold.tasks[split]))

    def _clear_winner(
        self, split: str, found: Estimates, baselines: Mapping[str, Baseline]
    ) -> str | None:
        """The best baseline, if its lead on the model is beyond the 95% interval over tasks."""
        scores = self._scores(split, {MODEL: found.mean}, baselines, in_units=False)
        ours, sign = scores.pop(MODEL), -1 if self._metric == "mse" else 1
        if (defined := ~np.isnan(ours)).sum() < 2:
            return None
        leads = {name: estimate(sign * (theirs - ours)[defined]) for name, theirs in scores.items()}
        best = max(leads, key=lambda name: leads[name].mean)
        least = _LEAST_LEAD * abs(ours[defined].mean())
        return best if leads[best].mean > max(leads[best].ci95, least) else None

    def _coverages(self, split: str, found: Estimates) -> list[list[float]] | None:
        """`[tasks, factors]`: the share of each task's targets within the widened intervals."""
        if found.lower is None:
            return None
        parts = []
        for block, (_, query) in self._blocks(split, len(found.mean)):
            part = jax.tree.map(lambda x, block=block: x[block], found)
            needed = intervals.needed_factors(self._encoding, part, query.targets)
            parts.append(np.stack([row_mean(needed <= x, query.mask) for x in FACTORS], 1))
        by_episode = np.concatenate(parts).reshape(-1, len(self._fold.tasks[split]), len(FACTORS))
        return by_episode.mean(0).round(6).tolist()


def _votes(clusters: np.ndarray, tasks: int) -> np.ndarray:
    """`[tasks, clusters]`: the share of each task's episodes that went to each cluster."""
    return np.eye(clusters.max() + 1)[clusters.reshape(-1, tasks)].mean(0)
