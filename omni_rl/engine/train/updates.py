"""From a step's examples to optimizer updates: columns, advantages, then the gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from omni_rl.algos.options import AlgoOptions
from omni_rl.core.errors import UserError
from omni_rl.core.objective import Needs
from omni_rl.core.options import OptimOptions
from omni_rl.core.protocols import Algo, ColumnProvider, Learner, Loss
from omni_rl.core.types import Example, Floats
from omni_rl.engine.rollout.episodes import means


def learning_rate(optim: OptimOptions, step: int, last_step: int) -> float:
    """The rate of `step`, counted from 1. Decay reaches `min_lr` one step after `decay_steps`."""
    done = step - 1
    if done < optim.warmup_steps:
        return optim.lr * (optim.warmup_from + (1 - optim.warmup_from) * done / optim.warmup_steps)
    if optim.schedule == "constant":
        return optim.lr
    span = max((optim.decay_steps or last_step) - optim.warmup_steps, 1)
    progress = min((done - optim.warmup_steps) / span, 1.0)
    left = 1 - progress if optim.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return optim.min_lr + (optim.lr - optim.min_lr) * left


def needed_columns(algo: AlgoOptions, loss: Loss, others: Sequence[ColumnProvider]) -> Needs:
    """The columns that a step computes. One that nothing provides is refused."""
    # With one update a step, the old policy is the one being trained, and needs no pass.
    needs = algo.needs | (loss.needs - {"old"} if algo.updates_per_step == 1 else loss.needs)
    known = {"old", "reference", "entropy", *(provider.name for provider in others)}
    if missing := sorted(needs - known):
        raise UserError(
            f"The loss or the algorithm needs the column {missing[0]}, and this run can compute "
            f"only {', '.join(sorted(known))}. Choose the algorithm that provides it."
        )
    return needs


@dataclass(frozen=True)
class Updater:
    learner: Learner
    algo: Algo
    loss: Loss
    providers: Sequence[ColumnProvider] = ()  # the algorithm's own

    def add_columns(self, examples: Sequence[Example], needs: Needs) -> Sequence[Example]:
        """Entropy has no provider: it comes from the training pass itself."""
        known: dict[str, Callable[[Sequence[Example]], Sequence[Floats]]] = {
            "old": lambda batch: self.learner.logprobs(batch, "policy"),
            "reference": lambda batch: self.learner.logprobs(batch, "reference"),
            **{provider.name: provider for provider in self.providers},
        }
        for name in (name for name in known if examples and name in needs):
            pairs = zip(examples, known[name](examples), strict=True)
            examples = [example.with_column(name, values) for example, values in pairs]
        return examples

    def update(self, batches: Sequence[Sequence[Example]], lr: float) -> dict[str, float]:
        """Train on each batch in turn. The metrics are means over the updates that were applied."""
        import torch

        applied: list[Mapping[str, float]] = []
        algo_metrics: Mapping[str, float] = {}
        for batch in batches:
            with torch.enable_grad():  # a reward, or the calling program, may have turned it off
                result = self.learner.train_step(batch, self.algo.objective(self.loss), lr)
            if math.isfinite(result.grad_norm):
                algo_metrics = self.algo.observe(result)
                own = {"loss": result.loss, "grad_norm": result.grad_norm, **result.means}
                gap = result.logprob_gap
                applied.append(own if gap is None else {**own, "logprob_gap": gap})
        skipped = len(batches) - len(applied)
        return {**means(applied), **algo_metrics, "lr": lr, "updates/skipped": skipped}


def minibatches(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """At most `count` batches, each with about as many whole groups."""
    groups = dict.fromkeys(example.group for example in examples)
    batch_of = {group: number * count // len(groups) for number, group in enumerate(groups)}
    batches: dict[int, list[Example]] = defaultdict(list)
    for example in examples:
        batches[batch_of[example.group]].append(example)
    return list(batches.values())
