import os
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(scope="session")
def test_data():
    """The folder of real recordings, Qwen metadata and MMAU questions."""
    if "OMNI_RL_TEST_DATA" not in os.environ:
        pytest.skip("OMNI_RL_TEST_DATA is not set")
    return Path(os.environ["OMNI_RL_TEST_DATA"]).resolve()
