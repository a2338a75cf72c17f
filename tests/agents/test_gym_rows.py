"""What of NeMo Gym needs no server."""

import json

import pytest

from omni_rl import EpisodeError, Message, SamplingParams, Trajectory, UserError
from omni_rl.agents.gym.data import GymOptions
from omni_rl.agents.gym.options import NemoGymOptions
from omni_rl.agents.gym.policy_server import read_messages
from omni_rl.agents.gym.servers import Supervisor
from omni_rl.config import compose
from omni_rl.engine.dataset.loader import TokenizedSplit
from omni_rl.engine.evaluate.evaluator import EvalPlan
from omni_rl.engine.evaluate.scorer import MetricScorer
from omni_rl.engine.rollout.episodes import EpisodeRunner
from omni_rl.engine.rollout.event_loop import EventLoop
from omni_rl.engine.rollout.rewards import RewardScorer
from omni_rl.engine.train.validator import validate_answers
from omni_rl.metrics.accuracy import AccuracyOptions

GYM = ["recipe=gym_multienv", "env.python=python", "data.path=rows.jsonl"]
INPUTS = [
    "Hello.",
    [],
    [{"role": "system", "content": "Play."}],
    [
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"role": "assistant", "content": ""},
        {"type": "function_call", "name": "look", "arguments": "{}"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Gone."}]},
    ],
]


@pytest.fixture
def data(tmp_path):
    rows = [{"id": 0, "responses_create_params": {"input": each}} for each in INPUTS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return GymOptions(path=str(tmp_path / "rows.jsonl"))


def test_rows_are_kept_as_they_are(data):
    assert [
        task.metadata["responses_create_params"]["input"] for task in data.build().train
    ] == INPUTS


def test_a_failed_episode_counts_as_wrong_in_validation(data, tiny):
    class Flaky:
        async def rollout(self, task, policy):
            if task.id != "0":
                raise EpisodeError("down")
            return Trajectory(task.id, (), rewards={"gym": 1.0}, correct=True)

    rows = TokenizedSplit(data.build().train, tiny("qwen2_5_omni"), data)
    with EventLoop() as loop, RewardScorer(loop) as rewards:
        scorer = MetricScorer({"accuracy": AccuracyOptions()}, data, rewards)
        episodes, plan = EpisodeRunner(Flaky(), None), EvalPlan(SamplingParams(1))
        metrics = loop.run(validate_answers(rows, episodes, scorer, plan)).scores[""]
    assert (metrics["accuracy"], metrics["episodes/failed"]) == (0.25, 3)


def test_a_key_cannot_be_an_option():
    with pytest.raises(UserError, match=r"env\.secrets\.judge_api_key=VARIABLE") as refusal:
        compose("train", [*GYM, "env.overrides={judge: {judge_api_key: sk-0123456789}}"])
    assert "sk-0123456789" not in str(refusal.value)
    options = compose("train", [*GYM, "env.secrets.judge_api_key=NO_SUCH_VARIABLE"])
    with pytest.raises(UserError, match="NO_SUCH_VARIABLE, which is not set"):
        options.env.build()


def test_gym_inherits_only_the_keys_that_are_named_for_it(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nenv > {tmp_path}/seen\n")
    python.chmod(0o755)
    for name in ("OPENAI_API_KEY", "HF_TOKEN", "SEARCH_API_KEY", "GYM_SETTING"):
        monkeypatch.setenv(name, "made-up")
    options = NemoGymOptions(python=python, config_paths=["a"], secrets={"s": "SEARCH_API_KEY"})
    with pytest.raises(UserError, match="Gym did not start"):
        Supervisor(options, "", "")
    seen = {line for line in (tmp_path / "seen").read_text().splitlines() if "made-up" in line}
    assert seen == {"SEARCH_API_KEY=made-up", "GYM_SETTING=made-up"}


def test_earlier_tool_calls_become_the_text_that_a_policy_would_write():
    call = {"function": {"name": "look", "arguments": '{"at": 1}'}}
    text = '<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call>'
    asked = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    assert read_messages(asked, iter(())) == [Message("assistant", ("", text))]
