"""An evaluation's folder: its lock, its config.yaml, and the replies so far."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from omni_rl import __version__
from omni_rl.core.errors import UserError
from omni_rl.core.files import locked_run_folder
from omni_rl.core.options import ServedSamplerOptions
from omni_rl.engine.eval_options import EvalOptions
from omni_rl.engine.saved_config import read_config, refuse_changes, write_config
from omni_rl.engine.scorecard import FORMAT_VERSION, Reply

_REPLIES = "replies.jsonl"


class ReplyLog:
    """Each reply is written as it comes, so that a stopped evaluation does not ask again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.replies: dict[str, Reply] = {}
        file.seek(0)
        whole = 0
        for line in file:
            try:
                entry = json.loads(line if line.endswith(b"\n") else b"")
                self.replies[entry["key"]] = Reply(**entry["reply"])
            except (ValueError, KeyError, TypeError):
                break  # torn by a kill; what is cut here is asked again
            whole += len(line)
        file.truncate(whole)

    def add(self, key: str, task_id: str, reply: Reply) -> None:
        self.replies[key] = reply
        line = json.dumps({"id": task_id, "key": key, "reply": asdict(reply)})
        self._file.write(f"{line}\n".encode())
        self._file.flush()


def with_folder(options: EvalOptions) -> EvalOptions:
    """The options with absolute local paths, and a folder that the same command finds again."""
    update = {}
    is_served = isinstance(options.sampler, ServedSamplerOptions)  # model.path is then a name
    for name in ["data"] if is_served else ["model", "data"]:
        part = getattr(options, name)
        if part.path and (path := Path(part.path).expanduser()).exists():
            update[name] = part.model_copy(update={"path": str(path.absolute())})
    options = options.model_copy(update=update)
    if options.run.dir:
        return options
    deciding = [
        p.model_dump_json(exclude_defaults=True, exclude=set(p.free_on_resume)) for _, p in options
    ]
    tag = hashlib.sha256("".join(deciding).encode()).hexdigest()[:8]
    run = options.run.model_copy(update={"dir": Path("runs", f"eval-{options.data.plugin}-{tag}")})
    return options.model_copy(update={"run": run})


@contextmanager
def claim(folder: Path, options: EvalOptions) -> Iterator[ReplyLog]:
    with locked_run_folder(folder):
        _refuse_other_work(folder, options)
        header = {"format_version": FORMAT_VERSION, "versions": {"omni_rl": __version__}}
        write_config(folder, header, options)
        with (folder / _REPLIES).open("a+b") as file:
            yield ReplyLog(file)


def _refuse_other_work(folder: Path, options: EvalOptions) -> None:
    if not any((folder / name).exists() for name in ("config.yaml", "predictions.json")):
        return
    if (saved := read_config(folder, "eval")) is None:
        raise UserError(
            f"{folder} holds files that are not from `eval`. Give the evaluation a folder of its "
            f"own, such as run.dir={folder / 'eval'}."
        )
    replies = folder / _REPLIES
    if replies.is_file() and replies.stat().st_size:
        refuse_changes(folder, "an evaluation", saved, options)
