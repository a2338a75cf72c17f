"""The `doctor` command: a line for each stage of a tiny run on the chosen back ends."""

from __future__ import annotations

import os
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil

from omni_rl.core.errors import OmniError, UserError, as_user_error, redacted
from omni_rl.engine.options.tools import DoctorOptions
from omni_rl.engine.storage.run_folder import package_versions

REPORT_FILE = "doctor.txt"
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


def doctor(options: DoctorOptions) -> None:
    """The first stage that fails ends it, since each builds on those before."""
    from omni_rl.engine.commands.doctor_stages import Stages  # it imports torch

    folder = options.run.dir.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with (
        (folder / REPORT_FILE).open("w", encoding="utf-8") as report,
        # Inside run.dir, because every node must see the model and the checkpoint.
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        closing(Stages(options, Path(scratch))) as stages,
    ):

        def say(line: str) -> None:
            print(line := _redacted(line), flush=True)
            print(line, file=report, flush=True)

        for line in _describe(options):
            say(line)
        for stage in stages.in_order():
            name, started = stage.__name__, time.monotonic()
            try:
                finding = stage()
            except Exception as error:
                known = as_user_error(error)
                say(f"FAILED  {name:<9} {known or traceback.format_exc().rstrip()}")
                kind = UserError if isinstance(known, UserError) else OmniError
                raise kind(f"The stage `{name}` failed. The report is {report.name}.") from None
            say(f"ok      {name:<9} {finding} ({time.monotonic() - started:.1f} s)")
        say("Every stage passed.")
    print(f"The report is {report.name}.")


def _describe(options: DoctorOptions) -> Iterator[str]:
    import torch

    versions = (f"{name} {version}" for name, version in package_versions().items())
    yield f"versions: Python {platform.python_version()}, {', '.join(versions)}"
    memory = psutil.virtual_memory().total / 1e9
    yield f"machine: {platform.platform()}, {len(os.sched_getaffinity(0))} CPUs, {memory:.0f} GB"
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    cards = ", ".join(f"{gpu.name} {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus)
    yield f"GPUs: {cards or 'none'}; torch is built for CUDA {torch.version.cuda or 'none'}"
    for group in ("learner", "sampler", "cluster"):
        # Only numbers and switches are shown: free text may hold an address or a key.
        given = getattr(options, group).model_dump(exclude_defaults=True)
        sizes = (f"{group}.{k}={v}" for k, v in given.items() if isinstance(v, int | float))
        yield " ".join([f"{group}={getattr(options, group).plugin}", *sizes])


def _redacted(text: str) -> str:
    """A library's error may quote a key, or the password in a proxy's address."""
    for name, value in os.environ.items():
        if _SECRET.search(name):
            text = redacted(text, [value], f"${name}")
    return re.sub(r"(?<=://)[^/\s]+@", "[login]@", text)
