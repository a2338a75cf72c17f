"""Prompts and sampling parameters in the forms that vLLM takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import vllm
from vllm.sampling_params import RequestOutputKind

from omni_rl.core.errors import UserError
from omni_rl.core.types import SAMPLE_RATE, Floats, Media, Prompt, SamplingParams
from omni_rl.models.base import Model, Prepared
from omni_rl.models.families.omni import Omni, Qwen25Omni


def engine_prompt(model: Model, prompt: Prompt) -> Any:
    """vLLM expands the placeholders itself, so it gets one for each item."""
    items = [(span.media, model.prepare(span.media)) for span in prompt.spans]
    data: dict[str, Any] = defaultdict(list)
    for media, item in items:
        if item.waveform is not None:
            data["audio"].append((item.waveform, SAMPLE_RATE))
        if item.frames is not None:
            data[media.kind].append(item.frames[0] if media.kind == "image" else item.frames)
    settings: dict[str, Any] = {}
    if "image" in data or "video" in data:
        settings["do_resize"] = False  # the frames have their size already
    if "video" in data:
        _check_videos(model, items)
        settings["fps"] = model.options.video_fps
        settings["use_audio_in_video"] = any(_is_video_with_sound(item) for _, item in items)
    # vLLM accepts precomputed audio features only in a prompt without images or video.
    pads = isinstance(model, Qwen25Omni) or len(data.get("audio", ())) > 1
    if isinstance(model, Omni) and list(data) == ["audio"] and pads:
        data["audio"] = _features(model, [waveform for waveform, _ in data["audio"]])
    inputs = {"multi_modal_data": dict(data), "mm_processor_kwargs": settings}
    return {"prompt_token_ids": model.collapse(prompt), **{k: v for k, v in inputs.items() if v}}


def _features(model: Omni, waveforms: Sequence[Floats]) -> dict[str, Any]:
    """Mel features per clip, because vLLM's own padding is slow or wrong.

    It pads Qwen2.5-Omni's clips to 300 s, and Qwen3-Omni's to the longest, changing their ends.
    """
    mels = [model.mel(waveform) for waveform in waveforms]
    return {
        "input_audio_features": torch.cat(mels, dim=1).to(model.dtype),
        "audio_feature_lengths": torch.tensor([mel.shape[1] for mel in mels]),
        "feature_attention_mask": [torch.ones(mel.shape[1]) for mel in mels],
    }


def _is_video_with_sound(item: Prepared) -> bool:
    return item.frames is not None and item.waveform is not None


def _check_videos(model: Model, items: Sequence[tuple[Media, Prepared]]) -> None:
    """Refuse videos for which vLLM silently computes other positions than transformers does."""
    for media, item in items:
        cause = ""
        if (item.positions % 1).any():
            cause = f"it rounds the frames' times at model.video_fps={model.options.video_fps:g}"
        elif not _is_video_with_sound(item):
            continue
        elif isinstance(model, Qwen25Omni):
            cause = "it misplaces the sound of a video in Qwen2.5-Omni"
        elif not all(_is_video_with_sound(other) or each.kind == "image" for each, other in items):
            cause = "it cannot mix a video with sound and a clip or a silent video"
        elif item.positions[0, -1] < item.positions.max():
            cause = "it misplaces the text after a video that is this large and short"
        if cause:
            raise UserError(f"sampler=vllm cannot take {media}: {cause}. Use sampler=torch.")


def engine_params(model: Model, params: SamplingParams, room: int) -> vllm.SamplingParams:
    return vllm.SamplingParams(
        max_tokens=min(params.max_new_tokens, room),
        temperature=params.temperature,
        seed=params.seed % 2**63,
        logprobs=0,  # return only the sampled token's log-probability
        logit_bias=dict.fromkeys(model.banned_ids, -math.inf) or None,
        ignore_eos=True,
        stop_token_ids=list(model.stop_ids),
        top_p=params.top_p,
        top_k=params.top_k or 0,
        stop=list(params.stop),
        detokenize=bool(params.stop),
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
