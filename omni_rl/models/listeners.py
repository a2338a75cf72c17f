"""Frozen speech models that transcribe clips for a reward, through stock transformers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omni_rl.core.errors import UserError
from omni_rl.core.files import read_optional
from omni_rl.core.fingerprint import fingerprint
from omni_rl.core.hub import locate
from omni_rl.core.types import SAMPLE_RATE, Floats
from omni_rl.models.base import quiet_transformers
from omni_rl.models.families.whisper_format import WhisperFormat
from omni_rl.models.options import METADATA_FILES, settings_fingerprint
from omni_rl.models.weights.tensor_files import TensorFiles, missing_shards

# Past their first convolutions, these mask padding exactly. Other CTC models hear clips singly.
_MASKS_PADDING = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
_SHORTEST = SAMPLE_RATE // 10  # samples; a shorter clip may not fill the convolutions


@dataclass(frozen=True)
class Heard:
    text: str | None  # None if the listener never came to an end, as when it loops
    frames: Floats | None = None  # [frames, vocabulary]: a CTC model's log-probabilities


class Listener(ABC):
    """Opening one reads its config and tokenizer. The weights wait for their first use."""

    network_class: Any
    max_seconds: float | None = None  # of a clip

    def __init__(self, name: str, option: str, folder: Path) -> None:
        """`name` is the value of `option`."""
        self._name, self._option, self._folder = name, option, folder
        self._module: Any = None
        with self._reading():
            # Not the processor, which may bring a language model that needs other libraries.
            self.config, self.extractor, self.tokenizer = (
                getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False)
                for kind in ("AutoConfig", "AutoFeatureExtractor", "AutoTokenizer")
            )

    @abstractmethod
    def language_code(self, language: str, stated: str) -> str:
        """Raises `ValueError` if it cannot write `language`. The user says it writes `stated`."""

    @abstractmethod
    def hear(self, clips: Sequence[Floats], languages: Sequence[str], device: str) -> list[Heard]:
        """One batch, with a code for each clip."""

    def memory(self) -> float:
        """Bytes of its weights, in fp32."""
        with self._reading(), torch.device("meta"):
            return 4.0 * self.network_class.from_config(self.config).num_parameters()

    @cached_property
    def fingerprint(self) -> str:
        """Its first use fetches the weights."""
        if (shards := missing_shards(self._folder)) and not Path(self._name).exists():
            locate(self._name, "model", shards, self._folder.name, self._option)
        files = TensorFiles(self._folder).fingerprint()
        return fingerprint(files, settings_fingerprint(self._folder))

    def unload(self) -> None:
        self._module = None

    def _loaded(self, device: str) -> Any:
        if self._module is None:
            self.fingerprint  # noqa: B018
            with self._reading():
                module, report = self.network_class.from_pretrained(
                    self._folder,
                    dtype=torch.float32,
                    use_safetensors=True,
                    output_loading_info=True,
                )
            # The mask's embedding is only for training, and many files leave it out.
            if missing := [n for n in report["missing_keys"] if "masked_spec_embed" not in n]:
                raise UserError(
                    f"{self._option}={self._name} has no weights for {min(missing)}. Give a model "
                    "that was trained to transcribe."
                )
            self._module = module.to(device)
        return self._module

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with quiet_transformers():
                yield
        except (OSError, ValueError, TypeError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{self._option}={self._name} cannot be opened: {cause}") from None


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

    def language_code(self, language: str, stated: str) -> str:
        if (code := _code(language)) != _code(stated):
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


def open_listener(name: str, option: str) -> Listener:
    """`name` is a Hub id or a folder, and the value of `option`."""
    folder = locate(name, "model", METADATA_FILES, option=option)
    config = read_optional(folder / "config.json")
    if config.get("model_type") == "whisper":
        return WhisperListener(name, option, folder)
    if any(each.endswith("ForCTC") for each in config.get("architectures") or ()):
        return CtcListener(name, option, folder)
    raise UserError(
        f"{option}={name} has no config.json of a Whisper, or of a model with a CTC head. Give one "
        "such as openai/whisper-base or facebook/wav2vec2-base-960h."
    )


def _code(language: str) -> str:
    """Equal for de, DE, de-AT and german."""
    name = language.strip().lower()
    return str(TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0])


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
