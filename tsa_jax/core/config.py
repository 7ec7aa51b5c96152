"""Every setting of a run, in the groups that `--help` shows. The flags are made from these."""

from collections.abc import Mapping
from typing import Any

from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import Setting, Settings, nearest
from tsa_jax.learners.proto_maml import INNER_LOSSES
from tsa_jax.learners.registry import METHODS, method_names
from tsa_jax.models.architectures import NETWORKS
from tsa_jax.models.modes import BN_MODES
from tsa_jax.pipeline import user_code
from tsa_jax.pipeline.kinds import KINDS, kind_of

AUTO, ALL = "auto", "all"
CONTROLS = ("shared", "single", "wide", "random")
_REF = "or your own as FILE.py:NAME or package.module:NAME"


def _all(traits: str, *settings: Setting) -> tuple[Setting, ...]:
    """Gives `traits` to each setting that has none of its own."""
    return tuple(one._replace(traits=one.traits or traits) for one in settings)


# fmt: off
_GROUPS: dict[str, tuple[Setting, ...]] = {
    "What to run": _all(
        "named",
        Setting("method", "tsa_maml", f"What to train, {_REF}."),
        Setting("tsa", False, "Wrap the method in TSA. Your own must be gradient-based."),
        Setting("network", "", f"By default conv4 for images and mlp otherwise; {_REF}.",
                traits="named network"),
        Setting("dataset", ("regression",),
                f"A name, tfds:NAME or a path, {_REF}. Repeat it, or use commas, for a mixture.",
                traits="named inherited scoring"),
        Setting("method_options", {}, "NAME=VALUE arguments for the method.",
                traits="named learner"),
        Setting("network_options", {}, "The same for the network.", traits="named network"),
        Setting("dataset_options", {}, "The same for your own dataset.",
                traits="named inherited scoring"),
        Setting("preset", "paper", "Defaults for the flags not given.", ("fast", "paper"),
                traits="named learner"),
        Setting("seed", 0, "Seeds the weights and the episodes.", most=2**31 - 1,
                traits="named inherited scoring"),
    ),
    "Tasks": _all(
        "inherited scoring",
        Setting("data_dir", "data", "Where named datasets are looked for and downloaded to.",
                traits="named inherited scoring free"),
        Setting("ways", 5, "Classes in a task.", least=2),
        Setting("shots", 1, "Support examples a class (a task, in regression).", least=1),
        Setting("queries", 15, "Query examples a class (a task, in regression).", least=1),
    ),
    "Network": _all(
        "network",
        Setting("filters", 32, "Channels in each block; in resnet12, in the first.", least=1),
        Setting("widening", 1.0, "Multiplies conv4's channels after each pool.", least=1, most=4),
        Setting("depth", 4, "The blocks of conv4. MAML-L has 12.", least=1),
        Setting("features", "mean", "How the last map becomes a vector.", ("mean", "flatten")),
        Setting("norm_scale", False, "Give conv4's batch norm a learned scale."),
        Setting("hidden", (40, 40), "The widths of mlp.", least=1),
        Setting("activation", "relu", "The activation of mlp.", ("relu", "tanh")),
        Setting("spread", 0.0, "How far from 0 the first units of mlp start to bend."),
        Setting("frozen", "", "Parameters whose dotted path matches this regular expression keep "
                "the values that the network came with."),
        Setting("dtype", "float32", "The type that a built-in network computes in.",
                ("float32", "bfloat16"), traits="inherited"),
    ),
    "Warm start": _all(
        "budget",
        Setting("warm_steps", 0, "Steps of supervised training before meta-training."),
        Setting("warm_batch", 128, "Images in a supervised step; a multiple of 32.", least=32),
        Setting("warm_lr", 6e-3, "The peak rate of the supervised phase."),
        Setting("warm_muon", 0.0, "Muon's peak rate for convolution kernels; 0 is off.", most=1),
        Setting("warm_from", "", "Reuse the warm start of the run in this directory.",
                traits="named"),
    ),
    "Adaptation": _all(
        "learner",
        Setting("head", "linear", "A prototype head serves any ways and shots.",
                ("linear", "prototype")),
        Setting("inner_loss", "plain", "What the inner steps of a prototype head descend.",
                INNER_LOSSES, traits="learner scoring"),
        Setting("mirror_average", False, "A prototype head answers from each image and its mirror.",
                traits="learner scoring"),
        Setting("frozen_blocks", 0, "Leading blocks that are meta-learned but not adapted."),
        Setting("bn_mode", "transductive", "Whose statistics normalize the queries.",
                (*BN_MODES, "stored"), traits="learner scoring"),
        Setting("inner_steps", 5, "Adaptation steps in training."),
        Setting("test_steps", 10, "Adaptation steps in validation, test and prediction.",
                traits="learner scoring"),
        Setting("inner_lr", 0.05, "The inner rate, on the mean loss."),
        Setting("inner_clip", 0.0, "Clip each element of the inner gradient; 0 is off."),
        Setting("inner_batch", 10, "Reptile's inner minibatch in training.", least=1),
        Setting("test_batch", 5, "Reptile's inner minibatch at test.", least=1),
        Setting("full_context", False, "Matching Net's full context embeddings."),
    ),
    "Meta-training": _all(
        "learner",
        Setting("steps", 60_000, "Outer steps of the first phase.", traits="budget learner"),
        Setting("meta_batch", 4, "Tasks in an outer step, over all devices.", least=1),
        Setting("optimizer", "adam", "The outer optimizer.", ("adam", "sgd")),
        Setting("outer_lr", 1e-3, "The outer rate."),
        Setting("schedule", "constant", "The first phase's rate decay.",
                ("constant", "cosine", "linear", "halving")),
        Setting("outer_clip", 0.0, "Clip each element of the outer gradient; 0 is off."),
        Setting("outer_clip_norm", 0.0, "Clip the outer gradient's norm; 0 is off."),
        Setting("init_from", "", "Reuse the first phase of the run in this directory.",
                traits="named"),
        Setting("more_steps", 0, "With --init_from, train its first phase on for this many steps.",
                traits="named"),
    ),
    "Clusters": _all(
        "clusters",
        Setting("clusters", 5, "How many initializations, or auto.", (AUTO,), least=1),
        Setting("cluster_tasks", 10_000, "Training tasks to cluster.", least=1),
        Setting("cluster_warm_steps", 0, "Supervised steps after clustering, over all clusters."),
        Setting("warm_together", False, "Take those steps in all clusters at once, not in turn."),
        Setting("shared_blocks", 0, "Leading blocks that the clusters share, or all.", (ALL,)),
        Setting("share_steps", "size", "What gives a cluster more of the supervised steps.",
                ("size", "gain")),
        Setting("stop_each", False, "Keep each cluster where its own validation tasks did best."),
        Setting("recluster", False, "Move centroids to the tasks that their clusters answer best."),
        Setting("cluster_rounds", 4, "Supervised rounds, if one of those three is on.", least=1),
        Setting("cluster_steps", 40_000, "Outer steps after clustering."),
        Setting("signature", "weights", "What is clustered.",
                ("weights", "magnitude", "moments", "features")),
        Setting("signature_steps", 20, "Adaptation steps of the `weights` signature.", least=1),
        Setting("signature_size", 0, "Project signatures to this size; 0 only if over 40,000."),
        Setting("routing", "centroids", "How a task picks a start; soft and evidence mix them.",
                ("centroids", "initializations", "support_loss", "soft", "evidence", "random")),
        Setting("routing_steps", 20, "Adaptation steps in routing, if not to centroids."),
        Setting("routing_temperature", 1.0, "Soft routing divides the summed support loss by it."),
        Setting("routing_top", 0, "Clusters that share a task in soft training; 0 is all."),
        Setting("prune", False, "Keep only the mixed clusters that validation needs."),
        Setting("fall_back", False, "Keep the single initialization if it validates better."),
        Setting("cluster_lr", 1e-3, "The outer rate after clustering, before its cosine decay."),
        Setting("gather", 4, "Tasks that a cluster gathers before it is updated.", least=1),
        Setting("control", False, "Also train a control for the same steps, and compare with it."),
        Setting("controls", ("single",), f"Which, with commas: {', '.join(CONTROLS)}.", CONTROLS),
    ),
    "Scoring": (
        Setting("episodes", 600, "Test episodes for each domain.", least=2, traits="scoring"),
        Setting("val_episodes", 200, "Validation episodes for each domain.", least=1),
        Setting("validations", 20, "How often each phase is validated after its start.", least=1),
    ),
    "Memory and resuming": _all(
        "free",
        Setting("checkpoint_every", 500, "Outer steps between checkpoints.", least=1),
        Setting("allow_edits", False, "Go on although your own code has been edited.",
                traits="free scoring"),
        Setting("remat", False, "Recompute inner steps in the backward pass, to save memory."),
        Setting("task_chunk", 0, "Tasks that a device works on at once; 0 suits the backend.",
                traits="free scoring"),
    ),
}
# fmt: on


# Past these a run would hang or overflow. `limits` refuses what does not fit in memory.
_MOST = {
    100: "depth frozen_blocks shared_blocks cluster_rounds",
    1000: "clusters",
    4096: "filters",
    10**4: "ways inner_steps test_steps signature_steps routing_steps",
    2**16: "hidden meta_batch warm_batch",
    10**5: "shots queries inner_batch test_batch validations",
    10**6: "episodes val_episodes",
    10**7: "steps more_steps warm_steps cluster_warm_steps cluster_steps cluster_tasks",
}
_LIMITS = {name: most for most, names in _MOST.items() for name in names.split()}
_GROUPS = {
    title: tuple(one._replace(most=_LIMITS.get(one.name, one.most)) for one in group)
    for title, group in _GROUPS.items()
}


def groups() -> dict[str, tuple[Setting, ...]]:
    """The settings under their headings, with each task kind's own after the tasks'."""
    kinds = {kind.name.capitalize(): kind.settings for kind in KINDS if kind.settings}
    first, *rest = (dict([item]) for item in _GROUPS.items())
    return first | rest[0] | kinds | _GROUPS


def fields(*traits: str) -> dict[str, Setting]:
    """The settings that have any of these traits, or all of them."""
    every = (setting for group in groups().values() for setting in group)
    return {one.name: one for one in every if not traits or set(traits) & set(one.traits.split())}


def check_setting(name: str, value: Any) -> Any:
    """`value` as it is stored. Refuses one that is wrong whatever the other settings are."""
    known = fields()
    if name not in known:
        raise UserError(f"There is no setting named {name}.{nearest(name, known)}")
    if name == "dataset" and isinstance(value, str):
        value = (value,)
    value = known[name].check(value)
    choices = {"method": method_names(), "network": ("", *NETWORKS)}.get(name)
    if choices and value not in choices and not user_code.is_own(value):
        raise UserError(
            f"--{name} must be one of: {', '.join(filter(None, choices))}; {_REF}. Got {value!r}."
        )
    return value


class Config(Settings):
    """A run's resolved settings. The defaults are the paper's; `presets` applies a preset."""

    def __init__(self, **values: Any) -> None:
        defaults = {name: setting.default for name, setting in fields().items()}
        super().__init__(defaults | {name: check_setting(name, x) for name, x in values.items()})
        for wrong, message in self._conflicts():
            if wrong:
                raise UserError(message)

    def _conflicts(self) -> list[tuple[bool, str]]:
        steered = self.clustered and (self.recluster or self.share_steps == "gain")
        stopped, shares = self.clustered and self.stop_each, self.clustered and self.shared_blocks
        return [
            (not self.dataset, "--dataset is empty. Give a name or a path, or leave it out."),
            (self.more_steps > 0 and not self.init_from, "--more_steps needs --init_from=RUN."),
            (len(self.hidden) > 100, "--hidden may have at most 100 layers."),
            (
                (self.steps + self.cluster_steps) * self.meta_batch > 2**32,
                f"The steps times --meta_batch must be at most {2**32:,} tasks.",
            ),
            (self.warm_batch % 32 != 0, "--warm_batch must be a multiple of 32."),
            (0 in (self.outer_lr, self.cluster_lr), "--outer_lr and --cluster_lr must be above 0."),
            (
                self.routing == "initializations" and self.routing_steps == 0,
                "--routing=initializations needs --routing_steps of 1 or more.",
            ),
            (self.routing_temperature == 0, "--routing_temperature must be above 0."),
            (
                self.clustered and self.prune and not self.mixed,
                "--prune needs --routing=soft or --routing=evidence.",
            ),
            (
                self.cluster_warm_steps > 0 and self.warm_steps == 0,
                "--cluster_warm_steps needs a warm start. Give --warm_steps too, or set it to 0.",
            ),
            (
                self.bn_mode == "stored" and not self.stores_statistics,
                "--bn_mode=stored needs a warm start and --head=prototype. Use --bn_mode=support.",
            ),
            (
                self.inner_loss != "plain" and self.head != "prototype",
                "--inner_loss needs --head=prototype.",
            ),
            (
                self.mirror_average and not self.stores_statistics,
                "--mirror_average needs a warm start and --head=prototype.",
            ),
            (
                (steered or stopped) and self.routing != "centroids",
                "--stop_each, --recluster and --share_steps=gain need --routing=centroids.",
            ),
            (
                steered and not (self.cluster_warm_steps and self.warm_together),
                "--recluster and --share_steps=gain act between rounds of supervised steps. Give "
                "--cluster_warm_steps and --warm_together.",
            ),
            (
                stopped and self.recluster,
                "--stop_each needs each cluster to keep its tasks. Leave out --recluster.",
            ),
            (
                bool(shares and self.cluster_warm_steps) and not self.warm_together,
                "Clusters that are warmed in turn cannot share blocks. Add --warm_together.",
            ),
            (not self.controls, f"--controls needs one or more of: {', '.join(CONTROLS)}."),
            (
                self.control and not self.clustered,
                f"--control compares TSA with its base method, and {self.label} has no clusters."
                + " Add --tsa." * user_code.is_own(self.method),
            ),
            (
                self.clustered and self.clusters != AUTO and self.clusters > self.cluster_tasks,
                f"--clusters={self.clusters} is more than --cluster_tasks={self.cluster_tasks}.",
            ),
        ]

    @property
    def base_method(self) -> str:
        """The method without TSA: a built-in name, or a reference."""
        return base_of(self.method)

    @property
    def clustered(self) -> bool:
        return self.tsa or self.base_method != self.method

    @property
    def mixed(self) -> bool:
        """Whether every cluster has a part in each prediction."""
        return self.clustered and self.routing in ("soft", "evidence")

    @property
    def label(self) -> str:
        """What results call the method."""
        return "tsa_" * self.clustered + user_code.short_name(self.base_method)

    @property
    def stores_statistics(self) -> bool:
        return self.warm_steps > 0 and self.head == "prototype"

    def replace(self, **changes: Any) -> "Config":
        """A checked copy with some settings changed."""
        return Config(**{**self, **changes})

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON would give them back."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in self.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """The settings of a stored run."""
        if unknown := sorted(set(values) - set(fields())):
            raise UserError(f"This version of tsa-jax has no setting named {', '.join(unknown)}.")
        if "network" not in values:  # The first runs had the one network of their kind.
            values = {**values, "network": kind_of(values["dataset"], values).network}
        return cls(**values)


def base_of(method: str) -> str:
    """`tsa_maml` -> `maml`. Any other name, and any reference, is its own base."""
    base = method.removeprefix("tsa_")
    return base if base in METHODS else method
