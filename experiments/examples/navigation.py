"""Meta-reinforcement learning on the 2-D navigation of Finn et al. (2017).

    python -m experiments.examples.navigation

A point must reach a goal that it cannot see, and is paid minus its distance from it at each move.
A task is only its goal: each inner step draws its own rollouts, from the key that `adapt` gives it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tsa_jax
from tsa_jax import Adapted, Batch, Learner, Task
from tsa_jax.core.types import Metrics, PyTree

MOVES, ROLLOUTS, SPEED, NOISE, INNER_LR = 10, 20, 0.1, 0.5, 0.1
POLICY = tsa_jax.models.as_model(tsa_jax.models.MLP((32,), 2))


class Goals:
    """A `TaskSource` of goals in the square of side 1 around the start."""

    domains = ("square",)

    def sample(self, split: str, indices: np.ndarray) -> Task:
        number = ("train", "val", "test").index(split)
        goals = [np.random.default_rng([number, i]).uniform(-0.5, 0.5, 2) for i in indices]
        batch = Batch(np.array(goals, np.float32), None)
        return Task(batch, batch)


def policy_loss(weights: PyTree, goal: jax.Array, key: jax.Array) -> jax.Array:
    """Minus the mean return of fresh rollouts. Its gradient is the policy gradient."""

    def move(places: jax.Array, noise: jax.Array) -> PyTree:
        mean = POLICY.apply(weights, places)[0]
        action = jax.lax.stop_gradient(mean + NOISE * noise)  # The world is a black box.
        places = places + SPEED * jnp.clip(action, -1, 1)
        log_density = -jnp.square((action - mean) / NOISE).sum(1) / 2
        return places, (log_density, -jnp.linalg.norm(places - goal, axis=1))

    noise = jax.random.normal(key, (MOVES, ROLLOUTS, 2))
    log_densities, rewards = jax.lax.scan(move, jnp.zeros((ROLLOUTS, 2)), noise)[1]
    to_go = jax.lax.cumsum(rewards, reverse=True)
    advantages = to_go - to_go.mean(1, keepdims=True)
    # Each ratio is 1. It has the gradient of the log density, and keeps more of the curvature
    # that a meta-gradient needs (Rothfuss et al. 2019).
    ratios = jnp.exp(log_densities - jax.lax.stop_gradient(log_densities))
    return -(to_go[0] + ((ratios - 1) * advantages).sum(0)).mean()


def maml() -> Learner:
    """One policy-gradient step on the goal, judged by new rollouts."""

    def adapt(weights: PyTree, key: jax.Array, support: Batch) -> Adapted:
        goal = support.inputs
        return Adapted(
            tsa_jax.adapt(policy_loss, weights, goal, steps=1, learning_rate=INNER_LR, key=key)
        )

    def loss(weights: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        before, after = jax.random.split(key)
        adapted = adapt(weights, before, task.support)
        return policy_loss(adapted.params, task.query.inputs, after), {}

    return Learner(
        lambda key, support: POLICY.init(key, jnp.zeros((1, 2))),
        adapt,
        loss,
        lambda adapted, places: POLICY.apply(adapted.params, places)[0],
    )


@jax.jit
def returns(weights: PyTree, goals: jax.Array) -> jax.Array:
    """The return after 0, 1, 2 and 3 inner steps, as `[goals, 4]`."""

    def one(goal: jax.Array, keys: jax.Array) -> jax.Array:
        _, path = tsa_jax.adapt(
            policy_loss,
            weights,
            goal,
            steps=3,
            learning_rate=INNER_LR,
            key=keys[0],
            trajectory=True,
        )
        return -jax.vmap(policy_loss, (0, None, None))(path, goal, keys[1])

    return jax.vmap(one)(goals, jax.random.split(jax.random.key(0), (len(goals), 2)))


def main(steps: int = 500, episodes: int = 400) -> dict[str, np.ndarray]:
    """Prints and gives the returns on test goals, before and after meta-training."""
    learner, tasks = maml(), Goals()
    start = tsa_jax.initialize(learner, tasks)
    update = tsa_jax.meta_update(learner, optax.adam(0.01))
    trained = tsa_jax.train(update, start, tasks, steps=steps, meta_batch=16)
    goals = tasks.sample("test", np.arange(episodes)).support.inputs
    found = {}
    print("Return after 0, 1, 2 and 3 inner steps, with 95% intervals over goals")
    for label, weights in ("untrained", start), ("meta-trained", trained):
        found[label] = np.asarray(returns(weights, goals))
        cells = (f"{mean:.2f} ± {ci95:.2f}" for mean, ci95 in map(tsa_jax.estimate, found[label].T))
        print(f"{label:>12}", *cells, sep="   ")
    return found


if __name__ == "__main__":
    main()
