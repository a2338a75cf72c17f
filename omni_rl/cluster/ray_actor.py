"""The Ray actor around a `Worker`. It imports torch only once its environment has been set."""

from __future__ import annotations

import os
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from omni_rl.cluster.child_process import scratch
from omni_rl.cluster.network import confine_to, free_port, without_expandable_segments
from omni_rl.cluster.ray_node import USER_HOME

if TYPE_CHECKING:
    from omni_rl.cluster.buckets import Bucket
    from omni_rl.cluster.worker import Worker


@dataclass(frozen=True)
class Place:
    """An actor's address and GPU, and a rendezvous file for its process group."""

    ip: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty for none
    file: str  # a unique file:// URL


class WorkerActor:
    def place(self) -> Place:
        import ray

        # Ask Ray, because a site can configure it not to set CUDA_VISIBLE_DEVICES.
        gpu = ",".join(map(str, ray.get_gpu_ids()))
        file = scratch() / f"omni_rl-{uuid.uuid4().hex}"
        return Place(ray.util.get_node_ip_address(), gpu, file.as_uri())

    def free_port(self) -> int:
        return free_port(self.place().ip)

    def start(
        self, name: str, gpu: str, folder: str, search_path: list[str], call_timeout: float
    ) -> None:
        """Adopt the driver's working directory and sys.path, for relative paths and plugins."""
        if USER_HOME in os.environ:
            os.environ["HOME"] = os.environ.pop(USER_HOME)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        confine_to(self.place().ip)
        with suppress(OSError):  # another machine may not have it
            os.chdir(folder)
        sys.path += [entry for entry in search_path if entry not in sys.path]
        self._name, self._call_timeout = name, call_timeout

    def prepare_ipc(self) -> list[str]:
        """Before torch is imported. Returns the variables that had to be changed."""
        os.environ.update(changed := without_expandable_segments())
        return list(changed)

    @cached_property
    def _worker(self) -> Worker:
        from omni_rl.cluster.worker import Worker

        worker = Worker(self._name)
        worker.call_timeout = self._call_timeout
        return worker

    def run(self, method: str, arguments: bytes) -> Any:
        return self._worker.run(method, arguments)

    def take(self, bucket: Bucket) -> None:
        """Separate from `run`, so that Ray fetches the bucket from the learner, not the driver."""
        with self._worker.reporting():
            self._worker.take(bucket)
