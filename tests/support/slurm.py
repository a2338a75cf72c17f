"""A real Slurm on loopback, for the `slurm` fixture of the back-end tests."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

LAUNCH = Path(__file__).parents[2] / "launch"


@contextmanager
def running_slurm(folder, monkeypatch):
    script = LAUNCH / "local_slurm.sh"
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    subprocess.run([script, "start", folder, str(_three_free_ports())], check=True)
    try:
        yield Slurm()
    finally:
        subprocess.run([script, "stop", folder], check=True)


def _three_free_ports():
    for first in range(16817, 17000, 3):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + 3):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("No three ports in a row are free.")


class Slurm:
    def __call__(self, *command):
        """The output of one of Slurm's commands."""
        words = list(map(str, command))
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def job(self, job_id):
        """JobState, Restarts, NumNodes and so on."""
        fields = self("scontrol", "show", "job", "--oneliner", job_id).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def task(self, job_id, rank):
        """The process of one rank of a running job, or None."""
        wanted = {"SLURM_JOB_ID": job_id, "SLURM_PROCID": str(rank)}
        for process in self.processes():
            with suppress(psutil.Error):
                is_task = process.parent().name() == "slurmstepd" and "python" in process.name()
                if is_task and wanted.items() <= process.environ().items():
                    return process
        return None

    def processes(self):
        """The daemons of this Slurm, its jobs' tasks, and all that those have started."""
        config, found = os.environ["SLURM_CONF"], set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SLURM_CONF") == config:
                    found |= {process, *process.children(recursive=True)}
        return found
