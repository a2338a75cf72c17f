"""The built-in `model` choices. Importing this does not import torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import NonNegativeInt

from omni_rl.core.errors import UserError
from omni_rl.core.files import read_json
from omni_rl.core.hub import locate
from omni_rl.core.options import ModelOptions

if TYPE_CHECKING:
    from omni_rl.models.base import Model

# Everything but the weights, which are fetched once the data and resources have been checked.
METADATA_FILES = ("*.json", "*.txt", "*.jinja", "*.model")


class AutoModelOptions(ModelOptions):
    """Qwen2.5-Omni, Qwen3-Omni MoE or a plain causal LM, by the config.json at `model.path`."""

    def build(self) -> Model:
        if self.path is None:
            raise UserError(
                "No model was chosen. Give model.path=<Hub id or folder>, or a named model such "
                "as model=qwen2_5_omni_3b. model=tiny_omni runs on a CPU."
            )
        return open_model(self, locate(self.path, "model", METADATA_FILES))


class TinyOmniOptions(ModelOptions):
    """An untrained Qwen2.5-Omni of about 1 M parameters, built on the spot."""

    path: str | None = None
    """The folder to build it in, unless it is there already. By default, one in the cache."""
    seed: NonNegativeInt = 0
    """Seeds the weights."""

    model_type: ClassVar[str] = "qwen2_5_omni"
    makes_its_folder = True

    def build(self) -> Model:
        from omni_rl.models.tiny import REVISION, build_tiny

        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "omni_rl"
        default = cache / f"tiny-{self.model_type}-r{REVISION}-seed{self.seed}"
        folder = Path(self.path or default).expanduser().resolve()
        build_tiny(self.model_type, folder, self.seed)
        return open_model(self, folder)


class TinyOmniMoeOptions(TinyOmniOptions):
    """An untrained Qwen3-Omni MoE of about 1 M parameters, built on the spot."""

    model_type = "qwen3_omni_moe"


def open_model(options: ModelOptions, folder: Path) -> Model:
    """The family that the folder's config.json names."""
    if not (folder / "config.json").is_file():
        hint = "A run's model is in RUN/model; `export` makes one from a checkpoint."
        raise UserError(f"model.path={options.path} has no config.json. {hint}")
    model_type = read_json(folder / "config.json").get("model_type", "")

    from omni_rl.models.causal_lm import CausalLM
    from omni_rl.models.omni import Qwen3Omni, Qwen25Omni

    families: dict[str, type[Model]] = {"qwen2_5_omni": Qwen25Omni, "qwen3_omni_moe": Qwen3Omni}
    if model_type.removesuffix("_thinker") in families.keys() - {model_type}:
        raise UserError(
            f"model.path={options.path} holds a thinker saved on its own. Give a folder in the "
            "Hub's layout, whose config.json has a thinker_config."
        )
    return families.get(model_type, CausalLM)(options, folder)
