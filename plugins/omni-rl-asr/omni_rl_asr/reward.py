"""`reward=[word_accuracy]`."""

import jiwer

from omni_rl import Task, Trajectory


def word_accuracy(task: Task, trajectory: Trajectory, *, ignore_case: bool = True) -> float:
    """1 less the word error rate of the reply, and at least 0."""
    texts = [task.answer, trajectory.response]
    gold, said = (" ".join((text.lower() if ignore_case else text).split()) for text in texts)
    return max(0.0, 1 - jiwer.wer(gold, said))
