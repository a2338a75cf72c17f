"""Connects to Ray, reserves a placement group, and runs worker processes in it as actors."""

from __future__ import annotations

import logging
import signal
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omni_rl.cluster.calls import Watchdog, WorkerError, results
from omni_rl.cluster.network import address_towards
from omni_rl.cluster.ray_actor import Place, WorkerActor
from omni_rl.cluster.ray_node import RayNode, import_ray
from omni_rl.cluster.ray_options import RayClusterOptions
from omni_rl.core.errors import UserError
from omni_rl.core.signals import on_main_thread
from omni_rl.models.base import Model

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 15  # Ray returns before a killed actor has exited and freed its GPU memory


@dataclass(frozen=True)
class Placement:
    ray: Any
    group: Any  # a bundle for each node
    workers_per_node: int
    on_gpu: bool
    watchdog: Watchdog

    def actor_options(self, slot: int, colocated: bool) -> dict[str, Any]:
        """Ray's options for an actor in `slot`. A colocated one reserves no CPU or GPU itself."""
        strategy = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
            self.group, placement_group_bundle_index=slot // self.workers_per_node
        )
        gpus = int(self.on_gpu and not colocated)
        return {"scheduling_strategy": strategy, "num_cpus": int(not colocated), "num_gpus": gpus}


def reserve(options: RayClusterOptions, model: Model, stack: ExitStack) -> Placement:
    """Reserve the workers' resources. Closing `stack` releases them and stops a private Ray."""
    ray = _connect(options, stack)
    # The driver of a cluster that was joined need not have a GPU itself.
    device = model.options.device if options.is_remote else model.device.type
    on_gpu = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
    count = options.workers_per_node
    bundle = {"CPU": count, "GPU": count} if on_gpu else {"CPU": count}
    group = ray.util.placement_group([bundle] * options.nodes, strategy="STRICT_SPREAD")
    if options.is_remote:
        stack.callback(ray.util.remove_placement_group, group)
    unit = "GPU" if on_gpu else "CPU"
    # A private Ray never gains resources, so fail at once instead of waiting.
    hopeless = not options.is_remote and ray.cluster_resources().get(unit, 0) < count
    if hopeless or not group.wait(options.start_timeout):
        sizes = [f"{node['Resources'].get(unit, 0):g}" for node in ray.nodes() if node["Alive"]]
        waited = "" if hopeless else f" within cluster.start_timeout={options.start_timeout:g} s"
        raise UserError(
            f"Ray did not give cluster.nodes={options.nodes} with cluster.workers_per_node={count} "
            f"{unit}s each{waited}. Its nodes have [{', '.join(sizes)}] {unit}s, and "
            f"{ray.available_resources().get(unit, 0):g} in all are free."
        )
    return Placement(ray, group, count, on_gpu, Watchdog(options.call_timeout))


def _connect(options: RayClusterOptions, stack: ExitStack) -> Any:
    if (address := options.joined_address) is None:
        if options.nodes > 1:
            raise UserError(
                f"cluster.nodes={options.nodes} needs a running Ray cluster: give "
                "cluster.address=HOST:PORT, or use cluster.nodes=1 for this machine alone."
            )
        log.info("Starting Ray on this machine.")
        node = RayNode(options.workers_per_node)
        stack.callback(node.close)
        address = node.address
    ip = _own_address(address)
    ray = import_ray(ip)
    if ray.is_initialized():
        raise UserError("This process is connected to Ray already. Call ray.shutdown() first.")
    # Ray would go on using the token of a cluster that this process joined earlier.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, _node_ip_address=ip)
    except ConnectionError as error:
        raise UserError(f"Ray at {address} refused the connection: {error}") from None
    finally:
        if on_sigterm is not None and on_main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own handler there
    stack.callback(ray.shutdown)
    return ray


def _own_address(address: str) -> str:
    """This machine's IP as the head sees it. Fails fast, where Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdigit():
        raise UserError(f"cluster.address={address} is not HOST:PORT, the address of Ray's head.")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
        return address_towards(host)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Nothing answers at cluster.address={address} ({error}). Start Ray there, or leave "
            "out the address (and RAY_ADDRESS) for a private Ray on this machine."
        ) from None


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
