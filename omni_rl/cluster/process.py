"""One worker in a child process of the driver, without Ray."""

from __future__ import annotations

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from omni_rl.cluster.calls import Ranks, Watchdog, WorkerError
from omni_rl.cluster.child_process import ChildProcess, run_as_child
from omni_rl.cluster.network import LOOPBACK, confine_to

_NAME = "The sampler's process"


class ChildRank:
    """The `Ranks` protocol for a single child process."""

    def __init__(self, call_timeout: float) -> None:
        self._watchdog = Watchdog(call_timeout)
        self._child = ChildProcess(__name__)
        self._caller = ThreadPoolExecutor(max_workers=1)

    def __len__(self) -> int:
        return 1

    def __getitem__(self, part: slice) -> Ranks:
        return self

    def call(self, method: str, *arguments: Any) -> list[Future[Any]]:
        call = self._caller.submit(self._ask, method, pickle.dumps(arguments))
        return [self._watchdog.watch(call, _NAME, method)]

    def kill(self) -> None:
        self._child.close()

    @property
    def rendezvous(self) -> str:
        return (self._child.scratch / "rendezvous").as_uri()

    def close(self) -> None:
        self._child.close()
        self._caller.shutdown()

    def _ask(self, method: str, arguments: bytes) -> Any:
        try:
            result, error = self._child.ask((method, arguments, self._watchdog.seconds))
        except EOFError as ending:
            raise WorkerError(f"{_NAME} died ({ending}). Its last output is above.") from None
        if error is not None:
            raise error
        return result


def _serve(connection: Connection) -> None:
    confine_to(LOOPBACK)

    from omni_rl.cluster.worker import Worker

    worker = Worker(_NAME)
    while True:
        method, arguments, worker.call_timeout = connection.recv()
        try:
            connection.send((worker.run(method, arguments), None))
        except Exception as error:
            connection.send((None, error))


if __name__ == "__main__":
    run_as_child(_serve)
