"""Before the first step: the model hears its audio, and sampler and learner agree."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from omni_rl.core.errors import BadRowError, PreflightError
from omni_rl.core.protocols import Workers
from omni_rl.core.types import (
    SAMPLE_RATE,
    Floats,
    Media,
    Prompt,
    SamplingParams,
    Turn,
    Waveform,
    turn_example,
)
from omni_rl.engine.dataset.loader import TaskLoader, TokenizedTask
from omni_rl.engine.rollout.episodes import together
from omni_rl.media.audio import load_audio

if TYPE_CHECKING:
    from omni_rl.models.base import Model

log = logging.getLogger(__name__)

# Nats a token, by dtype. In bf16, engines differ by about 0.05 on trained weights, which is far
# more than on random ones. The mean over a few one-word replies can be twice that.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}

_PROMPTS = 4
_ROWS_SEARCHED = 256  # for prompts with sound, in data that has some without
_TOKENS = 16
_UNCHANGED = 1e-6  # nats; a smaller difference is rounding
_LEAST_SLOPE = 0.25  # see `_hearing_slope`; rounding in the learner pulls it below 1
_FAINT = 0.2  # a share of the tolerance; a smaller effect of silence may be only rounding
_NEARER = 0.6  # a sampler is this much nearer the learner on its own clip than on another's


async def preflight(
    loader: TaskLoader, workers: Workers, temperature: float, tolerance: float
) -> None:
    """Raise `PreflightError` unless the weights, which must be published already, pass."""
    if prompts := _probe_prompts(loader):
        _judge(await _probe(loader.rows.model, workers, prompts, temperature), tolerance)


def _probe_prompts(loader: TaskLoader) -> list[Prompt]:
    """A few of the first training prompts, those with sound first. It consumes no rows."""
    split = loader.rows.split

    def lacks_sound(index: int) -> bool:
        try:
            return not split[index].audible
        except BadRowError:
            return True

    indices = [loader.index_at(position) for position in range(min(len(split), _ROWS_SEARCHED))]
    prompts: list[Prompt] = []
    for index in (i for lacks in (False, True) for i in indices if lacks_sound(i) == lacks):
        if isinstance(row := loader.rows.read(index), TokenizedTask):
            prompts.append(row.prompt)
        if len(prompts) == _PROMPTS:
            break
    return prompts


@dataclass(frozen=True)
class _Probe:
    """Per-token log-probabilities of replies: first to the prompts, then to the silenced ones."""

    sampled: Floats  # the sampler's
    with_sound: NDArray[np.bool_]  # whether the sampler was given the sound
    heard: Floats  # the learner's, given the sound
    again: Floats  # `heard` computed again, to measure noise
    silent: Floats  # the learner's, in silence
    same_replies: bool  # silence changed nothing at all in the sampler
    swapped: Floats | None = None  # the learner's, given another row's sound

    @property
    def gap(self) -> float:
        """The mean gap between sampler and learner, with sound or in silence, whichever is larger.

        A trained model is sure of its answer, which any sampler then scores near 0, even a faulty
        one. In silence it has to guess.
        """
        gaps = np.abs(np.where(self.with_sound, self.heard, self.silent) - self.sampled)
        halves = (gaps[self.with_sound], gaps[~self.with_sound])
        return float(np.max([half.mean() for half in halves if len(half)]))


async def _probe(
    model: Model, workers: Workers, prompts: Sequence[Prompt], temperature: float
) -> _Probe:
    async def sample(batch: Sequence[Prompt]) -> list[Turn]:
        requests = []
        for seed, prompt in enumerate(batch):
            room = min(_TOKENS, model.context_length - len(prompt))
            requests.append(workers.sampler.sample(prompt, SamplingParams(room, temperature, seed)))
        return await together(requests)

    def learner_logprobs(replies: Sequence[Turn], given: Sequence[Prompt]) -> Floats:
        pairs = zip(replies, cycle(enumerate(given)))
        examples = [turn_example(_after(p, turn), str(group)) for turn, (group, p) in pairs]
        return np.concatenate(workers.learner.logprobs(examples))

    turns = await sample(prompts)
    silent_prompts = [model.silenced(prompt) for prompt in prompts]
    has_sound = any(map(model.hears, prompts))
    silent_turns = await sample(silent_prompts) if has_sound else []
    replies = turns + silent_turns
    sampled = np.concatenate([turn.logprobs for turn in replies])
    heard = learner_logprobs(replies, prompts)
    return _Probe(
        sampled,
        with_sound=np.arange(len(sampled)) < sum(len(turn.ids) for turn in turns),
        heard=heard,
        again=learner_logprobs(replies, prompts) if has_sound else heard,
        silent=learner_logprobs(replies, silent_prompts) if has_sound else heard,
        swapped=learner_logprobs(replies, _swapped(prompts)) if has_sound else None,
        same_replies=all(map(_same, turns, silent_turns)),
    )


def _swapped(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Each clip has the next one's sound, cut or repeated to its own length."""
    spans = (span for prompt in prompts for span in prompt.spans if span.media.kind == "audio")
    sounds = {span.media: load_audio(span.media) for span in spans}
    others = {
        media: Media(Waveform(np.resize(other, len(sounds[media])), SAMPLE_RATE))
        for media, other in zip(sounds, islice(cycle(sounds.values()), 1, None), strict=False)
    }
    return [
        replace(p, spans=tuple(replace(s, media=others.get(s.media, s.media)) for s in p.spans))
        for p in prompts
    ]


def _after(prompt: Prompt, turn: Turn) -> Turn:
    """The reply as if it followed `prompt`. Its experts were chosen after its own prompt."""
    return turn if prompt == turn.prompt else replace(turn, prompt=prompt, routes=None)


def _judge(probe: _Probe, tolerance: float) -> None:
    has_sound, effect = not probe.with_sound.all(), np.abs(probe.heard - probe.silent)
    # Some GPU kernels do not repeat exactly, and that must not pass for hearing. Means are
    # compared, since rounding that flips an expert moves one token as far as silence moves any.
    noise = np.abs(probe.again - probe.heard).mean()
    if has_sound and not (effect.max() > _UNCHANGED and effect.mean() > 2 * noise):
        raise _deaf("learner", "are the same with the clips silenced")
    if has_sound and probe.same_replies:
        raise _deaf("sampler", "are the same with the clips silenced")
    if not (gap := probe.gap) <= tolerance:
        raise PreflightError(
            f"Preflight: the sampler and the learner disagree by {gap:.3g} nats a token at equal "
            f"weights, more than run.preflight_tolerance={tolerance:g}. They do not see the same "
            "tokens, audio or weights. If rounding alone can explain it, raise the tolerance."
        )
    if has_sound and not (slope := _hearing_slope(probe)) > _LEAST_SLOPE:
        # The sampler's gap to the learner, with or without sound, estimates the rounding noise.
        # An effect of silence that is no larger than that proves nothing.
        scores = (probe.heard, probe.silent)
        rounding = min(np.abs(each - probe.sampled)[probe.with_sound].mean() for each in scores)
        if effect.mean() > max(_FAINT * tolerance, 2 * rounding):
            raise _deaf("sampler", f"show {slope:.0%} of silence's effect on the learner's")
        log.warning("Preflight: the audio matters too little to tell whether the sampler hears it.")
    if probe.swapped is not None and _hears_another_clip(probe, probe.swapped):
        raise PreflightError(
            "Preflight: the sampler does not hear each row's own clip. Its log-probabilities "
            "agree with the learner's in silence, and not on the clips."
        )
    moves = f"silencing the audio moves them by {effect.mean():.2g}"
    report = moves if has_sound else "no sound to listen to"
    log.info("Preflight passed: sampler and learner agree to %.2g nats a token; %s.", gap, report)


def _hears_another_clip(probe: _Probe, swapped: Floats) -> bool:
    """In bf16, the tolerance can be more than the difference between two clips."""

    def apart(one: Floats, other: Floats, tokens: NDArray[np.bool_] = probe.with_sound) -> float:
        return float(np.abs(one - other)[tokens].mean())

    # Any two clips are the same in silence, so the gap there is rounding alone.
    rounding = apart(probe.sampled, probe.silent, ~probe.with_sound)
    can_tell = apart(probe.heard, swapped) > max(3 * rounding, 100 * _UNCHANGED)
    own, other = (apart(probe.sampled, each) for each in (probe.heard, swapped))
    # A wrong clip that is much like the right one is nearer to it, but far beyond rounding.
    is_off = own > max(_NEARER * other, 2 * rounding) or own > max(0.1 * other, 10 * rounding)
    return can_tell and is_off


def _hearing_slope(probe: _Probe) -> float:
    """The share of silence's effect on the learner that the sampler shows: 1, or 0 if it is deaf.

    It is a least-squares slope over all tokens. A sampler's rounding makes any two replies differ,
    but is unrelated to that effect, and averages out.
    """
    effect = np.where(probe.with_sound, 1, -1) * (probe.heard - probe.silent)
    offset = probe.sampled - (probe.heard + probe.silent) / 2
    return float(2 * offset @ effect / (effect @ effect))


def _same(one: Turn, other: Turn) -> bool:
    return one.ids == other.ids and np.allclose(one.logprobs, other.logprobs, 0, _UNCHANGED)


def _deaf(part: str, finding: str) -> PreflightError:
    return PreflightError(
        f"Preflight: the {part} does not hear the audio. Its log-probabilities {finding}. Either "
        "the first clips are silent, or the audio never reaches it."
    )
