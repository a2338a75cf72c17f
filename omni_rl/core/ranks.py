"""A sampler as a cluster drives it: processes that are all given the same calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from omni_rl.core.errors import OmniError
from omni_rl.core.types import Prompt, SamplingParams, Turn

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Prompt
    params: SamplingParams
    group: int  # consecutive within a replica, and shared by requests that should share work


class SamplerRank(Protocol):
    """One process of a replica, which is one copy of the model.

    torch.distributed's default group holds the replica's ranks, and every method is collective.
    """

    def advance(
        self, new: Sequence[Request], dropped: Sequence[int]
    ) -> Mapping[int, Turn | OmniError]:
        """Generate for a moment. Each request that ends is returned, by one rank at least."""

    def begin_update(self, version: int) -> None:
        """Drop every request and get ready for weights. A sleeping rank wakes its weights only."""

    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Some whole tensors, named as in the base model's files. The rank may keep them."""

    def finish_update(self) -> None:
        """Fail unless every tensor came, and forget all that the older weights computed."""

    def sleep(self) -> None:
        """Drop every request and give up accelerator memory, but keep the weights somewhere."""

    def wake(self) -> None: ...
