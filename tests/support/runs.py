"""Short runs through the command line's own entry point."""

import json

import torch

from omni_rl.cli.main import main
from omni_rl.engine.train import loop
from omni_rl.models.weights.tensor_files import TensorFiles
from tests.support.packages import install_package

SMALL = (
    "data=sounds",
    "data.validation_size=4",
    "algo.prompts_per_step=2",
    "sampler.max_new_tokens=6",
    "optim.lr=1e-3",
    "run.eval_at_start=false",
)
REWARDS = ("varied", "faulty", "paced", "uneven", "troubled")
PLUGINS = {"reward": {name: f"tests.support.rewards:{name}" for name in REWARDS}}


def install_rewards(monkeypatch, folder):
    return install_package(monkeypatch, folder, "test-rewards", PLUGINS)


def words(model, folder, *more):
    """GRPO on a reward that an untrained model's replies differ in. Later words win."""
    given = (*SMALL, "reward=[varied]", f"model.path={model.folder}", f"run.dir={folder}", *more)
    return list({word.partition("=")[0]: word for word in given}.values())


def train(model, folder, *more, status=0):
    assert main(words(model, folder, *more)) == status
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logs(run):
    """The lines of each log that the run has, without their timings."""
    return {
        path.name: [
            {key: value for key, value in line.items() if not key.startswith("time/")}
            for line in lines(path)
        ]
        for path in run.rglob("*.jsonl")
        if path.name in ("metrics.jsonl", "rollouts.jsonl", "answers.jsonl")
    }


def assert_same_run(one, other):
    """Bit for bit, timings aside."""
    assert logs(one) == logs(other) and logs(one)["metrics.jsonl"]
    weights = (dict(TensorFiles(run / "model")) for run in (one, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def at_step(monkeypatch, step, action):
    """Have `action` happen once, in the middle of `step`."""
    learning_rate, pending = loop.learning_rate, [action]

    def hook(optim, current, last):
        if current == step and pending:
            pending.pop()()
        return learning_rate(optim, current, last)

    monkeypatch.setattr(loop, "learning_rate", hook)
