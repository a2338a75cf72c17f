"""Worker processes as Ray actors."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omni_rl.cluster.calls import WorkerError, results
from omni_rl.cluster.ray_actor import Place, WorkerActor
from omni_rl.cluster.ray_placement import Placement
from omni_rl.cluster.watchdog import Watchdog
from omni_rl.models.base import Model

_RELEASE_SECONDS = 15  # Ray returns before a killed actor has exited and freed its GPU memory


@dataclass(frozen=True)
class Actor:
    ray: Any
    name: str
    handle: Any
    watchdog: Watchdog

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Start a method of `WorkerActor`."""
        return self.watch(getattr(self.handle, method).remote(*arguments), method)

    def watch(self, reference: Any, method: str) -> Future[Any]:
        """A future for an object ref, which raises the worker's error rather than Ray's wrapper."""
        return self.watchdog.watch(reference.future(), self.name, method, self._own_error)

    def _own_error(self, error: Any) -> BaseException:
        if isinstance(error, self.ray.exceptions.RayTaskError):
            return error.cause
        return WorkerError(f"{self.name} died. Ray says: {error}")


@dataclass(frozen=True)
class RayRanks:
    actors: Sequence[Actor]
    places: Sequence[Place]

    @classmethod
    def start(
        cls,
        placement: Placement,
        role: str,
        slots: range,
        stack: ExitStack,
        colocate_with: RayRanks | None = None,
    ) -> RayRanks:
        """Start an actor in each slot. With `colocate_with`, rank i shares that rank i's GPU."""
        ray, actors = placement.ray, []
        for rank, slot in enumerate(slots):
            options = placement.actor_options(slot, colocated=colocate_with is not None)
            handle = ray.remote(WorkerActor).options(**options).remote()
            stack.callback(ray.kill, handle)
            actors.append(Actor(ray, f"{role} rank {rank}", handle, placement.watchdog))
        places = results([actor.call("place") for actor in actors])
        devices = colocate_with.places if colocate_with else places
        shared = str(Path.cwd()), sys.path, placement.watchdog.seconds
        for rank, place in enumerate(devices):
            actor = actors[rank] = replace(actors[rank], name=f"{actors[rank].name} on {place.ip}")
            actor.call("start", actor.name, place.gpu, *shared).result()
        return cls(actors, places)

    def __len__(self) -> int:
        return len(self.actors)

    def __getitem__(self, part: slice) -> RayRanks:
        return RayRanks(self.actors[part], self.places[part])

    def call(self, method: str, *arguments: Any) -> list[Future[Any]]:
        ray = self.actors[0].ray
        # Pickle the arguments ourselves, because arrays that Ray deserialises are read-only.
        shared = ray.put(ray.cloudpickle.dumps(arguments))
        return [
            actor.watch(actor.handle.run.remote(method, shared), method) for actor in self.actors
        ]

    def kill(self) -> None:
        for actor in self.actors:
            actor.ray.kill(actor.handle)
        # A colocated actor reserves no GPU, so its place names none.
        if "GPU" in self.actors[0].ray.cluster_resources():
            time.sleep(_RELEASE_SECONDS)

    def join(self, model: Model) -> list[Future[Any]]:
        """Have these ranks form their default process group."""
        first = self.places[0]
        rendezvous = first.file
        if any(place.ip != first.ip for place in self.places):
            rendezvous = f"tcp://{first.ip}:{self.free_port()}"
        calls = (
            self[rank : rank + 1].call("join", model, rendezvous, rank, len(self))
            for rank in range(len(self))
        )
        return [call for (call,) in calls]

    def free_port(self) -> int:
        """A free port on rank 0's machine."""
        return int(self.actors[0].call("free_port").result())
