"""The `infer` command: clips and a prompt in, the reply out."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from omni_rl.backend import sampling_params
from omni_rl.core.errors import UserError
from omni_rl.core.types import Media, Message, Task
from omni_rl.data.in_memory import TasksOptions
from omni_rl.engine.evaluate.target import open_target
from omni_rl.engine.options.tools import InferOptions
from omni_rl.engine.rollout.episodes import EpisodePolicy
from omni_rl.media.audio import load_audio

log = logging.getLogger(__name__)

# One request can afford all that the model itself can take.
_LIMITS = TasksOptions(max_clip_seconds=3600, max_prompt_tokens=1 << 20)


def infer(options: InferOptions, more: Sequence[Media] = ()) -> str:
    """`more` are clips from a Python program, which follow those of `audio=`."""
    paths = [options.audio] if isinstance(options.audio, Path) else options.audio
    clips = [*(Media(path.expanduser().absolute()) for path in paths), *more]
    if not clips and not options.prompt:
        raise UserError("Give audio=FILE, or prompt=TEXT, or both.")
    for clip in clips:
        if clip.kind == "audio":
            load_audio(clip, _LIMITS.max_clip_seconds)  # refused now, before the model is loaded
    messages = [Message("system", (options.system,))] if options.system else []
    messages.append(Message("user", (*clips, options.prompt)))
    task = Task("infer", tuple(messages), template=options.chat_template_kwargs)
    params = sampling_params(options.sampler, options.run.seed)
    with open_target(options.model, options.sampler, options.cluster, _LIMITS) as target:
        policy = EpisodePolicy(target.chat, params, task.template)
        reply = target.loop.run(policy.reply(target.checked(task).messages))
    if reply.truncated:
        log.warning("The reply was cut off by sampler.max_new_tokens, or the model's context.")
    return reply.text
