import asyncio
import json
import os
import signal
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from omni_rl.backend import LearnerSetup
from omni_rl.cluster.calls import StuckError, Watchdog, WorkerError, results
from omni_rl.cluster.network import LOOPBACK
from omni_rl.cluster.ray_node import RayNode
from omni_rl.cluster.ray_options import RayClusterOptions
from omni_rl.cluster.ray_ranks import RayRanks, reserve
from omni_rl.core.errors import UserError
from omni_rl.core.options import OptimOptions
from omni_rl.core.types import SamplingParams, turn_example
from omni_rl.learners.options import TorchLearnerOptions
from omni_rl.samplers.options import TorchSamplerOptions
from omni_rl.samplers.vllm_options import VllmSamplerOptions
from omni_rl.testing import Stock, conversations, examples_of
from omni_rl.testing.learner import ProbeLoss
from tests.support.probes import FailingLoss, RecordedLearner, RecordedSampler
from tests.support.processes import assert_none_left, is_alive, marked, wait_until
from tests.support.runs import lines, train
from tests.support.stored import assert_resumes, unpack
from tests.support.vllm_contract import VllmContract

pytestmark = [pytest.mark.usefixtures("mark"), pytest.mark.timeout(600)]


def setup_of(model):
    return LearnerSetup(model, OptimOptions(), needs_reference=False, seed=0)


def sample(sampler, model, names=("short", "long"), size=2):
    async def together():
        prompts = [model.render(conversations(model)[name]) for name in names]
        requests = [(p, SamplingParams(6, seed=seed)) for p in prompts for seed in range(size)]
        return await asyncio.gather(*(sampler.sample(*request) for request in requests))

    return asyncio.run(together())


def gap(learner, turns):
    found = learner.logprobs([turn_example(turn, str(n)) for n, turn in enumerate(turns)])
    return np.abs(np.concatenate(found) - np.concatenate([turn.logprobs for turn in turns])).max()


def check_publishing(workers, model):
    """The sampler follows the learner when told to, and not before."""
    before = sample(workers.sampler, model)
    assert gap(workers.learner, before) < 1e-4
    workers.learner.train_step(examples_of(model, conversations(model)), ProbeLoss(), 1e-2)
    assert sample(workers.sampler, model) == before
    assert gap(workers.learner, before) > 0.1
    workers.publish(5)
    after = sample(workers.sampler, model)
    assert {turn.version for turn in after} == {5}
    assert gap(workers.learner, after) < 1e-4
    stock = Stock(model)
    weights = dict(workers.learner.weights())
    for name, tensor in stock.weights().items():
        tensor.copy_(weights[name])
    with torch.no_grad():
        expected = stock.logprobs(turn_example(after[-1], ""))
    np.testing.assert_allclose(after[-1].logprobs, expected, 0, 1e-4)


class TestPrivateRay:
    """Two colocated workers. The last test kills one of them."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny):
        return tiny("qwen3_omni_moe")

    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, tmp_path_factory):
        home = tmp_path_factory.mktemp("home")
        (home / ".cache/huggingface").mkdir(parents=True)
        (home / ".cache/huggingface/token").write_text("made-up-token")
        return home

    @pytest.fixture(scope="class")
    @classmethod
    def workers(cls, model, home):
        record = home / "calls.jsonl"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(home))
            for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN", "XDG_CACHE_HOME"):
                patch.delenv(name, raising=False)
            cluster = RayClusterOptions(workers_per_node=2, bucket_megabytes=0.25)
            parts = RecordedLearner(record=record), RecordedSampler(record=record)
            workers = cluster.build(*parts, setup_of(model))
        with closing(workers):
            yield workers

    @pytest.fixture
    def calls(self, workers, home):
        return lambda: [json.loads(line) for line in (home / "calls.jsonl").open()]

    def test_workers_find_the_users_hub_cache_and_token(self, calls, home):
        built = [call for call in calls() if call["call"] == "build"]
        assert sorted((call["role"], call["ranks"]) for call in built) == [
            *[("learner", 2)] * 2,
            *[("sampler", 1)] * 2,
        ]
        for call in built:
            assert call["home"] == str(home)  # where wandb's login is too
            assert call["hub_cache"] == str(home / ".cache/huggingface/hub")
            assert call["hub_token"] == "made-up-token"
        assert sorted(path.name for path in home.iterdir()) == [".cache", "calls.jsonl"]

    def test_weights_reach_every_replica_and_the_parts_take_turns(self, workers, model, calls):
        check_publishing(workers, model)
        awake, loading = {}, set()
        for call in calls():
            role, name, pid = call["role"], call["call"], call["pid"]
            if name in ("build", "wake", "sleep"):
                awake[role, pid] = name != "sleep"
                continue
            assert awake[role, pid], call
            others = [state for (other, _), state in awake.items() if other != role]
            if name in ("sample", "logprobs", "train_step"):
                assert not any(others), call
            elif name == "load_weights":
                loading.add(pid)
        assert len(loading) == 2

    def test_one_group_is_split_rather_than_leave_a_replica_idle(self, workers, model, calls):
        earlier = len(calls())
        sample(workers.sampler, model, ["short"], size=4)
        pids = [call["pid"] for call in calls()[earlier:] if call["call"] == "sample"]
        assert sorted(map(pids.count, set(pids))) == [2, 2]

    def test_every_socket_is_on_loopback(self, workers, mark):
        sockets = [each for process in marked(mark) for each in process.net_connections()]
        assert any(each.status == psutil.CONN_LISTEN for each in sockets)
        ends = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        assert ends <= {LOOPBACK, f"::ffff:{LOOPBACK}", "::1"}

    def test_a_schedulers_signals_reach_every_process_and_stop_none(self, workers, model, mark):
        processes = marked(mark)
        assert len(processes) > 6
        for process in processes:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
                process.send_signal(number)
        time.sleep(2)
        workers.publish(6)
        assert gap(workers.learner, sample(workers.sampler, model)) < 1e-4

    def test_a_dead_worker_is_named_at_once_and_nothing_is_left(self, workers, model, mark):
        processes, started = marked(mark), time.monotonic()
        examples = examples_of(model, conversations(model))
        with pytest.raises(WorkerError, match=r"Learner rank 1 on \S+ died"):
            workers.learner.train_step(examples, FailingLoss(fault="die"), 1e-3)
        with pytest.raises(WorkerError, match=r"lost to an earlier failure: Learner rank 1 on"):
            workers.learner.save(Path("never"))
        assert time.monotonic() - started < 20
        workers.close()
        assert_none_left(mark, processes)


def test_a_colocated_pair_is_given_one_gpu(tiny, monkeypatch):
    """The GPUs exist in Ray's books alone, so nothing is built on them."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")  # as Slurm gives a job its share
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")  # as some images do
    model = tiny("qwen2_5_omni")
    with closing(RayNode(3)) as node, ExitStack() as stack:
        too_many = RayClusterOptions(address=node.address, workers_per_node=3, start_timeout=1)
        with pytest.raises(UserError, match=r"have \[2\] GPUs"), ExitStack() as attempt:
            reserve(too_many, model, attempt)
        cluster = RayClusterOptions(address=node.address, workers_per_node=2)
        placement = reserve(cluster, model, stack)
        hosts = RayRanks.start(placement, "Learner", range(2), stack)
        guests = RayRanks.start(placement, "Sampler", range(2), stack, hosts)
        seen = [
            actor.call("__ray_call__", lambda _: os.environ["CUDA_VISIBLE_DEVICES"]).result()
            for actor in (*hosts.actors, *guests.actors)
        ]
    assert seen in (["5", "3", "5", "3"], ["3", "5", "3", "5"])


@pytest.fixture(scope="module")
def two_nodes(mark):
    """The options that join a running cluster of two nodes, with one worker each."""
    with ExitStack() as stack:
        head = stack.enter_context(closing(RayNode(1)))
        stack.enter_context(closing(RayNode(1, head=head.address)))
        yield RayClusterOptions(address=head.address, nodes=2)


def test_separate_workers_on_two_nodes(two_nodes, tiny, mark):
    model, nodes = tiny("qwen2_5_omni"), marked(mark)
    cluster = two_nodes.model_copy(update={"colocate": False, "bucket_megabytes": 0.25})
    parts = TorchLearnerOptions(), TorchSamplerOptions()
    with closing(cluster.build(*parts, setup_of(model))) as workers:
        actors = [p for p in marked(mark) if "WorkerActor" in " ".join(p.cmdline())]
        assert len({actor.ppid() for actor in actors}) == len(actors) == 2
        check_publishing(workers, model)
        examples = examples_of(model, conversations(model))
        with pytest.raises(UserError, match=r"^no such column$"):
            workers.learner.train_step(examples, FailingLoss(fault="refuse"), 1e-3)
        with pytest.raises(WorkerError, match=r"(?s)Learner rank 0 .*probes\.py.*no such column"):
            workers.learner.train_step(examples, FailingLoss(), 1e-3)
        for actor in actors:
            actor.kill()
        with pytest.raises(WorkerError, match=r"Sampler rank 0 on \S+ died"):
            sample(workers.sampler, model)
    raylets = [process for process in nodes if process.is_running() and process.name() == "raylet"]
    assert len(raylets) == 2  # a cluster that was joined is left running


def test_sampling_ahead_with_replay_trains_as_one_process_does(
    two_nodes, tiny, tmp_path, test_rewards
):
    model, given = (
        tiny("qwen3_omni_moe"),
        ["algo.lag=1", "learner.router_replay=true", "run.steps=3"],
    )
    cluster = [f"cluster.{key}={getattr(two_nodes, key)}" for key in ("address", "nodes")]
    apart = train(
        model, tmp_path / "ray", *given, "cluster=ray", *cluster, "cluster.colocate=false"
    )
    alone = train(model, tmp_path / "local", *given)
    for ours, expected in zip(
        *(lines(run / "metrics.jsonl") for run in (apart, alone)), strict=True
    ):
        for name in ("reward/mean", "grad_norm", "logprob_gap"):
            assert ours[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5)


def test_a_stuck_actor_is_named_and_can_be_killed(two_nodes, tiny):
    with ExitStack() as stack:
        placement = reserve(two_nodes, tiny("qwen2_5_omni"), stack)
        ranks = RayRanks.start(placement, "Sampler", range(2), stack)
        pids = results(
            [actor.call("__ray_call__", lambda _: os.getpid()) for actor in ranks.actors]
        )
        processes = list(map(psutil.Process, pids))
        impatient = replace(ranks.actors[1], watchdog=Watchdog(1))
        with pytest.raises(StuckError, match=r"from Sampler rank 1 on 127\.0\.0\.1 \(in "):
            impatient.call("__ray_call__", lambda _: time.sleep(600)).result()
        ranks.kill()
        wait_until(lambda: not any(map(is_alive, processes)), 15, lambda: "the actors' end")


def test_more_workers_than_cpus_are_warned_of(monkeypatch, caplog):
    monkeypatch.setattr("omni_rl.cluster.ray_node.ChildProcess", Mock())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    RayNode(len(os.sched_getaffinity(0)) + 1)
    assert "raise --cpus-per-task" in caplog.text


@pytest.mark.parametrize(
    "change, message",
    [
        ({"nodes": 3, "start_timeout": 1}, r"cluster.nodes=3 .* Its nodes have \[1, 1\] CPUs"),
        ({"address": "ray://somewhere:1"}, "is not HOST:PORT"),
        ({"address": None}, "cluster.nodes=2 needs a running Ray cluster"),
    ],
)
def test_a_cluster_that_is_not_there_is_reported(two_nodes, tiny, change, message):
    with pytest.raises(UserError, match=message):
        two_nodes.model_copy(update=change).build_sampler(
            TorchSamplerOptions(), tiny("qwen2_5_omni")
        )


def test_a_closed_port_is_reported(tiny):
    with socket.socket() as reserved:  # bound, and not listening
        reserved.bind((LOOPBACK, 0))
        cluster = RayClusterOptions(address=f"{LOOPBACK}:{reserved.getsockname()[1]}")
        with pytest.raises(UserError, match="Nothing answers"):
            cluster.build_sampler(TorchSamplerOptions(), tiny("qwen2_5_omni"))


class TestVllmOnTwoRanks(VllmContract):
    @pytest.fixture(scope="class", params=["tensor_parallel", "expert_parallel"])
    @classmethod
    def parallel(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny, parallel):
        return tiny("qwen2_5_omni" if parallel == "tensor_parallel" else "qwen3_omni_moe")

    @pytest.fixture(scope="class")
    @classmethod
    def sampler(cls, two_nodes, model, parallel):
        options = VllmSamplerOptions(context_length=cls.context_length, **{parallel: 2})
        with closing(two_nodes.build_sampler(options, model)) as sampler:
            yield sampler

    def test_a_killed_rank_would_leave_no_shared_memory(self, sampler, mark):
        paths = {area.path for process in marked(mark) for area in process.memory_maps()}
        assert not [path for path in paths if path.startswith("/dev/shm/") and Path(path).exists()]


def test_a_release_s_sharded_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_resumes(unpack("format_1_6165645", tmp_path)["sharded"], "sharded", again=False)
