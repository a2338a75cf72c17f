"""The variables that a process needs before it imports vLLM."""

from __future__ import annotations

import os


def engine_environment(rank: int, lanes: int) -> dict[str, str]:
    """For one rank of a replica that has `lanes` tensor-parallel groups."""
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # Without an address, vLLM finds one by way of 8.8.8.8.
        "VLLM_HOST_IP": os.environ.get("VLLM_HOST_IP", "127.0.0.1"),
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "RANK": str(rank),
        # Each rank sees one GPU, as device 0. Symmetric memory, which both of these all-reduces
        # use, takes equal device numbers for one device.
        "LOCAL_RANK": "0",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    }
    if lanes > 1:
        # In a step that schedules no token, the V2 runner leaves the other lanes waiting for it.
        variables["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    return variables
