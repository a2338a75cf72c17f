"""What a run refuses before it starts a worker. `check` and a sweep ask the same."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from omni_rl.backend import LocalSamplerOptions
from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.objective import Needs
from omni_rl.core.options import BatchRewardOptions
from omni_rl.core.protocols import ColumnProvider, Loss
from omni_rl.core.sequences import concatenated, mapped
from omni_rl.core.types import Splits, Task
from omni_rl.engine.dataset.loader import REPLIES_PER_ROW, TaskLoader, TokenizedSplit
from omni_rl.engine.dataset.splits import ScannedSplits
from omni_rl.engine.options.train import TrainOptions
from omni_rl.engine.rollout.event_loop import EventLoop
from omni_rl.engine.rollout.rewards import RewardScorer
from omni_rl.engine.storage.checkpoints import (
    Checkpoints,
    CheckpointState,
    DamagedCheckpointError,
    verified,
)
from omni_rl.engine.storage.inputs import WEIGHTS, clips_fingerprint, open_base, require_same_inputs
from omni_rl.engine.train.sources import require_same_data
from omni_rl.engine.train.updates import require_providers
from omni_rl.models.options import settings_fingerprint

if TYPE_CHECKING:
    from omni_rl.models.base import Model

_FIRST_ROWS = 256  # of each split; decoding a large set would delay every start by hours
_SEARCHED_ROWS = 20_000  # for one that has media


def needed_columns(options: TrainOptions, loss: Loss, providers: Sequence[ColumnProvider]) -> Needs:
    """The columns that a step computes. One that nothing provides is refused."""
    # With one update a step, the old policy is the one being trained, and needs no pass.
    loss_needs = loss.needs - {"old"} if options.algo.updates_per_step == 1 else loss.needs
    require_providers(needs := options.algo.needs | loss_needs, providers)
    return needs


def require_parts_build(options: TrainOptions) -> None:
    """For a command that does not train: build what a run does, short of loading weights."""
    with EventLoop() as loop, RewardScorer(loop) as rewards:
        for reward in options.reward.values():
            if not isinstance(reward, BatchRewardOptions):
                rewards.build(reward)
    loss = options.loss.build(options.algo.kl_in_loss)
    needed_columns(options, loss, options.algo.build().column_providers())


def sampler_context(options: TrainOptions) -> int | None:
    """The sampler's context in tokens, if it is what limits a prompt."""
    assert isinstance(options.sampler, LocalSamplerOptions)
    context = options.sampler.context_limit
    return context if context and context <= options.data.max_prompt_tokens else None


def as_used(options: TrainOptions, model: Model, splits: Splits) -> Splits:
    """The rows with the run's own checks. Validation's are as the export would take them."""

    def as_exported(task: Task) -> Task:
        return replace(task, messages=tuple(map(model.as_exported, task.messages)))

    judged = options.with_row_checks(splits)
    return Splits(judged.train, {n: mapped(as_exported, s) for n, s in judged.validation.items()})


def require_media(options: TrainOptions, splits: Splits, model: Model) -> None:
    """Refuse to train a model that listens on text alone. An agent may bring media of its own."""
    if options.run.text_only or options.env.plugin != "single_turn" or not model.placeholders:
        return
    rows, found = splits.train, False
    for index in range(0, len(rows), len(rows) // _SEARCHED_ROWS + 1):
        with suppress(BadRowError):
            if rows[index].media:
                return
            found = True
    if found:
        raise UserError(
            "This model listens, and no training row has a clip. If there are clips, name their "
            "column with data.columns.audio. To train on text alone, give run.text_only=true."
        )


def tokenized(
    options: TrainOptions, splits: Splits, model: Model
) -> tuple[TokenizedSplit, dict[str, TokenizedSplit]]:
    """The training rows and each validation set's, as this run can use them."""
    judged = as_used(options, model, splits)
    limits = options.data, REPLIES_PER_ROW[options.algo.trains_on], sampler_context(options)
    sets = {name: TokenizedSplit(rows, model, *limits) for name, rows in judged.validation.items()}
    return TokenizedSplit(judged.train, model, *limits), sets


def require_first_rows_fit(options: TrainOptions, splits: ScannedSplits, model: Model) -> None:
    """Read the first rows now if the sampler has less room than the data's own limit."""
    if sampler_context(options) is None or options.data.on_bad_row == "skip":
        return
    train, sets = tokenized(options, splits, model)
    with closing(TaskLoader(train, options.run.seed, splits.shares)) as loader:
        first = [(train, loader.index_at(at)) for at in range(min(loader.length, _FIRST_ROWS))]
    first += [(s, at) for s in sets.values() for at in range(min(len(s.split), _FIRST_ROWS))]
    for rows, index in first:
        rows.accept(index, rows.read(index))


def has_weights(model: Model) -> bool:
    """Whether they are on disk, and need no fetching. A local folder without them is refused."""
    from omni_rl.models.weights.tensor_files import TensorFiles

    path = model.options.path
    if path and not Path(path).expanduser().exists() and not TensorFiles.complete(model.folder):
        return False
    return bool(model.files)


def newest_state(folder: Path) -> CheckpointState | None:
    """Of a run that may be live, so that nothing is tidied. None if its newest save is damaged."""
    checkpoints = Checkpoints(folder)
    with suppress(DamagedCheckpointError):
        for step in checkpoints.steps()[-1:]:
            return verified(checkpoints.folder(step))
    return None


def run_inputs(options: TrainOptions, splits: Splits, model: Model) -> dict[str, str]:
    """Fingerprints of what the options only name. The rows have a digest of their own."""
    inputs = {
        "the base model's config, tokenizer or template files": settings_fingerprint(model.folder),
        "the clips' files": clips_fingerprint(
            concatenated([splits.train, *splits.validation.values()])
        ),
    }
    if has_weights(model):
        inputs[WEIGHTS] = model.files.fingerprint()
    for key, other in options.algo.other_models().items():
        parts = other.files.fingerprint(), settings_fingerprint(other.folder)
        inputs[f"the files of {key}"] = fingerprint(parts)
    for name, reward in options.reward.items():
        if files := reward.imported_files:
            inputs[f"the files that the reward {name} imports"] = fingerprint(files)
    return inputs


def require_resumable(
    options: TrainOptions, state: CheckpointState, splits: ScannedSplits, model: Model
) -> None:
    """Refuse data, models or rewards that have changed since `state` was saved."""
    require_same_data(state.source, len(splits.train), splits.digest)
    if has_weights(model):
        model = open_base(options.model, state, model)
    require_same_inputs(state, run_inputs(options, splits, model))
