"""Ranks that fail or hang, played by threads. tests/backends has them as processes."""

import logging
import os
import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

import omni_rl
from omni_rl.cluster.buckets import WeightChannel
from omni_rl.cluster.calls import StuckError, Watchdog, WorkerError, results
from omni_rl.cluster.colocated import ColocatedWorkers
from omni_rl.cluster.local import LocalClusterOptions, LocalWorkers
from omni_rl.cluster.ray_actor import WorkerActor
from omni_rl.cluster.ray_workers import RayLearner
from omni_rl.cluster.remote_sampler import RemoteSampler
from omni_rl.cluster.worker import Worker
from omni_rl.config import compose
from omni_rl.core.errors import UserError
from omni_rl.samplers.vllm_options import VllmSamplerOptions
from tests.support.commands import saved
from tests.support.runs import words


def ended(error=None):
    call = Future()
    call.set_exception(error) if error else call.set_result(None)
    return call


@dataclass
class Pair:
    """A replica of two ranks. From step 2 on, rank 1 never leaves `method`, nor answers again."""

    worker: Worker
    method: str
    first_rank_raises: bool
    version: int = 0
    is_stuck: bool = False
    killed: bool = False
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def __len__(self):
        return 2

    def __getitem__(self, part):
        return self

    def call(self, method, *arguments):
        assert not self.is_stuck, f"{method} would wait for ever"
        if method == "sampler.begin_update":
            self.version = arguments[0]
        if method != self.method or not self.version:
            return [self.thread.submit(self.worker.run, method, pickle.dumps(arguments))]
        self.is_stuck = True
        if self.first_rank_raises:
            return [ended(WorkerError("Rank 0 ran out of memory")), Future()]
        return [ended(), Watchdog(0.2).watch(Future(), "Sampler rank 1", method)]

    def kill(self):
        self.killed = True


@pytest.mark.parametrize(
    ("method", "raises", "message", "step"),
    [
        ("advance", True, "^Rank 0 ran out of memory$", 1),
        ("advance", False, r"call_timeout=0.2 s from Sampler rank 1 \(in advance\)", 1),
        ("take", True, "^Rank 0 ran out of memory$", 1),
        ("sampler.sleep", False, r"Sampler rank 1 \(in sampler.sleep\)", 2),
    ],
)
def test_a_broken_sampler_is_killed_and_the_last_step_saved(
    tiny, tmp_path, test_rewards, method, raises, message, step
):
    pair = Pair(worker := Worker("Sampler rank 0"), method, raises)
    worker.call_timeout, worker.channel = 600, WeightChannel(torch.device("cpu"))

    class Threads(LocalClusterOptions):
        def build(self, learner, sampler, setup):
            worker.build_sampler(sampler, setup.model, True)
            remote = RemoteSampler(pair, 2, pair.thread.shutdown)
            return ColocatedWorkers(LocalWorkers(learner.build(setup), remote))

    small = "run.steps=3", "run.save_every=0", "algo.group_size=2", "sampler.max_new_tokens=2"
    options = compose("train", words(tiny("qwen2_5_omni"), tmp_path, *small))
    with pytest.raises(WorkerError, match=message):
        omni_rl.train(options.model_copy(update={"cluster": Threads()}))
    assert pair.killed and list(saved(tmp_path)) == [step]


def test_the_log_and_the_error_name_only_the_ranks_that_are_awaited(caplog):
    watchdog = Watchdog(0.3)
    calls = [watchdog.watch(ended(), "rank 0", "save")]
    calls += [watchdog.watch(Future(), f"rank {n}", "save") for n in (1, 2)]
    calls += [watchdog.watch(Future(), "rank 2", "sleep")]
    with caplog.at_level(logging.WARNING), pytest.raises(StuckError) as caught:
        results(calls)
    assert "from rank 1, rank 2 (in save)." in str(caught.value)
    assert "so far for rank 1, rank 2 (in save)." in caplog.text


def test_a_slow_worker_shows_where_it_is(capsys):
    worker = Worker("Learner rank 3")
    worker.call_timeout = 0.02

    def read_a_dead_disk():
        threading.Event().wait(0.5)

    worker.learner = SimpleNamespace(load=read_a_dead_disk)
    worker.run("learner.load", pickle.dumps(()))
    said = capsys.readouterr().err
    assert said.startswith("Learner rank 3 has been busy") and "in read_a_dead_disk" in said


@pytest.mark.parametrize(
    ("first", "is_lost"),
    [
        (lambda: [ended(WorkerError("no memory")), Future()], True),
        (lambda: [ended(StuckError("no memory"))], True),
        (lambda: [ended(WorkerError("no memory"))], False),
        (lambda: [ended(UserError("no memory")), ended(UserError("no memory"))], False),
    ],
    ids=["a peer waits", "stuck alone", "raised alone", "all refused"],
)
def test_a_learner_whose_ranks_are_out_of_step_is_not_asked_to_save(tmp_path, first, is_lost):
    answers = [first(), [ended()]]
    learner = RayLearner(SimpleNamespace(call=lambda *_: answers.pop(0)), 1)
    with pytest.raises(Exception, match=r"^no memory$"):
        learner.logprobs([])
    if is_lost:
        with pytest.raises(WorkerError, match="learner was lost to an earlier failure: no memory"):
            learner.save(tmp_path)
    else:
        learner.save(tmp_path)
    assert len(answers) == is_lost


def test_expandable_segments_are_kept_from_cuda_ipc(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    others = "roundup_power2_divisions:[32:4,>:1],max_split_size_mb:64"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"{others}, expandable_segments: True")
    on_gpu = SimpleNamespace(model=SimpleNamespace(device=torch.device("cuda")))
    with pytest.raises(UserError, match="PYTORCH_ALLOC_CONF sets expandable_segments"):
        LocalClusterOptions().build(None, VllmSamplerOptions(), on_gpu)
    assert len(WorkerActor().prepare_ipc()) == 2
    assert (os.environ["PYTORCH_ALLOC_CONF"], os.environ["PYTORCH_CUDA_ALLOC_CONF"]) == ("", others)
    assert WorkerActor().prepare_ipc() == []
