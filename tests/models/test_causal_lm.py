"""A real pretrained text model, fetched from the Hub."""

import pytest

from omni_rl import Example, Prompt
from omni_rl.models.options import AutoModelOptions
from omni_rl.testing import Stock
from tests.support.packages import install_package
from tests.support.runs import lines, train
from tests.support.sums import SumsOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_grpo_takes_steps_with_smollm2(tmp_path, monkeypatch, test_rewards):
    plugin = {"data": {"sums": "tests.support.sums:SumsOptions"}}
    install_package(monkeypatch, tmp_path, "test-sums", plugin)
    model = AutoModelOptions(path=SMOL, dtype="float32").build()
    more = ("data=sums", "data.validation_size=1", "algo.group_size=4", "optim.lr=1e-4")
    run = train(model, tmp_path / "run", f"model.path={SMOL}", "run.steps=2", *more)

    first, second = lines(run / "metrics.jsonl")
    assert first["grad_norm"] > 0 and second["kl"] > 1e-6 and second["logprob_gap"] < 1e-4
    assert "val/accuracy" in second and "val/silent_accuracy" not in second
    rollout, stock = lines(run / "rollouts.jsonl")[0], Stock(model)
    task = next(task for task in SumsOptions().build().train if task.id == rollout["task_id"])
    prompt, ids = Prompt(tuple(stock.prompt_ids(task.messages))), tuple(rollout["response_ids"])
    example = Example("", prompt, Prompt(ids), (True,) * len(ids))
    assert rollout["logprob"] == pytest.approx(stock.logprobs(example).sum().item(), abs=1e-3)
    exported = Stock(AutoModelOptions(path=str(run / "model")).build())
    assert not exported.logprobs(example).allclose(stock.logprobs(example), atol=1e-3)
