import numpy as np
import pytest

from omni_rl import Group, Media, Message, Task, Trajectory, Waveform


@pytest.fixture
def samples():
    """One answer to a half-second clip, and one to a question with no clip."""
    tone = Media(Waveform(0.5 * np.sin(np.arange(4000) / 3), rate=8000))
    groups = []
    for name, parts in (("heard", (tone, "What is it?")), ("read", ("Name a tone.",))):
        task = Task(name, (Message("user", parts),), answer="a tone")
        reply = Message("assistant", ("<answer>a tone</answer>",))
        groups.append(Group(task, (Trajectory(name, (*task.messages, reply), correct=True),)))
    return groups
