"""A pool of processes that form one gloo group on loopback, kept between tests.

Starting a rank costs seconds of imports, and a test's own work on a tiny model far less.
"""

import itertools
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from omni_rl.core.errors import OmniError

TIMEOUT = 180  # seconds for one call, so that a hang fails its test
_learners = {}  # in a rank, by number


class Ranks:
    def __init__(self, count, prepare=None):
        """Each rank first calls `prepare`."""
        self._count, self._prepare = count, prepare
        self._processes, self._pipes = [], []
        self._numbers = itertools.count()

    def run(self, function, *args):
        """`function(*args)` in every rank, and their results. An error ends the ranks."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args)))
        replies = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
                if not (ready := wait(waiting, TIMEOUT)):
                    raise TimeoutError(f"{len(waiting)} ranks did not answer.")
                for pipe in ready:
                    replies[pipe], error = pickle.loads(pipe.recv_bytes())
                    if error is not None:
                        raise error
        except BaseException:
            self.close()
            raise
        return [replies[pipe] for pipe in self._pipes]

    def learner(self, options, setup):
        return RankLearner(self, next(self._numbers), options, setup)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._scratch = tempfile.TemporaryDirectory()
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            meeting = Path(self._scratch.name) / "store"
            args = (rank, self._count, meeting, theirs, self._prepare)
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()


class RankLearner:
    """A `Learner` that calls one in every rank, and insists that all give the same answer."""

    def __init__(self, ranks, number, options, setup):
        self._ranks, self._number = ranks, number
        ranks.run(_build, number, options, setup)

    def inspect(self, function, *args):
        """`function(learner, *args)` in every rank. It must be importable there."""
        return self._ranks.run(_inspect, self._number, function, args)

    def __getattr__(self, method):
        def call(*args):
            first, *others = self.inspect(_call, method, args)
            for other in others:
                np.testing.assert_equal(_comparable(other), _comparable(first))
            return iter(first.items()) if method == "weights" else first

        return call


def _comparable(result):
    if isinstance(result, dict):
        return [(name, tensor.float().numpy()) for name, tensor in result.items()]
    return getattr(result, "__dict__", result)


def _build(number, options, setup):
    _learners[number] = options.build(setup)


def _inspect(number, function, args):
    return function(_learners[number], *args)


def _call(learner, method, args):
    result = getattr(learner, method)(*args)
    if method != "weights":
        return result
    tensors = [(name, tensor.clone()) for name, tensor in result]
    assert len(dict(tensors)) == len(tensors), "a name came twice"
    return dict(tensors)


def _serve(rank, count, meeting, pipe, prepare):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if prepare:
        prepare()
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", meeting.as_uri(), timeout, count, rank)
    while True:
        try:
            function, args = pickle.loads(pipe.recv_bytes())
            reply = function(*args), None
        except EOFError:
            sys.exit()
        except OmniError as error:
            reply = None, error
        except Exception:
            reply = None, RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}")
        pipe.send_bytes(pickle.dumps(reply))
