"""What runs in each worker process, however it was started."""

from __future__ import annotations

import pickle
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from omni_rl.backend import (
    LearnerOptions,
    LearnerSetup,
    LocalSamplerOptions,
    RankedSamplerOptions,
    Request,
    SamplerRank,
)
from omni_rl.cluster.buckets import Bucket, Transport, WeightChannel
from omni_rl.cluster.calls import PeerLostError, WorkerError
from omni_rl.cluster.plain_rank import PlainRank
from omni_rl.cluster.watchdog import showing_stack_after
from omni_rl.core.errors import OmniError
from omni_rl.core.protocols import Learner
from omni_rl.core.types import Prompt, Turn
from omni_rl.models.base import Model

_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError")


class Worker:
    """One rank of a learner or of a sampler. The driver calls its methods by name."""

    learner: Learner
    sampler: SamplerRank
    channel: WeightChannel
    call_timeout: float  # seconds; set before the first call
    _stream: Iterator[Any]

    def __init__(self, name: str) -> None:
        self._name = name

    def run(self, method: str, arguments: bytes) -> Any:
        """Call `method`, such as `learner.save`. Any failure is raised as a picklable error."""
        with self.reporting():
            return attrgetter(method)(self)(*pickle.loads(arguments))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            with showing_stack_after(self.call_timeout / 2, self._name):
                yield
        except OmniError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:  # such as a full disk
                raise
            kind = PeerLostError if _PEER_LOST.search(str(error)) else WorkerError
            raise kind(f"{self._name} failed.\n{traceback.format_exc().rstrip()}") from None

    def join(self, model: Model, rendezvous: str, rank: int, size: int) -> None:
        """Form torch.distributed's default group."""
        on_gpu = model.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(model.device)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        # Longer than a call, so that the driver, which knows every rank, reports a hang first.
        timeout = timedelta(seconds=max(3600, 2 * self.call_timeout))
        dist.init_process_group(backend, rendezvous, timeout, size, rank)
        self.channel = WeightChannel(model.device)

    def build_learner(self, options: LearnerOptions, setup: LearnerSetup) -> None:
        self.learner = options.build(setup)

    def build_sampler(self, options: LocalSamplerOptions, model: Model, sleeps: bool) -> None:
        if isinstance(options, RankedSamplerOptions):
            self.sampler = options.build_rank(model, sleeps)
        else:
            self.sampler = PlainRank(options.build(model))

    def advance(
        self, new: Sequence[Request], dropped: Sequence[int]
    ) -> dict[int, Turn | OmniError]:
        """Prompts are stripped from the results: they hold media, and the driver has them."""
        return {
            id: replace(result, prompt=Prompt(())) if isinstance(result, Turn) else result
            for id, result in self.sampler.advance(new, dropped).items()
        }

    def open_weights(self, transport: Transport | None, limit: int) -> None:
        self._stream = self.channel.pack(self.learner.weights(), transport, limit)

    def next_bucket(self) -> tuple[bool, Bucket | None]:
        """Whether there was another bucket, and that bucket if this rank sends it."""
        for bucket in self._stream:
            return True, bucket
        return False, None

    def take(self, bucket: Bucket) -> None:
        self.sampler.take(self.channel.unpack(bucket))
