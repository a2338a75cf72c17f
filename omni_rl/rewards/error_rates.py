"""`reward=[wer]` and `reward=[cer]`, for speech recognition."""

from __future__ import annotations

from functools import partial
from typing import Literal

from omni_rl.core.errors import WITHOUT_TEXT, BadRowError
from omni_rl.core.options import RewardOptions
from omni_rl.core.protocols import Reward
from omni_rl.core.types import Task, Trajectory
from omni_rl.scoring.answers import parse_reply
from omni_rl.scoring.transcripts import NORMALIZERS, EditCounter, SegmentedOption, SpacesOption


def error_rate_reward(counter: EditCounter, task: Task, trajectory: Trajectory) -> float:
    """1 less the error rate. Past a rate of 1 it keeps falling, ever more slowly, towards -1.

    A floor at 0 would tie a runaway reply with a merely wrong one. With no bound at all, one
    runaway reply would flatten the advantages of the rest of its group.
    """
    rate = counter.reduce(counter.edits(task, trajectory))
    # A loop that the token limit cut short has errors that were never sampled.
    too_long = len(parse_reply(trajectory.response).answer.strip()) > len(task.answer)
    if trajectory.status == "truncated" and too_long:
        rate = max(rate, 1) + 1
    return 1 - rate if rate <= 1 else 1 / rate - 1


class _ErrorRateRewardOptions(SegmentedOption, RewardOptions):
    # Whisper's normaliser is not offered: it deletes text in brackets, so junk there would be free.
    normalizer: Literal["basic", "none"] = "basic"
    """`basic` folds case and punctuation. With `none` the model must get those right too."""

    def check_task(self, task: Task) -> None:
        if not task.has_gold:
            raise BadRowError(
                f"{task.label} has no transcript, which reward=[{self.plugin}] needs. Give it one, "
                f"or leave such rows out with data.on_bad_row=skip. {WITHOUT_TEXT}"
            )


class WerRewardOptions(_ErrorRateRewardOptions):
    """1 less the reply's word error rate. A runaway reply gets less than 0."""

    def build(self) -> Reward:
        counter = EditCounter("word", NORMALIZERS[self.normalizer], segmented=self.segmented)
        return partial(error_rate_reward, counter)


class CerRewardOptions(SpacesOption, _ErrorRateRewardOptions):
    """1 less the reply's character error rate. A runaway reply gets less than 0."""

    def build(self) -> Reward:
        counter = EditCounter(
            "character", NORMALIZERS[self.normalizer], self.spaces, self.segmented
        )
        return partial(error_rate_reward, counter)
