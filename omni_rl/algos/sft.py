"""Supervised fine-tuning."""

from __future__ import annotations

from omni_rl.algos.options import AlgoOptions
from omni_rl.core.protocols import Algo


class SftOptions(AlgoOptions):
    """Trains on each row's reference reply, and on a conversation's earlier replies."""

    trains_on = "demonstrations"
    default_loss = "nll"

    def build(self) -> Algo:
        return Algo()
