"""Before the first step: the model hears its audio, and sampler and learner agree."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from omni_rl.core.errors import BadRowError, PreflightError
from omni_rl.core.examples import turn_example
from omni_rl.core.protocols import Workers
from omni_rl.core.types import Example, Floats, Prompt, SamplingParams, Turn
from omni_rl.engine.episodes import together
from omni_rl.engine.feed import Feed, Loaded

if TYPE_CHECKING:
    from omni_rl.models.base import Model

log = logging.getLogger(__name__)

_PROMPTS = 4
_ROWS_SEARCHED = 256  # for prompts with sound, in data that has some without
_TOKENS = 16
_UNCHANGED = 1e-6  # nats; a smaller difference is rounding


def default_tolerance(model: Model) -> float:
    """Nats per token. In bf16, engines round differently, which also flips experts' routing."""
    if model.dtype.itemsize == 4:
        return 1e-3
    return 0.15 if model.expert_count else 0.05


def probe_prompts(feed: Feed) -> list[Prompt]:
    """A few of the first training prompts, with sound where there is any. The feed stays put."""
    split = feed.rows.split

    def lacks_sound(index: int) -> bool:
        try:
            return not split[index].audible
        except BadRowError:
            return True

    indices = [feed.index_at(position) for position in range(min(len(split), _ROWS_SEARCHED))]
    prompts: list[Prompt] = []
    for index in sorted(indices, key=lacks_sound):
        if isinstance(row := feed.rows.read(index), Loaded):
            prompts.append(row.prompt)
        if len(prompts) == _PROMPTS:
            break
    return prompts


async def preflight(
    model: Model, workers: Workers, prompts: Sequence[Prompt], temperature: float, tolerance: float
) -> None:
    async def sample(batch: Sequence[Prompt]) -> list[Turn]:
        requests = []
        for seed, prompt in enumerate(batch):
            room = min(_TOKENS, model.context_length - len(prompt))
            requests.append(workers.sampler.sample(prompt, SamplingParams(room, temperature, seed)))
        return await together(requests)

    def learner_logprobs(batch: Sequence[Example]) -> Floats:
        return np.concatenate(workers.learner.logprobs(batch))

    silent_prompts = [model.silenced(prompt) for prompt in prompts]
    turns = await sample(prompts)
    has_sound = any(map(model.hears, prompts))
    silent_turns = await sample(silent_prompts) if has_sound else turns
    examples = [turn_example(turn, str(number)) for number, turn in enumerate(turns)]
    heard = learner_logprobs(examples)
    report = "no sound to listen to"
    if has_sound:
        silent = [replace(e, prompt=p) for e, p in zip(examples, silent_prompts, strict=True)]
        effect = np.abs(learner_logprobs(silent) - heard)
        # Some GPU kernels do not repeat exactly, and that must not pass for hearing.
        noise = np.abs(learner_logprobs(examples) - heard).max()
        if not effect.max() > max(_UNCHANGED, 2 * noise):
            raise _deaf("learner")
        if all(map(_same, turns, silent_turns)):
            raise _deaf("sampler")
        report = f"silencing the audio moves them by {effect.mean():.2g}"
    gap = np.abs(heard - np.concatenate([turn.logprobs for turn in turns])).mean()
    if not gap <= tolerance:
        raise PreflightError(
            f"Preflight: the sampler and the learner disagree by {gap:.3g} nats a token at equal "
            f"weights, more than run.preflight_tolerance={tolerance:g}. They do not see the same "
            "tokens, audio or weights. If rounding alone can explain it, raise the tolerance."
        )
    log.info("Preflight passed: sampler and learner agree to %.1g nats a token; %s.", gap, report)


def _same(one: Turn, other: Turn) -> bool:
    return one.ids == other.ids and np.allclose(one.logprobs, other.logprobs, 0, _UNCHANGED)


def _deaf(part: str) -> PreflightError:
    return PreflightError(
        f"Preflight: the {part} does not hear the audio. Its log-probabilities are the same with "
        "the clips silenced. Either the first clips are silent, or the audio never reaches it."
    )
