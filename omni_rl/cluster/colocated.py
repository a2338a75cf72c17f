"""A learner and a sampler on the same devices, of which only one is awake at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from omni_rl.core.protocols import Workers

Part = Literal["learner", "sampler"]


class ColocatedWorkers:
    """Wakes whichever part is called, and puts the other to sleep. The learner starts asleep."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._awake: Part | None = "sampler"
        self.learner: Any = _Waking(self, "learner")
        self.sampler: Any = _Waking(self, "sampler")

    def publish(self, version: int) -> None:
        # The sampler restores only its weights for the update. Its KV cache returns after the
        # learner sleeps, because the learner, the weights and the cache do not fit together.
        self.awake("learner")
        self._workers.publish(version)
        self.awake("sampler")

    def close(self) -> None:
        self._workers.close()

    def awake(self, part: Part) -> Any:
        if self._awake != part:
            self.sleep()
            getattr(self._workers, part).wake()
            self._awake = part
        return getattr(self._workers, part)

    def sleep(self) -> None:
        if self._awake is not None:
            getattr(self._workers, self._awake).sleep()
        self._awake = None


@dataclass(frozen=True)
class _Waking:
    """Has the methods of one part, each of which wakes it first."""

    both: ColocatedWorkers
    part: Part

    def __getattr__(self, method: str) -> Any:
        return lambda *given, **named: getattr(self.both.awake(self.part), method)(*given, **named)

    def wake(self) -> None:
        self.both.awake(self.part)

    def sleep(self) -> None:
        self.both.sleep()

    def close(self) -> None:
        """Does nothing: `ColocatedWorkers.close` closes both parts."""
