"""Generating one batch: each prompt is encoded and prefilled once, whatever its group's size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from omni_rl.core.errors import OmniError
from omni_rl.core.sequences import bounded_batches
from omni_rl.core.types import Prompt, SamplingParams, Turn
from omni_rl.models.forward.decoding import DecodeLayout, Prefilled, PrefillLayout
from omni_rl.models.forward.head import log_distribution
from omni_rl.models.forward.network import Network
from omni_rl.models.forward.packing import PackedRow, make_row
from omni_rl.samplers.routes import RouteRecorder

_PREFILL_TOKENS = 4096  # per pass
_DROP_SHARE = 0.2  # finished sequences leave the cache once they are this share of it
_GPU_STEPS = 8  # tokens decoded between two host syncs


class Generation:
    """Call `step` while `live`. Tensors with N rows cover the sequences still in the cache."""

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        requests: Sequence[tuple[Prompt, SamplingParams]],
        version: int,
        with_routes: bool = False,
    ) -> None:
        self._network, self._requests, self._version = network, requests, version
        model, device = network.model, network.device
        self._routes = RouteRecorder(model.decoder_layers) if with_routes else None
        prompts = {prompt: None for prompt, _ in requests}
        numbers = {prompt: number for number, prompt in enumerate(prompts)}
        owners = [numbers[prompt] for prompt, _ in requests]
        longest = max(params.max_new_tokens for _, params in requests)
        kept, chunks = Prefilled(), bounded_batches(prompts, _PREFILL_TOKENS, model.prompt_size)
        states = torch.cat([self._prefill(chunk, kept) for chunk in chunks])
        self._layout = DecodeLayout(kept, owners)

        params = [params for _, params in requests]
        uniforms = np.stack([np.random.default_rng(each.seed).random(longest) for each in params])
        starts = [model.positions(prompt)[1] for prompt in prompts]
        self._states = states[owners]  # [N, width]
        self._uniforms = torch.from_numpy(uniforms).to(device)  # [N, longest]
        self._starts = torch.tensor([starts[owner] for owner in owners], device=device)
        self._temperatures = torch.tensor([p.temperature or 1.0 for p in params], device=device)
        self._greedy = torch.tensor([p.temperature == 0 for p in params], device=device)
        self._narrows = any(p.top_p < 1 or p.top_k for p in params)
        limits = [(p.top_p, p.top_k or math.inf) for p in params]
        self._limits = torch.tensor(limits, device=device)  # [N, 2]
        self._banned = torch.tensor(model.banned_ids, dtype=torch.long, device=device)
        self._tokens: Tensor | None = None  # [N], the latest
        self._length = 0
        self._rows = list(range(len(requests)))  # the request in each row
        self.live: dict[int, tuple[list[int], list[float]]] = {row: ([], []) for row in self._rows}

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Turn]]:
        """Decode a little further, and return the requests that this finished."""
        room = max(self._requests[index][1].max_new_tokens for index in self.live) - self._length
        count = min(room, _GPU_STEPS if self._states.is_cuda else 1)
        drawn = [self._next_tokens() for _ in range(count)]
        tokens, logprobs = (torch.stack(column, dim=1) for column in zip(*drawn, strict=True))
        if not logprobs.isfinite().all():
            raise OmniError("The model's logits are not finite: it has diverged. Lower optim.lr.")
        if self._routes:
            self._routes.collect(self._rows)
        finished = []
        for index, ids, values in zip(self._rows, tokens.tolist(), logprobs.tolist(), strict=True):
            if index in self.live and (turn := self._record(index, ids, values)):
                finished.append((index, turn))
        if 0 < len(self.live) <= (1 - _DROP_SHARE) * len(self._rows):
            self._drop_finished()
        return finished

    def _prefill(self, prompts: list[Prompt], kept: Prefilled) -> Tensor:
        """Prefill `prompts` into `kept`. Returns each one's last hidden state, [prompts, width]."""
        network, lengths = self._network, [len(prompt) for prompt in prompts]
        row = make_row(network.model, [(prompt, 0.0) for prompt in prompts], network.device)
        if self._routes:
            row = replace(row, routing=self._routes.prefill(prompts))
        states = network.hidden_states(row, PrefillLayout(lengths, network.device, kept))
        return states[torch.tensor([end - 1 for end in accumulate(lengths)], device=network.device)]

    def _next_tokens(self) -> tuple[Tensor, Tensor]:
        if self._tokens is not None:
            self._layout.advance()
            positions = (self._starts + (self._length - 1)).expand(3, -1)
            routing = self._routes.decode() if self._routes else None
            row = PackedRow(self._tokens, positions, routing=routing)
            self._states = self._network.hidden_states(row, self._layout)
        logits = self._network.module.get_output_embeddings()(self._states)
        everywhere = torch.ones_like(self._greedy)
        logprobs = log_distribution(logits, self._temperatures, self._banned, everywhere)
        if self._narrows:
            logprobs = top_k_top_p(logprobs, *self._limits.unbind(dim=1))
        self._tokens = draw_tokens(logprobs, self._uniforms[:, self._length], self._greedy)
        self._length += 1
        return self._tokens, logprobs.gather(1, self._tokens[:, None])[:, 0]

    def _record(self, index: int, new_ids: list[int], new_logprobs: list[float]) -> Turn | None:
        prompt, params = self._requests[index]
        ids, logprobs = self.live[index]
        for token, logprob in zip(new_ids, new_logprobs, strict=True):
            ids.append(token)
            logprobs.append(logprob)
            stopped = token in self._network.model.stop_ids
            if (
                stopped
                or len(ids) == params.max_new_tokens
                or self._hit_stop_text(ids, params.stop)
            ):
                del self.live[index]
                temperature = params.temperature or 1.0
                routes = self._routes.take(index, prompt, len(ids)) if self._routes else None
                sampled = tuple(ids), tuple(logprobs), temperature
                return Turn(prompt, *sampled, self._version, not stopped, routes)
        return None

    def _hit_stop_text(self, ids: Sequence[int], stops: Sequence[str]) -> bool:
        """Whether the latest tokens hold a stop text. A token has at least one of its bytes."""
        decode = self._network.model.chat.decode
        tails = ((stop, decode(ids[-len(stop.encode()) - 1 :])) for stop in stops)
        return any(stop in tail for stop, tail in tails)

    def _drop_finished(self) -> None:
        assert self._tokens is not None
        rows = [row for row, index in enumerate(self._rows) if index in self.live]
        self._layout.keep(rows)
        self._rows = [self._rows[row] for row in rows]
        keep = torch.tensor(rows, device=self._tokens.device)
        self._tokens, self._uniforms = self._tokens[keep], self._uniforms[keep]
        self._starts, self._temperatures = self._starts[keep], self._temperatures[keep]
        self._greedy, self._limits = self._greedy[keep], self._limits[keep]


def top_k_top_p(logprobs: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """`logprobs` [N, vocabulary] over each row's top k, and then over the top p of those."""
    ranked, order = logprobs.sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logprobs.shape[1], device=logprobs.device)
    ranked = ranked.masked_fill(ranks >= top_k[:, None], -math.inf)
    shares = ranked.softmax(dim=1)
    is_past = (shares.cumsum(dim=1) - shares >= top_p[:, None]) & (top_p[:, None] < 1)
    return logprobs.scatter(1, order, ranked.masked_fill(is_past, -math.inf)).log_softmax(dim=1)


def draw_tokens(logprobs: Tensor, uniforms: Tensor, greedy: Tensor) -> Tensor:
    """Sample [N] tokens from `logprobs` [N, vocabulary] by inverse CDF at `uniforms` [N]."""
    # Sum in fp64, so that rounding cannot select a token of probability 0.
    cumulative = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    # The clamp matters only for NaN, which the caller reports.
    drawn = drawn[:, 0].clamp(max=logprobs.shape[1] - 1)
    return torch.where(greedy, logprobs.argmax(dim=1), drawn)
