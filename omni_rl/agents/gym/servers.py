"""Starting Gym's servers or finding running ones, and routing a row to its agent."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from omni_rl.agents.gym.options import NemoGymOptions, secret_items
from omni_rl.agents.gym.supervisor import KINDS
from omni_rl.core.errors import BadRowError, UserError, did_you_mean, redacted
from omni_rl.core.types import Task

_POLICY_CONFIG = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class GymConfig:
    """Gym's resolved config, which says where every server is."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.values = config
        self.urls = {n: f"http://{s.get('host')}:{s.get('port')}" for n, s in self._servers(*KINDS)}
        self._agents = dict(self._servers("responses_api_agents"))

    def agent_of(self, task: Task, default: str | None) -> str:
        """`task_source` names an agent, or the resources server of one."""
        match task.metadata:
            case {"agent_ref": {"name": str(name)}} | {"task_source": str(name)}:
                wanted: str | None = name
            case _:
                wanted = default
        fitting = (
            [wanted]
            if wanted in self._agents
            else [
                name
                for name, agent in self._agents.items()
                if wanted in (None, (agent.get("resources_server") or {}).get("name"))
            ]
        )
        if len(fitting) == 1:
            return str(fitting[0])
        cause = f"Gym has no agent, or several, for {wanted}" if wanted else "it names no agent"
        raise BadRowError(
            f"{task.label}: {cause}. {did_you_mean(wanted or '', self._agents)} See the row's "
            "agent_ref, env.agent and env.config_paths."
        )

    def redact(self, text: str) -> str:
        return redacted(text, [value for _, value in secret_items(self.values)])

    def _servers(self, *kinds: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for name, instance in self.values.items():
            for kind in kinds if isinstance(instance, dict) else ():
                yield from ((name, server) for server in instance.get(kind, {}).values())


def running_config(head_url: str) -> GymConfig:
    url = f"{head_url.rstrip('/')}/global_config_dict_yaml"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=30) as response:
            config = yaml.safe_load(json.load(response))
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"env.head_url: {url} did not give Gym's config: {error}") from None
    if not isinstance(config, dict) or not {"policy_base_url", "policy_api_key"} <= config.keys():
        raise UserError(f"The Gym at {head_url} has no policy_base_url and policy_api_key.")
    return GymConfig(config)


class Supervisor:
    """The child process that runs Gym's servers. They exit with it, and it exits with the run."""

    def __init__(self, options: NemoGymOptions, policy_url: str, key: str) -> None:
        if unset := [name for name in options.secrets.values() if name not in os.environ]:
            raise UserError(f"env.secrets names ${unset[0]}, which is not set.")
        secrets = {name: os.environ[variable] for name, variable in options.secrets.items()}
        self._secrets = [key, *secrets.values()]
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 (see `close`)
        paths = [str(Path(p).resolve()) if Path(p).is_file() else p for p in options.config_paths]
        model = {"vllm_model": {"uses_reasoning_parser": options.reasoning_parser}}
        settings = {
            "config_paths": list(dict.fromkeys([_POLICY_CONFIG, *paths])),
            "policy_model": {"responses_api_models": model},
            "policy_model_name": "policy",
            **options.overrides,
            **secrets,
            "policy_base_url": policy_url,
            "policy_api_key": key,
        }
        # A PYTHONPATH for the trainer would shadow Gym's own packages.
        withheld = {"PYTHONPATH", *dict(secret_items(os.environ))} - {*options.secrets.values()}
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        try:
            self._process = subprocess.Popen(
                [str(options.python), "-P", "-u", Path(__file__).with_name("supervisor.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                env={
                    "HF_HOME": str(Path.home() / ".cache/huggingface"),
                    **inherited,
                    **_NO_TELEMETRY,
                },
                start_new_session=True,
            )
        except OSError as error:
            raise UserError(
                f"env.python={options.python} cannot be run: {error.strerror}"
            ) from None
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(settings), file=self._process.stdin, flush=True)
        answered, _, _ = select.select([self._process.stdout], [], [], options.start_timeout)
        if not (line := answered and self._process.stdout.readline()):
            log = self.log_end()
            self.close()
            raise UserError(f"Gym did not start. Check env.python and env.config_paths.\n{log}")
        self.config = GymConfig(json.loads(line))

    @property
    def stopped(self) -> bool:
        return self._process.poll() is not None

    def log_end(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        end = os.pread(self._log.fileno(), 8192, max(size - 8192, 0)).decode(errors="replace")
        return "\n".join(line[:300] for line in redacted(end, self._secrets).splitlines()[-5:])

    def close(self) -> None:
        if not self.stopped:
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self._process, self._log:
            pass
