"""Starting vLLM's engine inside this process, as one rank of torch.distributed's default group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from vllm import EngineArgs, LLMEngine
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from omni_rl.core.errors import UserError
from omni_rl.models.base import Model
from omni_rl.samplers.vllm_options import VllmSamplerOptions

_CPU_CACHE_CONTEXTS = 4  # whole contexts in the KV cache; by default vLLM takes most of the memory


def start_engine(options: VllmSamplerOptions, model: Model, **arguments: Any) -> LLMEngine:
    if current_platform.device_type != model.device.type:
        raise UserError(
            f"The model runs on {model.device.type}, but the installed vLLM is built for "
            f"{current_platform.device_type or 'a device that is not here'}. Use sampler=torch."
        )
    model.files  # noqa: B018 (fetches the weights)
    context = min(options.context_length, model.context_length)
    arguments |= {
        "model": str(model.folder),
        "dtype": str(model.dtype).removeprefix("torch."),
        "max_model_len": context,
        "max_num_seqs": options.max_batch,
        "gpu_memory_utilization": options.memory_share,
        # Every rank runs the same scheduler on the same requests, so none needs a coordinator.
        "distributed_executor_backend": "external_launcher",
        "async_scheduling": False,
        # These two all-reduces must see their peers' GPUs.
        "disable_custom_all_reduce": True,
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        "tensor_parallel_size": options.tensor_parallel,
        "data_parallel_size": options.lanes,
        "enable_expert_parallel": options.expert_parallel > 1,
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",  # not the model's own top-k and repetition penalty
        "mm_processor_cache_gb": 1,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if model.placeholders:
        arguments["enable_mm_embeds"] = True  # for clips whose features are made here
    if model.device.type == "cpu":
        _prepare_cpu(options)
        tokens = max(context, options.max_batch, 4096)
        arguments |= {
            "enforce_eager": True,
            "kv_cache_memory_bytes": _CPU_CACHE_CONTEXTS * tokens * _token_bytes(model),
            # After part of a prompt vLLM rewinds the request's generator, which a CPU's cannot do.
            "enable_chunked_prefill": False,
            "max_num_batched_tokens": tokens,
        }
    try:
        engine_args = EngineArgs(**arguments | options.engine_args)
    except TypeError as error:
        raise UserError(f"sampler.engine_args does not suit vLLM: {error}") from None
    # Only in this context does vLLM size a step for the GPU. Otherwise it has 2048 tokens.
    engine = LLMEngine.from_engine_args(engine_args, UsageContext.LLM_CLASS)
    _unlink_shared_memory()
    return engine


def _prepare_cpu(options: VllmSamplerOptions) -> None:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    # A build without this collective also takes other ranks' experts for its own, in silence.
    if options.expert_parallel > 1 and "all_gatherv" not in vars(CpuCommunicator):
        raise UserError("vLLM has no expert parallelism on a CPU. Use sampler.expert_parallel=1.")
    # This leaves the collectives to gloo. The shared memory has one name in every engine here.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
    torch._dynamo.config.disable = True  # the sampler's small functions take 40 s to compile


def _unlink_shared_memory() -> None:
    """Once the ranks have mapped it. A rank that is killed would leave it behind."""
    dist.barrier(get_tp_group().cpu_group)
    queue = get_tp_group().mq_broadcaster
    if queue is not None and queue.buffer is not None and queue.buffer.is_creator:
        queue.buffer.shared_memory.unlink()


def _token_bytes(model: Model) -> int:
    text = model.text_config
    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return int(2 * text.num_hidden_layers * heads * width * model.dtype.itemsize)
