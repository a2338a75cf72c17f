"""From command-line words to validated options, by Hydra and entry points."""

from omni_rl.config.composition import compose
from omni_rl.config.validation import restore

__all__ = ["compose", "restore"]
