"""Rows from the installed nemo-gym's own examples, and a model that sometimes gets them right."""

import json
from pathlib import Path

from omni_rl.cli.main import main
from omni_rl.models.families.tiny import build_tiny

PYTHON = Path(__file__).resolve().parents[2] / ".venv-gym" / "bin" / "python"


def examples(environment):
    (file,) = PYTHON.parents[1].glob(
        f"lib/python3.??/site-packages/resources_servers/{environment}/data/example.jsonl"
    )
    return [json.loads(line) for line in file.read_text().splitlines()]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def gym_words(rows_file, *environments):
    paths = ",".join(f"resources_servers/{name}/configs/{name}.yaml" for name in environments)
    return [
        "data=gym",
        f"data.path={rows_file}",
        f"env.python={PYTHON}",
        f"env.config_paths=[{paths}]",
    ]


def mixed_run(folder):
    """The words of a short GRPO run on mcqa and workplace_assistant, in turn."""
    question, errand = examples("mcqa")[0], examples("workplace_assistant")[0]
    request = errand["responses_create_params"]
    request["tools"] = request["tools"][:2]  # all 27 are thousands of tokens
    rows = [
        {**question, "agent_ref": {"type": "responses_api_agents", "name": "mcqa_simple_agent"}},
        {**errand, "task_source": "workplace_assistant"},
    ]
    asked = question["responses_create_params"]["input"]
    guesses = [{"prompt": asked, "completion": f"\\boxed{{{letter}}}"} for letter in "AB"]
    build_tiny("qwen2_5_omni", folder / "base", texts=[asked[0]["content"]])
    sft = ["algo=sft", "data=chat", f"data.path={write_rows(folder / 'guesses.jsonl', guesses)}"]
    sft += ["algo.prompts_per_step=2", "optim.lr=3e-3", "run.steps=80", "data.validation_size=0"]
    sft += ["run.text_only=true"]
    assert main([f"model.path={folder / 'base'}", f"run.dir={folder / 'sft'}", *sft]) == 0
    return [
        *gym_words(write_rows(folder / "rows.jsonl", rows), "mcqa", "workplace_assistant"),
        f"model.path={folder / 'sft' / 'model'}",
        f"run.dir={folder / 'run'}",
        *("data.shuffle=false", "data.validation_size=0", "algo.prompts_per_step=2"),
        *("sampler.max_new_tokens=12", "run.steps=2", "optim.lr=1e-4"),
    ]


def assert_mixed_run(folder):
    metrics, rollouts = (
        [json.loads(line) for line in (folder / "run" / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "rollouts.jsonl")
    )
    assert [line["task_id"] for line in rollouts] == (["0"] * 8 + ["1"] * 8) * 2
    assert any(line["advantage"] for line in rollouts) and metrics[0]["grad_norm"] > 0
    assert 0 < metrics[0]["env/mcqa_simple_agent/reward"] < 1
    assert metrics[0]["env/workplace_assistant_simple_agent/reward"] == 0
    for line in metrics:
        assert line["episodes/failed"] == 0 and line["logprob_gap"] < 1e-4
    for line in rollouts[:8]:
        assert line["reward"] == ("\\boxed{B}" in line["response"])
