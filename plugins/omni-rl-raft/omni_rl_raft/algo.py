"""`algo=raft`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import PositiveInt

from omni_rl import Algo, AlgoOptions, Example


class RaftOptions(AlgoOptions):
    """Reward-ranked fine-tuning: sample a group, and imitate its best replies."""

    group_size: PositiveInt = 8
    """Replies sampled for each prompt."""
    keep: PositiveInt = 1
    """The best replies of each group that are trained on."""

    default_loss = "weighted_nll"

    @property
    def episodes_per_prompt(self) -> int:
        return self.group_size

    def build(self) -> Algo:
        return Raft(self.keep)


@dataclass(frozen=True)
class Raft(Algo):
    keep: int

    def annotate(self, examples: Sequence[Example]) -> Sequence[Example]:
        rewards: dict[str, dict[int, float]] = defaultdict(dict)
        for example in examples:
            rewards[example.group][example.episode] = example.reward
        best = {
            episode
            for group in rewards.values()
            for episode in sorted(group, key=group.__getitem__, reverse=True)[: self.keep]
        }
        kept = (example for example in examples if example.episode in best)
        return [replace(example, advantages=np.ones(example.target_count)) for example in kept]
