"""One process of the vLLM sampler."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.lora.request import LoRARequest

from omni_rl.backend import Request
from omni_rl.core.errors import OmniError, PromptTooLongError, UserError
from omni_rl.core.types import Turn
from omni_rl.models.base import Model
from omni_rl.models.weights.weight_names import file_views
from omni_rl.samplers.routes import turn_routes
from omni_rl.samplers.vllm_engine import start_engine
from omni_rl.samplers.vllm_inputs import engine_params, engine_prompt
from omni_rl.samplers.vllm_options import ROUTES_NEED_A_GPU, VllmSamplerOptions, reserved_rank
from omni_rl.samplers.vllm_weights import WeightUpdate

_STEPS = 8  # engine steps per `advance`; a count, since ranks would disagree on elapsed time


class VllmRank:
    """Every rank receives every request, and runs those of its own data-parallel group."""

    def __init__(self, options: VllmSamplerOptions, model: Model, sleeps: bool) -> None:
        self._model = model
        self._dp_size = options.data_parallel
        self._dp_rank, place = divmod(dist.get_rank(), options.tensor_parallel)
        self._reports = place == 0
        self._adapter = None
        arguments: dict[str, Any] = {}
        if options.adapter:
            self._adapter = LoRARequest("adapter", 1, str(options.adapter.resolve()))
            rank = reserved_rank(model, options.adapter)
            arguments = {"enable_lora": True, "max_lora_rank": rank}
        # vLLM cannot read files whose names it does not know, so it gets them as an update.
        is_renamed = any(model.served_name(name) != name for name in model.files)
        if loads_here := is_renamed and "load_format" not in options.engine_args:
            arguments["load_format"] = "dummy"
        on_gpu = model.device.type == "cuda"
        self._with_routes = options.reports_routes
        if self._with_routes:
            if not on_gpu:
                raise UserError(ROUTES_NEED_A_GPU)
            arguments["enable_return_routed_experts"] = True
        self._frees_memory = sleeps or not on_gpu  # on a CPU, sleeping needs no sleep mode
        self._engine = start_engine(
            options, model, enable_sleep_mode=sleeps and on_gpu, **arguments
        )
        if self._with_routes and not self._reports:
            # Only a group's first rank is given the experts, and the others' schedulers would
            # fail for want of them.
            self._engine.engine_core.engine_core.scheduler.aux_output_connector = None
        self._running: dict[int, tuple[Request, float]] = {}  # with the temperature in use
        self._version = 0
        self._update: WeightUpdate | None = None  # set from `begin_update` until it succeeds
        if loads_here:
            self._load_files()

    def advance(
        self, new: Sequence[Request], dropped: Sequence[int]
    ) -> Mapping[int, Turn | OmniError]:
        if self._update is not None:
            raise OmniError("The sampler's last weight update failed, so it cannot sample.")
        self._drop(dropped)
        results: dict[int, Turn | OmniError] = {}
        for request in new:
            if request.group % self._dp_size == self._dp_rank:
                try:
                    self._add(request)
                except OmniError as error:  # do not raise: the other groups would hang
                    results[request.id] = error
        for _ in range(_STEPS):
            if not self._engine.has_unfinished_requests():  # in any data-parallel group
                break
            for output in self._engine.step():
                if output.finished:
                    results[int(output.request_id)] = self._result(output)
        return results if self._reports else {}

    def begin_update(self, version: int) -> None:
        if self._adapter is not None:
            raise UserError("sampler.adapter is for eval. To train adapters, use learner.lora.")
        self._drop(list(self._running))
        if "weights" in self._engine.model_executor.sleeping_tags:
            self._engine.wake_up(["weights"])
        if self._update is not None:
            self._update.close()
        self._version = version
        self._update = WeightUpdate(self._engine, self._model, self._shapes)

    def take(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        assert self._update is not None
        self._update.take(tensors)

    def finish_update(self) -> None:
        assert self._update is not None
        self._update.finish()
        if not self._engine.reset_prefix_cache():
            raise OmniError("vLLM could not clear its prefix cache after the weight update.")
        self._engine.reset_mm_cache()
        self._engine.reset_encoder_cache()  # reset_mm_cache keeps the towers' outputs
        self._update = None
        if self._model.device.type == "cuda":
            torch.cuda.empty_cache()

    def sleep(self) -> None:
        self._drop(list(self._running))
        if self._frees_memory and not self._engine.is_sleeping():
            self._engine.sleep(level=1)  # the weights go to the CPU; the KV cache is discarded

    def wake(self) -> None:
        if self._engine.is_sleeping():
            self._engine.wake_up(sorted(self._engine.model_executor.sleeping_tags))

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        """The name and shape of every tensor that a learner publishes."""
        parameters = self._model.empty_module().named_parameters()
        views = (view for each in parameters for view in file_views(self._model, *each))
        return {name: tensor.shape for name, tensor in views}

    def _load_files(self) -> None:
        self.begin_update(0)
        for name in self._shapes:
            self.take([(name, self._model.files[name].to(self._model.device, self._model.dtype))])
        self.finish_update()

    def _drop(self, ids: Sequence[int]) -> None:
        if known := [str(id) for id in ids if self._running.pop(id, None)]:
            self._engine.abort_request(known)

    def _add(self, request: Request) -> None:
        length, context = len(request.prompt), self._engine.model_config.max_model_len
        if length >= context:
            raise PromptTooLongError(
                f"The conversation has {length} tokens, which leaves no room in the maximum "
                f"context length of {context} (sampler.context_length)."
            )
        prompt = engine_prompt(self._model, request.prompt)
        params = engine_params(self._model, request.params, context - length)
        self._engine.add_request(str(request.id), prompt, params, lora_request=self._adapter)
        # Read the temperature back: vLLM clamps a tiny one, and scores greedy replies at 1.
        self._running[request.id] = request, params.temperature or 1.0

    def _result(self, output: Any) -> Turn | OmniError:
        request, temperature = self._running.pop(int(output.request_id))
        prompt, reply = request.prompt, output.outputs[0]
        if tuple(output.prompt_token_ids) != prompt.ids:
            media = ", ".join(str(span.media) for span in prompt.spans)
            return OmniError(
                f"vLLM expanded a prompt ({media}) to {len(output.prompt_token_ids)} ids, which "
                f"are not the learner's {len(prompt)}. Use sampler=torch for this model or data."
            )
        ids = tuple(reply.token_ids)
        logprobs = tuple(each[id].logprob for each, id in zip(reply.logprobs, ids, strict=True))
        if not ids:
            return OmniError(f"vLLM gave no reply ({reply.finish_reason}).")
        if not all(map(math.isfinite, logprobs)):
            return OmniError("The model's logits are not finite: it has diverged. Lower optim.lr.")
        truncated = ids[-1] not in self._model.stop_ids
        turn = Turn(prompt, ids, logprobs, temperature, self._version, truncated)
        if not self._with_routes:
            return turn
        if reply.routed_experts is None:
            return OmniError("vLLM did not report its experts. Use learner.router_replay=false.")
        return replace(turn, routes=turn_routes(turn, reply.routed_experts))
