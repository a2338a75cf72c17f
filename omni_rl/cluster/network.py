"""A worker's environment. Its addresses are pinned, so that no library probes an outside host."""

from __future__ import annotations

import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"
_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
CONFLICT = "sets expandable_segments, with which CUDA IPC may fail to carry weights to the sampler"


def address_towards(host: str) -> str:
    """This machine's address as `host` sees it. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def free_port(ip: str) -> int:
    with socket.socket() as probe:
        probe.bind((ip, 0))
        return int(probe.getsockname()[1])


def confine_to(ip: str) -> None:
    """Have gloo, NCCL and vLLM in this process use the interface that has `ip`."""
    os.environ["VLLM_HOST_IP"] = ip
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == ip for each in addresses):
            if ipaddress.ip_address(ip).is_loopback:
                os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
            # Across machines, respect the user's setting, and let NCCL pick its own interface.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def without_expandable_segments() -> dict[str, str]:
    """For each variable of this process that enables them, its value without that setting.

    Receiving such memory by CUDA IPC takes pidfd_getfd, which containers often deny.
    """
    cleaned = {}
    for name in _VARIABLES:
        settings = os.environ.get(name, "").split(",")
        kept = [each for each in settings if each.replace(" ", "") != "expandable_segments:True"]
        if kept != settings:
            cleaned[name] = ",".join(kept)
    return cleaned
