"""Applying `data.system` and `data.chat_template_kwargs` to the rows of any set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from omni_rl.core.options import DataOptions
from omni_rl.core.sequences import mapped
from omni_rl.core.types import Message, Task


def with_prompt_settings(data: DataOptions, tasks: Sequence[Task]) -> Sequence[Task]:
    system, variables = data.system, data.chat_template_kwargs

    def apply(task: Task) -> Task:
        messages = task.messages
        if system and all(message.role != "system" for message in messages):
            messages = (Message("system", (system,)), *messages)
        return replace(task, messages=messages, template={**variables, **task.template})

    return mapped(apply, tasks) if system or variables else tasks
