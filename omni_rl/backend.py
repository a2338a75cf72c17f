"""What a learner, a sampler and a cluster plugin subclass. Importing this imports no torch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
)

from omni_rl.core.errors import OmniError, UserError
from omni_rl.core.options import LoraOptions, OptimOptions, Options, PluginOptions
from omni_rl.core.protocols import ChatSampler, Learner, Sampler, Workers
from omni_rl.core.types import Prompt, SamplingParams, Turn
from omni_rl.models.options import ModelSize

if TYPE_CHECKING:
    from torch import Tensor

    from omni_rl.models.base import Model
    from omni_rl.models.forward.network import Network


@dataclass(frozen=True)
class LearnerSetup:
    """What every learner is built from."""

    model: Model
    optim: OptimOptions
    needs_reference: bool
    seed: int
    beside_sampler: bool = False  # it trains while the sampler runs on older weights


# Keys of a learner's memory estimate, for what it holds only during an update.
ACTIVATIONS = "activations"  # it depends on the data, so no run is refused by it
GRADIENTS = "gradients"
GATHERED = "gathered layers"


class LearnerOptions(PluginOptions):
    micro_batch_tokens: PositiveInt = 4096
    """Tokens per forward pass. A soft budget: a larger group is split, a pair never."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass to save memory."""
    lora: LoraOptions = LoraOptions()

    free_on_resume = frozenset({"micro_batch_tokens", "activation_checkpointing"})

    @property
    def needs_routes(self) -> bool:
        """Whether the sampler must say which experts it used, in `Turn.routes`."""
        return False

    @property
    def tensor_shards(self) -> int:
        """Ranks that a tensor-parallel weight is joined from."""
        return 1

    def check_layout(self, model: Model, ranks: int) -> None:
        """Raise `UserError` if `ranks` processes cannot train `model`. Reads no weights."""

    def memory(self, size: ModelSize, ranks: int, reference: bool) -> Mapping[str, float]:
        """Estimated bytes on each rank's device, by what they hold. Empty if unknown."""
        return {}

    @abstractmethod
    def build(self, setup: LearnerSetup) -> Learner: ...

    @abstractmethod
    def read_checkpoint(self, folder: Path, model: Model) -> Mapping[str, Tensor]:
        """The trained tensors that `Learner.save` wrote, read lazily on one CPU.

        They are named as in the base model's files. An adapter of `X.weight` is the two tensors
        `X.lora_A.weight` and `X.lora_B.weight`. What is absent is as in the base model.
        """


class ReplayingLearnerOptions(LearnerOptions):
    """For a learner whose policy follows `Example.routes`."""

    router_replay: bool = False
    """Send each token to the experts that the sampler sent it to. For Qwen3-Omni."""

    @property
    def needs_routes(self) -> bool:
        return self.router_replay

    def check_layout(self, model: Model, ranks: int) -> None:
        if self.router_replay and not model.replays_routes:
            raise UserError(
                "learner.router_replay=true is for Qwen3-Omni's mixture of experts, and "
                f"{model.options.path or 'this model'} is a {model.config.model_type}. "
                "Use learner.router_replay=false."
            )


class SamplerOptions(PluginOptions):
    max_new_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 1024
    """A longer reply is cut off, marked truncated, and scored as it stands."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature of training rollouts and of `eval`. Validation is greedy."""

    @property
    def adapter_folder(self) -> Path | None:
        """An adapter that it applies on top of the model."""
        return None

    @property
    def device_share(self) -> float:
        """The share of a GPU that it fills with weights and a cache; 0 if it takes no more."""
        return 0.0


class LocalSamplerOptions(SamplerOptions):
    """A sampler that holds the weights, and takes and returns token ids."""

    @property
    def context_limit(self) -> int | None:
        """Tokens of a prompt and its reply together, if the sampler has a limit of its own."""
        return None

    def for_training(self) -> Self:
        """The options for a sampler that is given the learner's weights before it samples."""
        return self

    def with_routes(self) -> Self:
        """The options for a sampler that fills `Turn.routes`. Raises `UserError` if it cannot."""
        raise UserError(
            f"sampler={self.plugin} does not report its experts, which learner.router_replay "
            "needs. Use sampler=torch, or learner.router_replay=false."
        )

    def check_layout(self, model: Model, ranks: int) -> None:
        """Raise `UserError` if `ranks` devices cannot sample from `model`. Reads no weights."""

    def memory(self, size: ModelSize, ranks: int) -> Mapping[str, float]:
        """Estimated bytes that each device needs at least, by what they hold. Empty if unknown."""
        return {}

    @abstractmethod
    def build(self, model: Model, shared: Network | None = None) -> Sampler:
        """`shared` is the network of a learner in this process, which may be used in place."""


class RoutedSamplerOptions(LocalSamplerOptions):
    """A sampler that can report its experts."""

    _reports_routes: bool = False  # not a key: `learner.router_replay` decides it

    @property
    def reports_routes(self) -> bool:
        return self._reports_routes

    def with_routes(self) -> Self:
        options = self.model_copy()
        options._reports_routes = True
        return options


class RankedSamplerOptions(LocalSamplerOptions):
    """A sampler that needs processes of its own, which the cluster starts."""

    @property
    def replica_ranks(self) -> int:
        """Processes that hold one copy of the model between them."""
        return 1

    @abstractmethod
    def build_rank(self, model: Model, sleeps: bool) -> SamplerRank:
        """Called in each process. `sleeps` says that a learner takes turns on its device."""

    def build(self, model: Model, shared: Network | None = None) -> Sampler:
        raise TypeError(f"{type(self).__name__} is started by `ClusterOptions.build_sampler`.")


class ServedSamplerOptions(SamplerOptions):
    """A sampler that asks a server, for evaluation only."""

    model: str | None = None
    """The model's name on the server. By default `model.path`, or else the server's only one."""

    @abstractmethod
    def build(self) -> ChatSampler: ...


_Stop = Annotated[str, StringConstraints(min_length=1)]


class DecodingOptions(Options):
    """The keys that narrow or end sampling, which the built-in samplers share."""

    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that together have this probability. Not for training."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. Not for training."""
    stop: tuple[_Stop, ...] | _Stop = ()
    """A text, or a list of them, that ends a reply. It stays in the reply."""

    @field_validator("stop")
    @classmethod
    def _listed(cls, stop: Any) -> tuple[str, ...]:
        return (stop,) if isinstance(stop, str) else stop

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


def sampling_params(sampler: SamplerOptions, seed: int) -> SamplingParams:
    if not isinstance(sampler, DecodingOptions):
        return SamplingParams(sampler.max_new_tokens, sampler.temperature, seed)
    narrowing = sampler.top_p, sampler.top_k, tuple(sampler.stop)
    return SamplingParams(sampler.max_new_tokens, sampler.temperature, seed, *narrowing)


class ClusterOptions(PluginOptions):
    nodes: PositiveInt = 1
    """Machines."""
    workers_per_node: PositiveInt = 1
    """One per GPU; processes on a CPU."""

    training_layout = frozenset({"nodes", "workers_per_node"})

    @property
    def learner_ranks(self) -> int:
        return self.nodes * self.workers_per_node

    @property
    def sampler_ranks(self) -> int:
        return self.nodes * self.workers_per_node

    @property
    def is_remote(self) -> bool:
        """Whether the workers run on machines that this process cannot inspect."""
        return False

    @property
    def shares_devices(self) -> bool:
        """Whether the sampler is on the learner's devices."""
        return True

    @property
    def bucket_bytes(self) -> int:
        """Of the weights that are on their way to the sampler at once."""
        return 512 << 20

    def can_overlap(self, sampler: LocalSamplerOptions) -> bool:
        """Whether `sampler` can run while another thread trains, as `algo.lag` needs."""
        return False

    @abstractmethod
    def build(
        self, learner: LearnerOptions, sampler: LocalSamplerOptions, setup: LearnerSetup
    ) -> Workers:
        """Start the workers of a training run."""

    @abstractmethod
    def build_sampler(self, sampler: LocalSamplerOptions, model: Model) -> Sampler:
        """Start a sampler alone, for evaluation."""


class WatchedClusterOptions(ClusterOptions):
    call_timeout: PositiveFloat = 1800.0
    """Seconds that a worker process may take over one call, such as loading, an update or a save.
    A rank that takes longer counts as stuck, and ends the run."""

    free_on_resume = frozenset({"call_timeout"})


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Prompt
    params: SamplingParams
    group: int  # requests with one prompt have one number, counted within each replica


class SamplerRank(Protocol):
    """One process of a replica, which is one copy of the model.

    torch.distributed's default group holds the replica's ranks, and every method is collective.
    """

    def advance(
        self, new: Sequence[Request], dropped: Sequence[int]
    ) -> Mapping[int, Turn | OmniError]:
        """Run a few decoding steps. Each finished request is returned by at least one rank."""

    def begin_update(self, version: int) -> None:
        """Drop every request and get ready for weights. A sleeping rank wakes its weights only."""

    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Load some unsharded tensors, named as in the model files. The rank may keep them."""

    def finish_update(self) -> None:
        """Fail unless every tensor came, and drop the caches made with older weights."""

    def sleep(self) -> None:
        """Drop every request and free accelerator memory. The weights must survive."""

    def wake(self) -> None: ...
