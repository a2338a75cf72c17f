"""Opening the model that `eval` or `pairs` puts its questions to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from omni_rl.backend import (
    ClusterOptions,
    LocalSamplerOptions,
    SamplerOptions,
    ServedSamplerOptions,
)
from omni_rl.core.errors import BadRowError
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.options import DataOptions
from omni_rl.core.protocols import ChatSampler
from omni_rl.core.types import Task
from omni_rl.engine.dataset.loader import render_task
from omni_rl.engine.rollout.episodes import TokenChat
from omni_rl.engine.rollout.event_loop import EventLoop
from omni_rl.media.audio import load_audio
from omni_rl.models.options import ModelOptions, settings_fingerprint


@dataclass(frozen=True)
class EvalTarget:
    """The model under test, held here or served."""

    chat: ChatSampler
    loop: EventLoop
    checked: Callable[[Task], Task]  # raises `BadRowError` for a task that the model cannot take
    stamp: str  # the model's fingerprint; empty for a served model, which has none


@contextmanager
def open_target(
    options: ModelOptions,
    sampler: SamplerOptions,
    cluster: ClusterOptions,
    data: DataOptions,
    loop: EventLoop | None = None,
) -> Iterator[EvalTarget]:
    with ExitStack() as stack:
        loop = loop or stack.enter_context(EventLoop())
        if isinstance(sampler, ServedSamplerOptions):
            served = sampler.model_copy(update={"model": sampler.model or options.path}).build()
            stack.callback(lambda: loop.run(served.close()))
            yield EvalTarget(served, loop, lambda task: _decodable(task, data), "")
            return
        assert isinstance(sampler, LocalSamplerOptions)
        model = options.build()
        sampler.check_layout(model, cluster.sampler_ranks)
        stack.callback((built := cluster.build_sampler(sampler, model)).close)
        adapter = sampler.adapter_folder
        added = {file.name: file for file in adapter.glob("adapter_*")} if adapter else {}
        stamp = fingerprint(model.files.fingerprint(), settings_fingerprint(model.folder), added)
        chat = TokenChat(model, built, data.max_prompt_tokens)
        yield EvalTarget(
            chat, loop, lambda t: render_task(model.with_language(t), model, data).task, stamp
        )


def _decodable(task: Task, data: DataOptions) -> Task:
    try:
        for media in task.media:
            if media.kind == "audio":
                load_audio(media, data.max_clip_seconds)
    except BadRowError as error:
        raise BadRowError(f"{task.label}: {error}") from None
    return task
