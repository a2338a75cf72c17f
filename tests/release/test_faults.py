"""Each fault strikes the real command. Then the same command must end as an unbroken run does."""

import resource
import shutil
import signal

import pytest
import torch

from omni_rl.engine.storage.checkpoints import Checkpoints
from omni_rl.models.weights.tensor_files import TensorFiles
from tests.support.commands import command, finish, saved
from tests.support.hub import OUTAGES, cache_model, failing_hub
from tests.support.rewards import FAULT
from tests.support.runs import assert_same_run, lines, logs, train, words

# Step N takes the tasks 2N - 2 and 2N - 1. Step 3 is saved too, as the best so far.
RUN = ("run.steps=6", "run.save_every=2", "run.eval_every=3", "run.keep_last=9")
RUN += ("reward=[troubled]", "data.shuffle=false", "algo.normalize=false")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_5_omni")


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory, test_rewards):
    """With a checkpoint of every step."""
    return train(model, tmp_path_factory.mktemp("unbroken"), *RUN, "run.save_every=1")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(model, run, test_rewards):
    return lambda *more, **env: command(words(model, run, *RUN, *more), test_rewards, env)


@pytest.fixture
def omni_rl(start):
    def omni_rl(*more, status=0, **env):
        with start(*more, **env) as process:
            return finish(process, status)

    return omni_rl


def assert_steps_once(run, last):
    found = logs(run)
    assert [line["step"] for line in found["metrics.jsonl"]] == list(range(1, last + 1))
    assert [line["step"] for line in found["rollouts.jsonl"]] == sorted([*range(1, last + 1)] * 16)


def assert_kept(run, unbroken, steps):
    expected = saved(unbroken)
    assert saved(run) == {step: expected[step] for step in steps}


@pytest.mark.parametrize("step", [3, 5], ids=["before a validation", "in a plain step"])
def test_ctrl_c_saves_and_exits(omni_rl, run, unbroken, step):
    """wandb brings a process of its own, which gets the signal too."""
    fault = {FAULT: f"ctrl-c {2 * step - 1} {2 * step - 1}"}
    said = omni_rl("logger=[wandb]", status=128 + signal.SIGINT, **fault)
    assert f"SIGINT: saved step {step}" in said
    assert_kept(run, unbroken, range(2, step + 1))
    assert_steps_once(run, step)
    omni_rl()
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "no such judge"), ("nan", "returned nan"), ("hang", "no result")]
)
def test_a_failing_reward_is_named(omni_rl, run, unbroken, fault, cause):
    """The one that hangs waits for a process that it has started."""
    said = omni_rl("reward.troubled.timeout=2", status=1, **{FAULT: f"{fault} 7 7"})
    assert "Reward troubled failed on sounds, row 8" in said and cause in said
    assert_kept(run, unbroken, [2, 3])
    assert_steps_once(run, 3)
    omni_rl()
    assert_same_run(run, unbroken)


def test_a_non_finite_gradient_is_skipped_and_stops_the_run_if_it_goes_on(omni_rl, run, unbroken):
    said = omni_rl(status=1, **{FAULT: "overflow 4 9"})
    assert "Stopping at step 5, after 3 bad steps in a row" in said
    assert_steps_once(run, 5)
    assert saved(run) == dict.fromkeys([2, 3, 4, 5], saved(unbroken)[2])
    omni_rl()
    assert_steps_once(run, 6)
    assert [line["updates/skipped"] for line in lines(run / "metrics.jsonl")] == [0, 0, 1, 1, 1, 0]
    assert saved(run)[6] != saved(run)[5]
    assert all(map(torch.all, map(torch.isfinite, TensorFiles(run / "model").values())))


@pytest.mark.parametrize(("full_in", "logged"), [("log", 2), ("checkpoint", 3), ("export", 6)])
def test_a_full_disk(model, start, omni_rl, run, unbroken, full_in, logged):
    """A limit on the size of files has the kernel fail real writes midway, with no privileges."""
    earlier = [2, 3, 4, 6] if full_in == "export" else [2]
    train(model, run, *RUN, "run.export=false")
    for step in {2, 3, 4, 6} - {*earlier}:
        shutil.rmtree(Checkpoints(run).folder(step))
    logged_bytes = Checkpoints(run).latest().log_sizes["rollouts.jsonl"]
    limit = logged_bytes + 100 if full_in == "log" else 200_000
    with start(PYTHONDONTWRITEBYTECODE="1") as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        said = finish(process, 2)
    assert "Free some space" in said and {"log": "rollouts.jsonl"}.get(full_in, "partial") in said
    assert_kept(run, unbroken, earlier)
    assert_steps_once(run, logged)
    assert not [*run.rglob("*.partial"), *run.glob("model")]
    omni_rl()
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("damage", ["truncated", "corrupt"])
def test_a_damaged_newest_checkpoint(omni_rl, run, unbroken, damage):
    shutil.copytree(unbroken, run)
    file = next((run / "checkpoints/step_6/learner/weights").glob("*.safetensors"))
    content = file.read_bytes()
    head, tail = content[: len(content) // 2], content[len(content) // 2 :]
    damaged = head if damage == "truncated" else head + bytes([tail[0] ^ 1]) + tail[1:]
    file.write_bytes(damaged)
    assert f"{file} is missing or damaged. Falling back to step 5." in omni_rl()
    assert_kept(run, unbroken, range(1, 7))
    assert_same_run(run, unbroken)
    assert (
        next(run.glob("checkpoints/damaged_step_6_0/*/weights/*.safetensors")).read_bytes()
        == damaged
    )


@pytest.mark.parametrize("outage", OUTAGES)
def test_without_the_hub_a_cached_model_trains_and_another_is_named(
    model, omni_rl, run, unbroken, tmp_path, outage
):
    name = "model.path=acme/tiny"
    snapshot = cache_model(tmp_path, "acme/tiny", model.folder)
    with failing_hub(outage, tmp_path) as hub:
        omni_rl(name, "run.steps=3", **hub)
        moved = snapshot.parents[1].rename(tmp_path / "moved")
        assert "hf download acme/tiny" in omni_rl(name, status=2, **hub)
        assert_kept(run, unbroken, [2, 3])
        assert_steps_once(run, 3)
        moved.rename(snapshot.parents[1])
        omni_rl(name, **hub)
    assert_same_run(run, unbroken)
