"""The thinkers of Qwen2.5-Omni and Qwen3-Omni MoE."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from omni_rl.core.errors import BadRowError, UserError
from omni_rl.core.options import ModelOptions
from omni_rl.core.types import SAMPLE_RATE, Floats, Media
from omni_rl.media.audio import load_audio
from omni_rl.models.base import Encoded, Model, Prepared

HOP = 160  # samples per mel frame


class Omni(Model):
    name_prefix = "thinker."

    def __init__(self, options: ModelOptions, folder: Path) -> None:
        super().__init__(options, folder)
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"model.path={options.path} is quantized. Use the original weights.")
        if (
            not (folder / "preprocessor_config.json").is_file()
            and not (folder / "processor_config.json").is_file()
        ):
            raise UserError(f"{folder} lacks preprocessor_config.json. Copy the base model's.")
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
        thinker = self.network_config
        self.placeholders = {
            "audio": thinker.audio_token_id,
            "image": thinker.image_token_id,
            "video": thinker.video_token_id,
        }
        brackets = [
            getattr(thinker, f"{tower}_{side}_token_id")
            for tower in ("audio", "vision")
            for side in ("start", "end")
        ]
        self.banned_ids = tuple(sorted([*self.placeholders.values(), *brackets]))

    @abstractmethod
    def pad_waveform(self, waveform: Floats) -> Floats:
        """The waveform that every consumer gets."""

    @abstractmethod
    def audio_tokens(self, samples: int) -> int:
        """Placeholders for a padded waveform."""

    @abstractmethod
    def mel(self, waveform: Floats) -> Tensor:
        """[bins, frames], equal to the stock processor's for this clip alone."""

    @property
    def network_config(self) -> Any:
        return self.config.thinker_config

    def decoder(self, module: Any) -> nn.Module:
        return module.model

    def parts(self, module: Any) -> Mapping[str, Sequence[nn.Module]]:
        return {**super().parts(module), "audio": [module.audio_tower], "vision": [module.visual]}

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, None]

    def decode_media(self, media: Media, max_seconds: float | None) -> Prepared:
        if media.kind != "audio":
            return super().decode_media(media, max_seconds)
        waveform = self.pad_waveform(load_audio(media, max_seconds))
        count = self.audio_tokens(len(waveform))
        if count == 0:
            seconds = len(waveform) / SAMPLE_RATE
            raise BadRowError(f"{media} lasts {seconds:.3f} s, too short to give one audio token.")
        positions = np.tile(np.arange(count, dtype=np.float32), (3, 1))
        return Prepared((self.placeholders["audio"],) * count, positions, count, waveform)

    def encode_media(self, module: Any, media: Sequence[Media]) -> list[Encoded]:
        clips = [self.prepare(item) for item in media]
        mels = [self._cached_mel(clip) for clip in clips]
        tower = module.audio_tower
        device = next(tower.parameters()).device
        frames = torch.tensor([mel.shape[1] for mel in mels], device=device)
        states = tower(torch.cat(mels, dim=1).to(device), feature_lens=frames).last_hidden_state
        pieces = states.split([len(clip.ids) for clip in clips])
        return [Encoded(torch.arange(len(piece)), piece) for piece in pieces]

    def _cached_mel(self, clip: Prepared) -> Tensor:
        if clip.mel is None:
            assert clip.waveform is not None
            clip.mel = self.mel(clip.waveform)
        return clip.mel

    def _extract(self, waveform: Floats) -> Tensor:
        features = self.extractor(
            waveform,
            sampling_rate=SAMPLE_RATE,
            padding=False,
            truncation=False,
            return_attention_mask=False,
        )
        return torch.as_tensor(np.asarray(features["input_features"][0]))


class Qwen25Omni(Omni):
    @property
    def network_class(self) -> Any:
        return transformers.Qwen2_5OmniThinkerForConditionalGeneration

    def pad_waveform(self, waveform: Floats) -> Floats:
        if len(waveform) > self.extractor.n_samples:
            raise BadRowError(
                f"its clip lasts {len(waveform) / SAMPLE_RATE:.1f} s, and this model hears at "
                f"most {self.extractor.chunk_length} s."
            )
        return waveform

    def audio_tokens(self, samples: int) -> int:
        return (math.ceil(samples / HOP) + 1) // 4

    def mel(self, waveform: Floats) -> Tensor:
        # The processor pads with zeros to 300 s. Only half a window of them reaches a kept frame.
        samples = len(waveform)
        reach = math.ceil((samples + self.extractor.n_fft // 2) / HOP) * HOP
        padded = np.pad(waveform, (0, min(reach, self.extractor.n_samples) - samples))
        return self._extract(padded)[:, : math.ceil(samples / HOP)]


class Qwen3Omni(Omni):
    @property
    def network_class(self) -> Any:
        return transformers.Qwen3OmniMoeThinkerForConditionalGeneration

    @property
    def _chunk_frames(self) -> int:
        return int(2 * self.network_config.audio_config.n_window)

    def pad_waveform(self, waveform: Floats) -> Floats:
        # Below one chunk (1 s) an encoding depends on the other clips in the call,
        # and vLLM pads to whole frames.
        frames = max(math.ceil(len(waveform) / HOP), self._chunk_frames)
        return np.pad(waveform, (0, frames * HOP - len(waveform)))

    def audio_tokens(self, samples: int) -> int:
        # Three convolutions of stride 2 run on each chunk apart.
        chunks, rest = divmod(samples // HOP, self._chunk_frames)
        return chunks * math.ceil(self._chunk_frames / 8) + math.ceil(rest / 8)

    def mel(self, waveform: Floats) -> Tensor:
        return self._extract(waveform)
