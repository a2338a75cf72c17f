"""RL post-training for models that listen. The names here are the API for programs and plugins.

A model family also needs `omni_rl.models.base`, which imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from omni_rl.algos.options import AlgoOptions
from omni_rl.backend import (
    ClusterOptions,
    LearnerOptions,
    LearnerSetup,
    LocalSamplerOptions,
    ServedSamplerOptions,
)
from omni_rl.core.errors import (
    BadRowError,
    EpisodeError,
    OmniError,
    PreflightError,
    PromptTooLongError,
    UserError,
)
from omni_rl.core.objective import Denominator, KlPenalty, LossInput, LossOutput, Needs, StepResult
from omni_rl.core.options import (
    BatchRewardOptions,
    DataOptions,
    EnvOptions,
    LoggerOptions,
    LossOptions,
    MetricOptions,
    OptimOptions,
    Options,
    RewardOptions,
)
from omni_rl.core.protocols import (
    Algo,
    BatchReward,
    ChatSampler,
    ColumnProvider,
    Env,
    GroupReward,
    Learner,
    Logger,
    Loss,
    Metric,
    Policy,
    Reward,
    RunInfo,
    Sampler,
    Workers,
)
from omni_rl.core.types import (
    Example,
    Group,
    Media,
    MediaSpan,
    Message,
    Prompt,
    Routes,
    SamplingParams,
    Splits,
    Task,
    Trajectory,
    Turn,
    Waveform,
)
from omni_rl.core.version import __version__ as __version__
from omni_rl.models.options import ModelOptions
from omni_rl.scoring.answers import ParsedReply, parse_reply

if TYPE_CHECKING:
    from omni_rl.api import EvalResult, Run, evaluate, export, infer, score, train
    from omni_rl.media.audio import load_audio
else:

    def __getattr__(name: str) -> Any:
        """Imported on first use, so that a plugin need not wait for Hydra or the decoders."""
        if name not in __all__:
            raise AttributeError(f"module 'omni_rl' has no attribute {name!r}")
        return getattr(
            import_module(f"omni_rl.{'media.audio' if name == 'load_audio' else 'api'}"), name
        )


__all__ = [
    "Algo",
    "AlgoOptions",
    "BadRowError",
    "BatchReward",
    "BatchRewardOptions",
    "ChatSampler",
    "ClusterOptions",
    "ColumnProvider",
    "DataOptions",
    "Denominator",
    "Env",
    "EnvOptions",
    "EpisodeError",
    "EvalResult",
    "Example",
    "Group",
    "GroupReward",
    "KlPenalty",
    "Learner",
    "LearnerOptions",
    "LearnerSetup",
    "LocalSamplerOptions",
    "Logger",
    "LoggerOptions",
    "Loss",
    "LossInput",
    "LossOptions",
    "LossOutput",
    "Media",
    "MediaSpan",
    "Message",
    "Metric",
    "MetricOptions",
    "ModelOptions",
    "Needs",
    "OmniError",
    "OptimOptions",
    "Options",
    "ParsedReply",
    "Policy",
    "PreflightError",
    "Prompt",
    "PromptTooLongError",
    "Reward",
    "RewardOptions",
    "Routes",
    "Run",
    "RunInfo",
    "Sampler",
    "SamplingParams",
    "ServedSamplerOptions",
    "Splits",
    "StepResult",
    "Task",
    "Trajectory",
    "Turn",
    "UserError",
    "Waveform",
    "Workers",
    "evaluate",
    "export",
    "infer",
    "load_audio",
    "parse_reply",
    "score",
    "train",
]
