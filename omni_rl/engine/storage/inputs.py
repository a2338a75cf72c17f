"""What a run reads besides its options, by fingerprint: a resume needs all of it unchanged."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.types import Task
from omni_rl.engine.storage.checkpoints import CheckpointState
from omni_rl.engine.storage.exports import earlier_exports
from omni_rl.engine.upgrade import SAMPLED_WEIGHTS, sampled_digest
from omni_rl.models.options import ModelOptions

if TYPE_CHECKING:
    from omni_rl.models.base import Model

log = logging.getLogger(__name__)

WEIGHTS = "the base model's weights"
# Reading every clip of a large set would delay each start by hours.
_CLIP_ROWS, _CLIP_BYTES = 2048, 1 << 30


def require_same_inputs(state: CheckpointState, inputs: Mapping[str, str]) -> None:
    for what, found in inputs.items():
        if state.inputs.get(what, found) != found:
            raise UserError(
                f"Since this run began, {what} have changed. Put them back to resume it, or give "
                "a new run.dir."
            )


def open_base(options: ModelOptions, state: CheckpointState, model: Model | None = None) -> Model:
    """The model that `state` was trained from. `model` is what `options` open today.

    A checkpoint holds only the trained tensors. All others come from the base model's files.
    """
    if _is_base(state, model := model or options.build()):
        return model
    for folder in earlier_exports(Path(options.path)) if options.path else ():
        if _is_base(state, earlier := options.model_copy(update={"path": str(folder)}).build()):
            log.info("This run started from the export that is now %s.", folder)
            return earlier
    raise UserError(
        f"The weights in {model.folder} are not those that this run started from. Put those "
        "back; `export` also takes them as base=FOLDER."
    )


def clips_fingerprint(tasks: Sequence[Task]) -> str:
    """Of the files of every row, or in a large set, of rows from all over it."""
    files: dict[Path, None] = {}
    room = _CLIP_BYTES
    if any(_files(tasks, 32)):  # a set without files may take long to give its rows
        for file in _files(tasks, _CLIP_ROWS):
            if room > 0 and file not in files and file.is_file():
                files[file] = None
                room -= file.stat().st_size
    return fingerprint(list(files))


def _files(tasks: Sequence[Task], rows: int) -> Iterator[Path]:
    for index in range(0, len(tasks), len(tasks) // (rows + 1) + 1):
        with suppress(BadRowError):
            yield from (m.source for m in tasks[index].media if isinstance(m.source, Path))


def _is_base(state: CheckpointState, model: Model) -> bool:
    if SAMPLED_WEIGHTS in state.inputs:
        return state.inputs[SAMPLED_WEIGHTS] == sampled_digest(model.files.shards)
    return state.inputs[WEIGHTS] == model.files.fingerprint()
