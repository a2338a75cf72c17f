"""Checks every point's resources, data and model, and fetches its weights, before any starts."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omni_rl.backend import LocalSamplerOptions
from omni_rl.core.errors import UserError
from omni_rl.core.hub import fixed_commits, read_commits
from omni_rl.core.types import Splits
from omni_rl.engine.dataset.splits import ScannedSplits, open_splits
from omni_rl.engine.options.evaluate import EvalOptions
from omni_rl.engine.options.train import TrainOptions
from omni_rl.engine.plan.readiness import (
    newest_state,
    require_first_rows_fit,
    require_media,
    require_parts_build,
    require_resumable,
    sampler_context,
)
from omni_rl.engine.plan.resources import check_installed, check_memory, check_resources
from omni_rl.engine.storage.checkpoints import is_checkpoint
from omni_rl.engine.storage.run_folder import read_config
from omni_rl.sweeps.models import Models
from omni_rl.sweeps.planning import naming_point
from omni_rl.sweeps.points import Point

log = logging.getLogger(__name__)


def check_inputs(points: Sequence[Point], elsewhere: bool, models: Models) -> dict[str, str]:
    """Returns the commits that the Hub gave. `elsewhere` says that the points run on a cluster."""
    # A run resumes at its own commits. An evaluation is of whatever the Hub has now.
    trained = (read_commits(point.folder) for point in points if point.command == "train")
    inputs = _Inputs(elsewhere, models)
    with fixed_commits({name: c for each in trained for name, c in each.items()}) as commits:
        for point in points:
            with naming_point(point):
                if isinstance(options := point.options(), TrainOptions):
                    inputs.check_training(options)
                elif isinstance(options, EvalOptions):
                    inputs.check_evaluation(options)
        for point in points:  # only now, because a download can take an hour
            with naming_point(point):
                if model := models.opened(point.options().model):
                    model.files  # noqa: B018
    return commits


def check_layouts(points: Sequence[Point], models: Models) -> None:
    """For a dry run, which opens no data and fetches no weights."""
    for point in points:
        options = point.options()
        if isinstance(options, TrainOptions) and (model := models.if_readable(options.model)):
            with naming_point(point):
                options.learner.check_layout(model, options.cluster.learner_ranks)
                assert isinstance(options.sampler, LocalSamplerOptions)
                options.sampler.check_layout(model, options.cluster.sampler_ranks)


class _Inputs:
    """Opens what several points share only once."""

    def __init__(self, elsewhere: bool, models: Models) -> None:
        self._elsewhere, self._models = elsewhere, models
        self._opened: dict[str, Splits] = {}
        self._splits: dict[str, ScannedSplits] = {}

    def check_training(self, options: TrainOptions) -> None:
        check_resources(options, self._elsewhere)
        check_installed(options, self._elsewhere)
        require_parts_build(options)
        self._open_data(options)
        model = self._models.open(options.model)
        options.algo.check_model(model)
        check_memory(options, model, self._elsewhere)
        if sampler_context(options):
            require_first_rows_fit(options, self._scanned(options), model)
        if options.run.dir and (state := newest_state(options.run.dir)):
            require_resumable(options, state, self._scanned(options), model)
        else:
            require_media(options, self._opened[options.data.model_dump_json()], model)

    def check_evaluation(self, options: EvalOptions) -> None:
        for part in (options.cluster, options.sampler, options.model, options.data, options.env):
            try:
                part.require_installed()
            except UserError as error:
                if not self._elsewhere:
                    raise
                log.warning("%s", error)  # a job may bring an environment of its own
        self._open_data(options)
        sampler, path = options.sampler, options.model.path or ""
        is_stored = is_checkpoint(path) or read_config(Path(path).expanduser(), "algo")
        if isinstance(sampler, LocalSamplerOptions) and not is_stored:
            sampler.check_layout(self._models.open(options.model), options.cluster.sampler_ranks)

    def _open_data(self, options: Any) -> None:
        if (key := options.data.model_dump_json()) not in self._opened:
            self._opened[key] = options.data.build()

    def _scanned(self, options: TrainOptions) -> ScannedSplits:
        if (key := options.data.model_dump_json()) not in self._splits:
            self._splits[key] = open_splits(options.data)
        return self._splits[key]
