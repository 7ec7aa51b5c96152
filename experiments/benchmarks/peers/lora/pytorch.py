"""Second-order MAML on PEFT's LoRA in transformers' BERT, in three ways.

Attention is `eager`, since PyTorch's fused kernel has no second derivative. Dropout is off, there
is no pooler, and the attention mask is given in its final form.
"""

import concurrent.futures
import copy
import functools
import itertools
import threading
from collections.abc import Callable

import numpy as np
import peft
import torch
import transformers
from torch.nn import functional

from experiments.benchmarks.peers.lora.problem import HEAD, RANK, REPOSITORY, TARGETS, Lora
from experiments.benchmarks.peers.problem import INNER_LR, OUTER_LR, Episodes, Pause, Weights

Tensors = dict[str, torch.Tensor]
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_THREADS = torch.get_num_threads()


def _path(name: str) -> str:
    block, target, factor = name.split()
    return f"encoder.layer.{block}.attention.self.{target}.lora_{factor.upper()}.default.weight"


class _Learner:
    def __init__(self, variant: str, problem: Lora, dtype: type) -> None:
        start = problem.weights(dtype)
        self.weights = {
            _path(name): torch.tensor(x.T.copy(), device=_DEVICE, requires_grad=True)
            for name, x in start.items()
        }
        self.head = torch.tensor(HEAD.astype(dtype), device=_DEVICE)
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        bert = transformers.BertModel.from_pretrained(
            REPOSITORY, attn_implementation="eager", add_pooling_layer=False
        )
        config = peft.LoraConfig(r=RANK, target_modules=list(TARGETS))
        self.net = peft.inject_adapter_in_model(config, bert).to(self.head).eval()
        for layer in self.net.modules():
            if isinstance(layer, peft.tuners.lora.Linear):  # The scale that `models.lora` uses.
                layer.scaling["default"] = float(layer.weight.square().sum(1).mean().sqrt())
        self.variant, self.steps, self.local = variant, problem.inner_steps, threading.local()
        self.map: Callable = map
        if variant == "task_threads":  # A task to a core, as the library's CPU devices work.
            workers = min(_THREADS, problem.tasks)
            torch.set_num_threads(_THREADS // workers)
            self.map = concurrent.futures.ThreadPoolExecutor(workers).map

    def meta_gradient(self, episodes: Episodes) -> Tensors:
        batch = Episodes(*(torch.from_numpy(x).to(_DEVICE) for x in episodes))
        if self.variant == "func":
            weights = {name: w.detach() for name, w in self.weights.items()}
            gradient = functools.partial(torch.func.grad(self._by_func), weights)
            return {name: g.mean(0) for name, g in torch.func.vmap(gradient)(batch).items()}
        columns = zip(*self.map(self._by_autograd, *batch), strict=True)
        return {n: torch.stack(g).mean(0) for n, g in zip(self.weights, columns, strict=True)}

    def _loss(self, weights: Tensors, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if not hasattr(self.local, "net"):  # `functional_call` edits the module while it runs.
            shared = {id(x): x for x in (*self.net.parameters(), *self.net.buffers())}
            self.local.net = copy.deepcopy(self.net, shared)
        real = (tokens > 0).to(self.head.dtype)
        inputs = {"input_ids": tokens, "attention_mask": (real[:, None, None] - 1) * 1e30}
        outputs = torch.func.functional_call(self.local.net, weights, (), inputs, tie_weights=False)
        features = functional.normalize((outputs.last_hidden_state * real[..., None]).sum(1))
        return functional.cross_entropy(features @ self.head, labels)

    def _by_autograd(self, *task: torch.Tensor) -> tuple[torch.Tensor, ...]:
        fast = self.weights
        for _ in range(self.steps):
            loss = self._loss(fast, *task[:2])
            grads = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
            fast = {n: w - INNER_LR * g for (n, w), g in zip(fast.items(), grads, strict=True)}
        return torch.autograd.grad(self._loss(fast, *task[2:]), list(self.weights.values()))

    def _by_func(self, fast: Tensors, task: Episodes) -> torch.Tensor:
        for _ in range(self.steps):
            grads = torch.func.grad(self._loss)(fast, *task[:2])
            fast = {name: fast[name] - INNER_LR * g for name, g in grads.items()}
        return self._loss(fast, *task[2:])


def meta_gradient(variant: str, problem: Lora, episodes: Episodes) -> Weights:
    """The meta-gradient at the starting weights, in float64."""
    grads = _Learner(variant, problem, np.float64).meta_gradient(episodes)
    return {name: grads[_path(name)].T.cpu().numpy() for name in problem.weights(np.float64)}


def run(variant: str, problem: Lora, episodes: list[Episodes], steps: int, pause: Pause) -> None:
    """Trains in turns of `steps` steps until `pause`, called before each, ends the process."""
    learner = _Learner(variant, problem, np.float32)
    adam = torch.optim.Adam(learner.weights.values(), OUTER_LR, fused=True)
    pause()
    for turn in itertools.count():
        for step in range(turn * steps, (turn + 1) * steps):
            for name, gradient in learner.meta_gradient(episodes[step % len(episodes)]).items():
                learner.weights[name].grad = gradient
            adam.step()
        next(iter(learner.weights.values())).cpu()  # Waits for a GPU.
        pause()
