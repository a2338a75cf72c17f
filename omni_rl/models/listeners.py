"""Frozen speech models that transcribe clips for a reward, through stock transformers."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni_rl.core.errors import UserError
from omni_rl.core.files import read_optional
from omni_rl.core.hub import locate
from omni_rl.core.languages import match_language
from omni_rl.core.types import SAMPLE_RATE, Floats
from omni_rl.models.base import quiet_transformers
from omni_rl.models.families.whisper_format import WhisperFormat
from omni_rl.models.frozen import FrozenModel
from omni_rl.models.options import METADATA_FILES, AutoModelOptions, model_folder

# Past their first convolutions, these mask padding exactly. Other CTC models hear clips singly.
_MASKS_PADDING = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
_SHORTEST = SAMPLE_RATE // 10  # samples; a shorter clip may not fill the convolutions


@dataclass(frozen=True)
class Heard:
    text: str | None  # None if the listener never came to an end, as when it loops
    frames: Floats | None = None  # [frames, vocabulary]: a CTC model's log-probabilities


class Listener(FrozenModel, ABC):
    purpose = "transcribe"
    max_seconds: float | None = None  # of a clip

    def __init__(self, name: str, option: str, folder: Path) -> None:
        super().__init__(name, option, folder)
        # Not the processor, which may bring a language model that needs other libraries.
        self.extractor = self._read(transformers.AutoFeatureExtractor)

    @abstractmethod
    def language_code(self, language: str, stated: str) -> str:
        """Raises `ValueError` if it cannot write `language`. The user says it writes `stated`."""

    @abstractmethod
    def hear(self, clips: Sequence[Floats], languages: Sequence[str], device: str) -> list[Heard]:
        """One batch, with a code for each clip."""


class WhisperListener(Listener):
    network_class = transformers.AutoModelForSpeechSeq2Seq

    def __init__(self, name: str, option: str, folder: Path) -> None:
        super().__init__(name, option, folder)
        self._format = WhisperFormat(folder, self.config, None, "transcribe")
        self.max_seconds = self.extractor.chunk_length

    def language_code(self, language: str, stated: str) -> str:
        return self._format.code(language)

    @torch.inference_mode()
    def hear(self, clips: Sequence[Floats], languages: Sequence[str], device: str) -> list[Heard]:
        module = self._loaded(device)
        mels = self.extractor(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        settings = self._format.generation_config(())
        module.generation_config = transformers.GenerationConfig(**settings)
        with quiet_transformers():
            output = module.generate(
                mels.input_features.to(device),
                language=list(languages) if settings["is_multilingual"] else None,
                return_dict_in_generate=True,
            )
        end = self._format.end_of_turn
        return [
            Heard(self._format.decode(ids).strip() if end in ids else None)
            for ids in output.sequences.tolist()
        ]


class CtcListener(Listener):
    network_class = transformers.AutoModelForCTC

    def __init__(self, name: str, option: str, folder: Path) -> None:
        super().__init__(name, option, folder)
        # oneDNN would keep 1,024 kernels, some for each clip's length, which fragment the heap.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")

    def language_code(self, language: str, stated: str) -> str:
        if (code := match_language(language, [stated.lower()])) is None:
            key = self._option.replace(".path", ".language")
            raise ValueError(
                f"{key}={stated} is the one language that this CTC model writes. Give a listener "
                f"for {language}, and {key}={language}."
            )
        return code

    @torch.inference_mode()
    def hear(self, clips: Sequence[Floats], languages: Sequence[str], device: str) -> list[Heard]:
        module, extract = self._loaded(device), self.extractor
        filled = (np.pad(clip, (0, max(0, _SHORTEST - len(clip)))) for clip in clips)
        inputs = [extract(c, sampling_rate=SAMPLE_RATE, return_tensors="pt") for c in filled]
        has_adapter = getattr(self.config, "add_adapter", False)
        if len(clips) > 1 and self.config.model_type in _MASKS_PADDING and not has_adapter:
            logits = _batch_logits(module, [each.input_values[0].to(device) for each in inputs])
        else:
            logits = [module(**each.to(device)).logits[0] for each in inputs]
        decode = self.tokenizer.decode
        return [
            Heard(decode(each.argmax(-1).tolist()), each.log_softmax(-1).cpu().numpy())
            for each in logits
        ]

    def log_likelihood(self, frames: Floats, text: str) -> float:
        """Of lower-case `text`, over all alignments. -inf if it is too long for the frames."""
        text = text.upper() if self._writes_capitals else text
        ids = torch.tensor(
            self.tokenizer(text, add_special_tokens=False).input_ids, dtype=torch.long
        )
        blank, scores = self.config.pad_token_id, torch.from_numpy(frames)
        lengths = torch.tensor(len(frames)), torch.tensor(len(ids))
        return -F.ctc_loss(scores, ids, *lengths, blank, reduction="sum").item()

    @cached_property
    def _writes_capitals(self) -> bool:
        letters = [each for each in self.tokenizer.get_vocab() if len(each) == 1]
        return sum(map(str.isupper, letters)) > sum(map(str.islower, letters))


def open_listener(name: str, option: str, revision: str | None = None) -> Listener:
    """`name` is a Hub id or a folder, and the value of `option`."""
    locate(name, "model", METADATA_FILES, revision, option)  # its errors name `option`
    folder = model_folder(AutoModelOptions(path=name, revision=revision))
    config = read_optional(folder / "config.json")
    if config.get("model_type") == "whisper":
        return WhisperListener(name, option, folder)
    if any(each.endswith("ForCTC") for each in config.get("architectures") or ()):
        return CtcListener(name, option, folder)
    raise UserError(
        f"{option}={name} has no config.json of a Whisper, or of a model with a CTC head. Give one "
        "such as openai/whisper-base or facebook/wav2vec2-base-960h."
    )


def _batch_logits(module: Any, clips: Sequence[Tensor]) -> list[Tensor]:
    """The convolutions take each clip alone, since a group norm there would count the padding."""
    front = module.base_model.feature_extractor
    features = [front(clip[None])[0].T for clip in clips]  # [frames, width]
    mask = pad_sequence([torch.ones_like(c, dtype=torch.long) for c in clips], batch_first=True)
    front.forward = lambda _: pad_sequence(features, batch_first=True).mT
    try:
        logits = module(pad_sequence(list(clips), batch_first=True), attention_mask=mask).logits
    finally:
        del front.forward
    return [row[: len(own)] for row, own in zip(logits, features, strict=True)]
