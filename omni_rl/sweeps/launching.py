"""Runs a command that has `--multirun` or a launcher: plan, check, start, then summarise."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from omni_rl.core.errors import UserError
from omni_rl.core.files import locked_run_folder
from omni_rl.core.hub import read_commits, record_commits
from omni_rl.engine.plan.plan import Opened
from omni_rl.sweeps import local, slurm
from omni_rl.sweeps.job import run_slurm_task
from omni_rl.sweeps.options import (
    Launcher,
    LocalLauncher,
    SlurmLauncher,
    SrunLauncher,
    SubmititLauncher,
)
from omni_rl.sweeps.planning import (
    check_inputs,
    check_layouts,
    naming_point,
    plan,
    refuse_changed_points,
)
from omni_rl.sweeps.points import LAUNCH_FOLDER, Point
from omni_rl.sweeps.summary import summarise
from omni_rl.sweeps.words import SWEEPING, read_launch

log = logging.getLogger(__name__)


def launch(command: str, words: Sequence[str]) -> None:
    if command not in SWEEPING:
        raise UserError(
            f"--multirun and hydra/launcher are for train, eval, check and doctor, not `{command}`."
        )
    request = read_launch(words)
    launcher = request.launcher
    root, points = plan(command, request)
    if isinstance(launcher, SrunLauncher):
        _require_own_job(points)
        run_slurm_task(points[0], launcher.max_num_timeout)
    on_slurm = isinstance(launcher, SlurmLauncher)
    with slurm.outside_any_job() if on_slurm else nullcontext():
        for point in points:
            with naming_point(point):
                _check_nodes(point, launcher)
                if command == "check":
                    print(f"{point.title}:")
                    point.run(point.options())
        if command == "check":
            return
        if isinstance(launcher, SlurmLauncher):
            if "%" in str(root) and not launcher.submitit_folder:
                raise UserError(f"Slurm reads the % in {root} as a pattern. Give another run.dir.")
            if launcher.dry_run:
                logs = launcher.submitit_folder or root / "logs"
                check_layouts(points if launcher.check else (), opened := Opened())
                slurm.print_scripts(points, launcher, logs, opened)
                return
            slurm.require_slurm()
        _start(root, points, launcher)
    if isinstance(launcher, SlurmLauncher) and launcher.wait and slurm.queued(points):
        slurm.wait(points)
    summarise(root, points, slurm.queued(points))


def _start(root: Path, points: Sequence[Point], launcher: Launcher) -> None:
    def unfinished() -> list[Point]:
        queued = slurm.queued(points)
        refuse_changed_points(points, queued)
        # `eval` always reruns. Its reply cache makes that cheap unless weights or rows changed.
        trained = {p.number for p in points if p.is_finished and "algo" in p.values}
        return [point for point in points if point.number not in {*queued, *trained}]

    on_slurm, opened = isinstance(launcher, SlurmLauncher), Opened()
    commits = check_inputs(unfinished(), on_slurm, opened) if launcher.check else {}
    # Check again under the lock: another launch may have started some points meanwhile.
    with locked_run_folder(root / LAUNCH_FOLDER):
        todo = unfinished()
        if len(todo) < len(points):
            left = len(points) - len(todo)
            log.info("%d of %d points are finished or queued already.", left, len(points))
        for point in todo:
            point.forget_last_launch()
            own = read_commits(point.folder) if point.command == "train" else {}
            record_commits(point.folder, commits | own)
        if isinstance(launcher, SlurmLauncher):
            slurm.submit(todo, launcher, launcher.submitit_folder or root / "logs", opened)
        elif isinstance(launcher, LocalLauncher):
            local.run_in_processes(todo, launcher, launcher.submitit_folder or root / "logs")
        else:
            local.run_sequentially(todo)


def _check_nodes(point: Point, launcher: Launcher) -> None:
    if isinstance(launcher, SubmititLauncher) and launcher.nodes not in (None, point.nodes):
        raise UserError(
            f"hydra.launcher.nodes={launcher.nodes}, but this run would use {point.nodes}. Set "
            f"the nodes in one place: cluster=ray cluster.nodes={launcher.nodes}."
        )
    if point.nodes > 1 and point.command != "check" and not isinstance(launcher, SlurmLauncher):
        raise UserError(
            f"cluster.nodes={point.nodes} needs hydra/launcher=slurm, or a running Ray cluster at "
            "cluster.address."
        )


def _require_own_job(points: Sequence[Point]) -> None:
    if len(points) > 1:
        raise UserError("hydra/launcher=srun runs one point. For a sweep use hydra/launcher=slurm.")
    nodes = points[0].nodes
    found = [os.environ.get(f"SLURM_STEP_NUM_{what}", "0") for what in ("NODES", "TASKS")]
    if found != [str(nodes)] * 2:
        raise UserError(
            f"hydra/launcher=srun found {found[1]} tasks on {found[0]} nodes. Start it with "
            f"srun --nodes={nodes} --ntasks-per-node=1, as launch/job.sbatch does."
        )
