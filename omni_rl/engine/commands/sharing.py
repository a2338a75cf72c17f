"""What a run's sampler and learner have in common."""

from __future__ import annotations

from omni_rl.engine.commands.options import TrainOptions
from omni_rl.samplers.options import TorchSamplerOptions


def shares_weights(options: TrainOptions) -> bool:
    """Whether the sampler reads the learner's own weights, so that nothing sleeps or is sent."""
    parts = (options.cluster.plugin, options.learner.plugin)
    is_plain = parts == ("local", "torch") and isinstance(options.sampler, TorchSamplerOptions)
    return is_plain and not options.algo.samples_ahead


def shares_activations(options: TrainOptions) -> bool:
    """Whether the learner may reuse the sampler's activations.

    The sampler's rounding then reaches the weights, so for an exact resume its batches must not
    depend on timing.
    """
    is_steady = options.algo.source == "rollouts" and options.env.asks_at_once
    return is_steady and shares_weights(options)
