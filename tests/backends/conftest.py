import os
import uuid
from pathlib import Path

import pytest

from tests.support.processes import MARK, assert_none_left
from tests.support.slurm import running_slurm


@pytest.fixture(scope="module")
def mark():
    """Every process that the module starts inherits this mark, and none may outlive the module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(MARK, mark := uuid.uuid4().hex)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("site")), prepend=os.pathsep)
        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_MODE"):
            patch.delenv(name, raising=False)
        yield mark
    assert_none_left(mark)


@pytest.fixture(scope="module")
def slurm(mark, tmp_path_factory):
    """Two nodes, which `hydra/launcher=slurm` submits to. Jobs inherit the test's environment."""
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch, running_slurm(folder, patch) as cluster:
        yield cluster
