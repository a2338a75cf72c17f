import os
import uuid
from pathlib import Path

import pytest

from tests.support.processes import MARK, assert_none_left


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
