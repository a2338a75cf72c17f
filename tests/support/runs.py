"""Short runs through the command line's own entry point."""

import json

import torch

from omni_rl.cli.main import main
from omni_rl.models.tensor_files import TensorFiles
from tests.support.packages import install_package

SMALL = (
    "data=sounds",
    "data.validation_size=4",
    "algo.prompts_per_step=2",
    "sampler.max_new_tokens=6",
    "optim.lr=1e-3",
    "run.eval_at_start=false",
)
PLUGINS = {
    "reward": {name: f"tests.support.rewards:{name}" for name in ("varied", "faulty", "paced")}
}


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


def assert_same_run(one, other):
    """Bit for bit, timings aside."""
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        logs = (
            [
                [
                    {k: v for k, v in line.items() if not k.startswith("time/")}
                    for line in lines(run / name)
                ]
                for run in (one, other)
            ]
            if (one / name).exists()
            else [0, 0]
        )
        assert logs[0] == logs[1]
    weights = (dict(TensorFiles(run / "model")) for run in (one, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
