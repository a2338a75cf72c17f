"""A reward's life: it is built once, given whole batches, shared by its uses, and closed."""

import asyncio
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import omni_rl
from omni_rl import BatchReward, Group, GroupReward, Task, Trajectory
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.config.function_reward import options_for_function
from omni_rl.config.reward_files import _run
from omni_rl.engine.commands import score
from omni_rl.engine.evaluate import evaluator
from omni_rl.engine.plan.estimate import Estimate
from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.sweeps import slurm
from tests.support.packages import install_package
from tests.support.rewards import scored, varied
from tests.support.runs import assert_same_run, lines, train, words
from tests.support.tables import write_clip, write_jsonl

pytestmark = pytest.mark.slow

SOURCE = """
import asyncio
import omni_rl

events = []

class Loud(omni_rl.BatchReward):
    memory_gb = 1.5

    def __init__(self, device, scale: float = 1.0, fails: bool = False):
        events.append(("built", device))
        self.scale, self.fails = scale, fails

    def score(self, groups):
        events.append([len(group.trajectories) for group in groups])
        assert not self.fails
        peaks = [abs(omni_rl.load_audio(group.task.media[0])).max() for group in groups]
        return [self.scale * peak for g, peak in zip(groups, peaks) for _ in g.trajectories]

    def close(self):
        events.append("closed")

async def cancelled(task, trajectory):
    events.append(task.id)
    if len(events) > 2:
        (request := asyncio.ensure_future(asyncio.sleep(9))).cancel()
        await request
    return 1.0
"""
LOUD = ("reward=[my.py:Loud]", "metric=[Loud]")


@pytest.fixture
def events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (path := tmp_path / "my.py").write_text(SOURCE)
    return _run(path, path.read_bytes()).events


@pytest.fixture
def model(tiny):
    return tiny("qwen2_5_omni")


def test_it_is_built_once_called_for_each_step_and_batch_and_closed(model, events, monkeypatch):
    monkeypatch.setattr(evaluator.EvalPlan, "batch_rows", 3)
    more = ("run.steps=2", "algo.group_size=3", "reward.Loud.weight=2", "metric.Loud.weight=1")
    last = lines(train(model, Path("run"), *LOUD, *more, "model.device=cpu") / "metrics.jsonl")[-1]
    # Four validation rows, each with its silent twin.
    assert events == [("built", "cpu"), [3, 3], [3, 3], [1] * 9, [1] * 3, "closed"]
    assert last["val/Loud"] == pytest.approx(last["val/reward/Loud"]) and last["val/Loud"] > 0.05
    assert last["val/silent_Loud"] == 0


def test_the_sources_of_a_mixture_share_it(model, events):
    sources = [f"data.sources.{n}.{w}" for n in "ab" for w in ("data=sounds", "rows=16")]
    train(model, Path("run"), *LOUD, "data=mix", *sources, "run.steps=1", "algo.group_size=2")
    assert events[1:] == [[2, 2], [1] * 12, [1] * 12, "closed"]


def test_it_is_closed_when_it_fails(model, events, capsys):
    train(model, Path("run"), *LOUD, "run.steps=1", "reward.Loud.fails=true", status=1)
    assert events[-1] == "closed" and "Loud failed on the batch from" in capsys.readouterr().err


def test_check_counts_it_and_neither_check_nor_a_sweep_builds_it(
    model, events, capsys, monkeypatch
):
    given = words(model, "run", *LOUD)
    assert main(["check", *given]) == 0
    assert re.search(r"training: .*reward Loud 1\.5 GB", capsys.readouterr().out)
    monkeypatch.setattr(slurm, "require_slurm", lambda: None)
    monkeypatch.setattr(slurm, "submit", lambda *_: sys.exit("queued"))
    with pytest.raises(SystemExit, match="queued"):
        main(["hydra/launcher=slurm", *given])
    assert events == []

    def estimate(*more):
        options = compose("train", words(model, "run", *more))
        return Estimate.of_model(options, model, on_gpu=True)

    alone, on_host = estimate("reward=[format]"), estimate(*LOUD, "reward.Loud.device=cpu")
    assert estimate(*LOUD).peak - alone.peak == pytest.approx(1.5e9)
    assert estimate(*LOUD, "metric.Loud.scale=2").peak - alone.peak == pytest.approx(3e9)
    assert (on_host.peak, on_host.host["reward Loud"]) == (alone.peak, 1.5e9)


class Longest(BatchReward):
    """1 for the longest replies of a group."""

    closed = False

    async def score(self, groups):
        lengths = ([len(each.response) for each in group.trajectories] for group in groups)
        return np.concatenate([np.equal(each, max(each)) for each in lengths])

    async def close(self):
        self.closed = True


class Share(GroupReward):
    async def score_group(self, task, trajectories):
        return [1 / len(trajectories)] * len(trajectories)


@pytest.fixture
def predictions(events):
    write_clip(Path("a.wav"))
    rows = [{"id": n, "prompt": "?", "audio": "a.wav", "answer": "a"} for n in range(5)]
    write_jsonl(
        Path("p.jsonl"), [{"id": n, "model_output": ["a", "b", "cc", "d"]} for n in range(5)]
    )
    return [
        "data=chat",
        f"data.path={write_jsonl(Path('rows.jsonl'), rows)}",
        "predictions=p.jsonl",
    ]


def test_score_and_eval_give_it_batches_of_whole_groups(predictions, events, model, monkeypatch):
    monkeypatch.setattr(score, "BATCH_ROWS", 3)
    omni_rl.score(*predictions, "metric=[my.py:Loud]", "metric.Loud.device=cpu")
    assert events == [("built", "cpu"), [4] * 3, [4] * 2, "closed"]
    events.clear()
    sampling = ["eval.samples=2", "sampler.temperature=1", "sampler.max_new_tokens=2"]
    omni_rl.evaluate(f"model.path={model.folder}", *predictions[:2], *sampling, metric="my.py:Loud")
    assert events[1:] == [[2] * 10, "closed"]


def test_a_program_or_a_package_may_give_it(predictions, monkeypatch, tmp_path):
    install_package(
        monkeypatch, tmp_path / "site", "mine", {"reward": {"m": f"{__name__}:Longest"}}
    )
    given = {"kind": Longest, "own": (own := Longest()), "group": Share(), "m": "m"}
    values = [each["value"] for each in omni_rl.score(*predictions, metric=given).scores.values()]
    assert values == [0.25] * 4 and not own.closed


def test_an_async_close_is_awaited_and_a_bad_value_fails_only_its_episode():
    closed = []

    class Odd(BatchReward):
        def score(self, groups):
            return [0.5, float("nan"), None]

        async def close(self):
            closed.append(await asyncio.sleep(0, True))

    group = Group(Task("a", ()), (Trajectory("a", ()),) * 3)
    episodes = scored({"odd": options_for_function(Odd)(on_error="skip")}, [group])
    found = [(each.status, each.rewards) for each in episodes]
    assert found == [("done", {"odd": 0.5}), ("failed", {}), ("done", {})] and closed == [True]


def test_score_has_all_of_a_batch_under_way_at_once(predictions):
    under_way = []

    async def at_once(task, trajectory):
        under_way.append(task.id)
        return await asyncio.sleep(0.01) or len(under_way)

    assert omni_rl.score(*predictions, metric=at_once).scores["at_once"]["value"] == 20


def test_a_cancelled_request_is_named_and_the_last_step_is_saved(model, events, capsys):
    more = ("algo.prompts_per_step=1", "algo.group_size=2", "data.validation_size=0")
    run = train(model, Path("run"), "reward=[my.py:cancelled]", *more, "run.steps=3", status=1)
    assert Checkpoints(run).steps() == [1]
    assert re.search(f"cancelled failed on .*{events[2]}.*Cancelled", capsys.readouterr().err)


def test_turning_gradients_off_changes_nothing(model, tmp_path):
    def careless(task, trajectory):
        torch.set_grad_enabled(False)
        return varied(task, trajectory)

    def run(name, reward):
        given = [w for w in words(model, tmp_path / name, "run.steps=1") if "reward" not in w]
        return omni_rl.train(*given, reward={"r": reward}).dir

    with torch.no_grad():
        inside = run("inside", careless)
    assert_same_run(inside, run("plain", varied))


def test_a_constructor_s_own_defaults_count():
    class Large(BatchReward):
        def __init__(self, device="cuda:1", memory_gb=3.0): ...
        def score(self, groups): ...

    options = options_for_function(Large)
    assert options(device="cpu").memory() == 3e9
    assert options(device="cpu").build_key == options(device="cpu", timeout=900).build_key
    with pytest.raises(ValueError, match="'auto', 'cpu' or 'cuda'"):
        options()
