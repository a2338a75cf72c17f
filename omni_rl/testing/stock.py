"""The independent reference: transformers' own processor and forward pass, a sequence at a time."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from cachetools import LRUCache
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni_rl.core.types import SAMPLE_RATE, Example, Floats, Media, Message
from omni_rl.media.audio import load_audio
from omni_rl.media.pictures import load_image, sound_track, video_frames
from omni_rl.models.audio_lm import AudioLM
from omni_rl.models.base import Model, quiet_transformers
from omni_rl.models.weights.tensor_files import TensorFiles

# Qwen2.5's processor pads every clip to 300 s, so a suite would spend most of its time there.
_FEATURES = LRUCache[object, Any](32)
_BY_FRAME = ("input_features", "feature_attention_mask", "input_features_mask")


class Stock:
    """It takes only a folder, a class and options from `model`, and decoded media from omni_rl."""

    # What the names of each part's tensors contain.
    name_parts = {
        "audio": ".audio_tower.",
        "vision": ".visual.",
        "router": ".mlp.gate.",
        "decoder": "model.layers.",
        "mlp": "up_proj.weight",
    }

    def __init__(self, model: Model) -> None:
        self._options, self._prefix = model.options, model.name_prefix
        self._type = model.config.model_type.removesuffix("_thinker")
        with quiet_transformers():
            self.module = model.network_class.from_pretrained(model.folder, dtype=torch.float32)
            self.processor = transformers.AutoProcessor.from_pretrained(model.folder)
        self._folder = model.folder
        for name, parameter in self.module.named_parameters():
            # transformers builds a tower's positions as fixed. Loading its weights loses the mark.
            parameter.requires_grad_("embed_positions" not in name or "decoder." in name)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        text = self._apply_template(messages, tokenize=False)
        media = [item for message in messages for item in message.media]
        return list(self._process(text, media)["input_ids"][0].tolist())

    def distributions(self, example: Example) -> Tensor:
        """[targets, vocabulary] log-probabilities, with gradient."""
        sequence = example.prompt + example.continuation
        logits = self._logits(torch.tensor([sequence.ids]), [s.media for s in sequence.spans])
        logits = logits[0, len(example.prompt) - 1 : -1][torch.tensor(example.mask)]
        if example.temperature is not None:
            logits = (logits / example.temperature).index_fill(1, self._markers(), -torch.inf)
        return logits.log_softmax(dim=1)

    def logprobs(self, example: Example) -> Tensor:
        """[targets], with gradient."""
        targets = torch.tensor(example.continuation.ids)[torch.tensor(example.mask)]
        return self.distributions(example).gather(1, targets[:, None])[:, 0]

    def is_in(self, part: str, name: str) -> bool:
        """Whether the tensor `name` belongs to `part`, a key of `name_parts`."""
        return self.name_parts[part] in name

    def weights(self) -> dict[str, Tensor]:
        """Views of the parameters, by their names in the model's files."""
        return dict(self._named((n, p.detach()) for n, p in self.module.named_parameters()))

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """The gradient of `loss`, named as `weights` are. It is zero where there is none."""
        parameters = dict(self.module.named_parameters())
        gradients = {name: torch.zeros_like(p) for name, p in parameters.items()}
        names = [name for name, parameter in parameters.items() if parameter.requires_grad]
        found = torch.autograd.grad(loss, [parameters[n] for n in names], materialize_grads=True)
        gradients.update(zip(names, found, strict=True))
        return dict(self._named(gradients.items()))

    def _apply_template(self, messages: Sequence[Message], **settings: Any) -> Any:
        chat = []
        for each in messages:
            parts = [
                {"type": "text", "text": part} if isinstance(part, str) else self._media_part(part)
                for part in each.parts
            ]
            chat.append({"role": each.role, "content": parts if each.media else each.text})
        with quiet_transformers():
            return self.processor.apply_chat_template(chat, add_generation_prompt=True, **settings)

    def _media_part(self, media: Media) -> dict[str, Any]:
        return {"type": media.kind}

    def _logits(self, ids: Tensor, media: Sequence[Media]) -> Tensor:
        inputs = self._media_inputs(media)
        if hasattr(self.module, "rope_deltas"):
            self.module.rope_deltas = None  # left by the sequence before
        mask = torch.ones_like(ids)
        return self.module(input_ids=ids, attention_mask=mask, use_cache=False, **inputs).logits

    def _named(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            owner, _, leaf = (self._prefix + name).rpartition(".")
            if not owner.endswith(".experts"):
                yield self._prefix + name, tensor
                continue
            for expert, matrix in enumerate(tensor):
                if leaf == "down_proj":
                    yield f"{owner}.{expert}.down_proj.weight", matrix
                else:
                    yield f"{owner}.{expert}.gate_proj.weight", matrix[: len(matrix) // 2]
                    yield f"{owner}.{expert}.up_proj.weight", matrix[len(matrix) // 2 :]

    def _markers(self) -> Tensor:
        names = ("audio", "image", "video", "audio_bos", "audio_eos", "vision_bos", "vision_eos")
        tokenizer = getattr(self.processor, "tokenizer", None)
        ids = [getattr(tokenizer, f"{name}_token_id") for name in names] if tokenizer else []
        return torch.tensor(ids, dtype=torch.long)

    def _media_inputs(self, media: Sequence[Media]) -> dict[str, Any]:
        # Item by item: in one call, Qwen3's processor lets a clip's neighbours change its mel.
        features = [self._features(item) for item in media]
        inputs: dict[str, Any] = {}
        for name in {name for each in features for name in each} - {"input_ids", "attention_mask"}:
            values = [each[name] for each in features if name in each]
            if name in _BY_FRAME:  # [windows, ..., frames]
                frames_first = [window.movedim(-1, 0) for value in values for window in value]
                inputs[name] = pad_sequence(frames_first, batch_first=True).movedim(1, -1)
            else:
                inputs[name] = torch.cat(values)
        if any(item.kind == "video" for item in media):
            inputs["use_audio_in_video"] = any(self._track(item) for item in media)
        return inputs

    def _features(self, media: Media) -> Any:
        key = (self._folder, self._options.video_fps, media)
        if key not in _FEATURES:
            _FEATURES[key] = self._process_alone(media)
        return _FEATURES[key]

    def _process_alone(self, media: Media) -> Any:
        tower = "audio" if media.kind == "audio" else "vision"
        names = (f"{tower}_bos_token", f"{media.kind}_token", f"{tower}_eos_token")
        return self._process("".join(getattr(self.processor, name) for name in names), [media])

    def _process(self, text: str, media: Sequence[Media]) -> Any:
        if not media:
            return self.processor(text=text, return_tensors="pt")
        fps = self._options.video_fps
        sounds = [item if item.kind == "audio" else self._track(item) for item in media]
        videos = [np.stack(list(video_frames(v, fps))) for v in media if v.kind == "video"]
        with_sound = any(self._track(item) for item in media)
        with quiet_transformers():
            return self.processor(
                text=text,
                audio=[self._waveform(sound) for sound in sounds if sound] or None,
                images=[load_image(item) for item in media if item.kind == "image"] or None,
                videos=videos or None,
                return_tensors="pt",
                **({"fps": fps, "use_audio_in_video": with_sound} if videos else {}),
            )

    @staticmethod
    def _track(media: Media) -> Media | None:
        return sound_track(media) if media.sound else None

    def _waveform(self, media: Media) -> Floats:
        samples = load_audio(media)
        if self._type != "qwen3_omni_moe":
            return samples
        # Every consumer of Qwen3 audio gets whole 10 ms frames, and at least one second.
        return np.pad(samples, (0, max(-len(samples) % 160, 16000 - len(samples))))


class StockWhisper(Stock):
    """At the model's own window, which is the only one that transformers takes."""

    name_parts = {"audio": "model.encoder.", "decoder": "decoder.layers.", "mlp": "fc1.weight"}

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """What `generate` starts from, when it is given the options' language and task."""
        (clip,) = (item for message in messages for item in message.media)
        choices = {name: getattr(self._options, name, None) for name in ("language", "task")}
        with quiet_transformers():
            output = self.module.generate(
                self._features(clip), max_new_tokens=1, return_dict_in_generate=True, **choices
            )
        return list(output["sequences"][0, :-1].tolist())

    def _logits(self, ids: Tensor, media: Sequence[Media]) -> Tensor:
        (clip,) = media
        return self.module(self._features(clip), decoder_input_ids=ids, use_cache=False).logits

    def _markers(self) -> Tensor:
        settings = self.module.generation_config
        controls = range(settings.eos_token_id + 1, self.module.config.vocab_size)
        return torch.tensor([*settings.suppress_tokens, *controls])

    def _process_alone(self, media: Media) -> Any:
        inputs = self.processor(load_audio(media), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return inputs["input_features"]


class StockAudioLM(Stock):
    """For any model whose processor takes a chat template's text and its clips."""

    name_parts = {"audio": "audio_tower.", "decoder": "model.layers.", "mlp": "up_proj.weight"}

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._file_names = {_unwrapped(name): name for name in TensorFiles(model.folder)}

    def inputs(self, messages: Sequence[Message]) -> dict[str, Tensor]:
        """The arguments of the forward pass, from the processor alone."""
        inputs = self._apply_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return dict(inputs)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return list(self.inputs(messages)["input_ids"][0].tolist())

    def is_in(self, part: str, name: str) -> bool:
        return super().is_in(part, name) or (part == "audio" and "projector." in name)

    def _media_part(self, media: Media) -> dict[str, Any]:
        return {"type": "audio", "audio": load_audio(media)}

    def _named(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return ((self._file_names[_unwrapped(name)], tensor) for name, tensor in tensors)

    def _markers(self) -> Tensor:
        marker = re.compile(r"[<\[].*(audio|sound).*[>\]]|<\|pad\|>", re.IGNORECASE)
        vocabulary = self.processor.tokenizer.get_added_vocab()
        return torch.tensor([id for token, id in vocabulary.items() if marker.fullmatch(token)])

    def _process_alone(self, media: Media) -> Any:
        return self.inputs([Message("user", (media,))])


class StockQwen3Asr(StockAudioLM):
    def inputs(self, messages: Sequence[Message], language: str = "en") -> dict[str, Tensor]:
        (clip,) = (load_audio(item) for message in messages for item in message.media)
        context = next((each.text for each in messages if each.role == "system"), None)
        with quiet_transformers():
            return dict(self.processor.apply_transcription_request(clip, language, context))


class StockVoxtral(StockAudioLM):
    def _media_part(self, media: Media) -> dict[str, Any]:
        file = io.BytesIO()
        soundfile.write(file, load_audio(media), SAMPLE_RATE, "FLOAT", format="WAV")
        return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}

    def _markers(self) -> Tensor:
        tokenizer = self.processor.tokenizer
        return torch.tensor(tokenizer.convert_tokens_to_ids(["[AUDIO]", "[BEGIN_AUDIO]"]))


def stock_of(model: Model) -> Stock:
    """The reference for the family of `model`."""
    special = {"whisper": StockWhisper, "qwen3_asr": StockQwen3Asr, "voxtral": StockVoxtral}
    usual = StockAudioLM if isinstance(model, AudioLM) else Stock
    return special.get(model.config.model_type, usual)(model)


def _unwrapped(name: str) -> str:
    """Without the outer modules, whose names differ between memory and files."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)
