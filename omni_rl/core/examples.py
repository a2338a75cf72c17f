"""From turns to training sequences."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from omni_rl.core.types import Example, Prompt, Trajectory, Turn


def turn_example(turn: Turn, group: str, episode: int = 0, reward: float = 0.0) -> Example:
    """The example that trains on one turn's sampled ids."""
    return Example(
        group=group,
        prompt=turn.prompt,
        continuation=Prompt(turn.ids),
        mask=(True,) * len(turn.ids),
        episode=episode,
        temperature=turn.temperature,
        reward=reward,
        sampler_logprobs=np.array(turn.logprobs, dtype=np.float32),
    )


def trajectory_examples(trajectory: Trajectory, episode: int = 0) -> list[Example]:
    """Merge turns while tokens and media extend the turn before; start a new example otherwise."""
    examples: list[Example] = []
    for turn in trajectory.turns:
        example = turn_example(turn, trajectory.task_id, episode, trajectory.reward)
        if examples and (merged := _extend(examples[-1], example)):
            examples[-1] = merged
        else:
            examples.append(example)
    return examples


def _extend(earlier: Example, later: Example) -> Example | None:
    observation = later.prompt.after(earlier.prompt + earlier.continuation)
    if observation is None or earlier.temperature != later.temperature:
        return None
    return replace(
        earlier,
        continuation=earlier.continuation + observation + later.continuation,
        mask=earlier.mask + (False,) * len(observation) + later.mask,
        sampler_logprobs=np.concatenate([earlier.sampler_logprobs, later.sampler_logprobs]),
    )
