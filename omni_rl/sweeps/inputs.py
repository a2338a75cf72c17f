"""Checks every point's resources, data and model, and fetches its weights, before any starts."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from omni_rl.backend import LocalSamplerOptions
from omni_rl.core.errors import UserError
from omni_rl.core.hub import fixed_commits
from omni_rl.engine.options.evaluate import EvalOptions
from omni_rl.engine.options.train import TrainOptions
from omni_rl.engine.plan.plan import Opened, plan_run
from omni_rl.engine.plan.resources import check_layout
from omni_rl.engine.storage.exports import trained_model
from omni_rl.sweeps.planning import naming_point
from omni_rl.sweeps.points import Point

log = logging.getLogger(__name__)


def check_inputs(points: Sequence[Point], elsewhere: bool, opened: Opened) -> dict[str, str]:
    """Returns the commits that the Hub gave. `elsewhere` says that the points run on a cluster."""
    # A run resumes at its own commits. An evaluation is of whatever the Hub has now.
    with fixed_commits({}) as commits:
        for point in points:
            with naming_point(point):
                if isinstance(options := point.options(), TrainOptions):
                    (plan := plan_run(options, elsewhere, opened=opened)).try_parts()
                    commits |= plan.commits
                elif isinstance(options, EvalOptions):
                    _check_evaluation(options, elsewhere, opened)
    for model in opened.models.values():  # only now, because a download can take an hour
        model.files  # noqa: B018
    return commits


def check_layouts(points: Sequence[Point], opened: Opened) -> None:
    """For a dry run, which opens no data and fetches no weights."""
    for point in points:
        options = point.options()
        if isinstance(options, TrainOptions) and (model := opened.readable_model(options.model)):
            with naming_point(point):
                check_layout(options, model)


def _check_evaluation(options: EvalOptions, elsewhere: bool, opened: Opened) -> None:
    for part in (options.cluster, options.sampler, options.model, options.data, options.env):
        try:
            part.require_installed()
        except UserError as error:
            if not elsewhere:
                raise
            log.warning("%s", error)  # a job may bring an environment of its own
    options.data.build()
    if isinstance(options.sampler, LocalSamplerOptions) and not trained_model(options.model.path):
        options.sampler.check_layout(opened.model(options.model), options.cluster.sampler_ranks)
