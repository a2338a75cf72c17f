"""Turns frames into the vision tower's patches and positions, as Qwen's processors do."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from omni_rl.core.errors import BadRowError
from omni_rl.core.files import read_json
from omni_rl.core.types import Floats, Media
from omni_rl.media.pictures import Pixels, load_image, video_frames
from omni_rl.models.options import ModelOptions

_MIN_FRAME_TOKENS = 128  # the processors enlarge a smaller video to this
_MAX_ASPECT = 200


class Patcher:
    """A token stands for `merge` x `merge` patches, each `depth` frames deep."""

    def __init__(self, folder: Path, config: Any, options: ModelOptions) -> None:
        self._patch, self._merge = int(config.patch_size), int(config.spatial_merge_size)
        self._depth = int(config.temporal_patch_size)
        self._side = self._patch * self._merge  # of a token, in pixels
        self._fps = options.video_fps
        self.seconds_per_step = self._depth / self._fps

        settings = _image_settings(folder)
        self._mean = torch.tensor(settings.get("image_mean", OPENAI_CLIP_MEAN)) * 255
        self._std = torch.tensor(settings.get("image_std", OPENAI_CLIP_STD)) * 255
        size, token = settings.get("size") or {}, self._side**2
        least = settings.get("min_pixels") or size.get("shortest_edge", 4 * token)
        most = settings.get("max_pixels") or size.get("longest_edge", 1280 * token)
        most = options.max_image_tokens * token if options.max_image_tokens else most
        frame = options.max_frame_tokens
        # (min, max) area in pixels, by kind of media. A sampler that does its own resizing needs
        # the same bounds. Upscaling rounds up, so the minimum is kept well under the maximum.
        self.areas = {
            "image": (min(least, most // 4), most),
            "video": (min(_MIN_FRAME_TOKENS * token, frame * token // 4), frame * token),
        }

    def frames(self, media: Media, max_seconds: float | None) -> Pixels:
        """[n, height, width, 3], resized. A video is padded to a multiple of `depth` frames."""
        if media.kind == "image":
            return np.stack(self._resized(media, [load_image(media)]))
        frames = self._resized(media, video_frames(media, self._fps, max_seconds))
        return np.stack(frames + frames[-1:] * (-len(frames) % self._depth))

    def grid(self, frames: Pixels) -> tuple[int, int, int]:
        """Patches along time, height and width."""
        count, height, width, _ = frames.shape
        return math.ceil(count / self._depth), height // self._patch, width // self._patch

    def places(self, frames: Pixels) -> Floats:
        """[3, tokens]: each token's step, row and column."""
        steps, height, width = self.grid(frames)
        shape = (steps, height // self._merge, width // self._merge)
        return np.indices(shape, dtype=np.float32).reshape(3, -1)

    def patches(self, frames: Pixels, device: torch.device) -> Tensor:
        """[patches, 3 * depth * patch * patch], the patches of one token together."""
        steps, height, width = self.grid(frames)
        merge, patch = self._merge, self._patch
        mean, std = self._mean.to(device), self._std.to(device)
        values = (torch.from_numpy(frames).to(device) - mean) / std
        values = values.expand(steps * self._depth, -1, -1, -1)  # an image fills one step
        rows, columns = (height // merge, merge, patch), (width // merge, merge, patch)
        values = values.reshape(steps, self._depth, *rows, *columns, 3)
        return values.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(steps * height * width, -1)

    def _resized(self, media: Media, frames: Iterable[Pixels]) -> list[Pixels]:
        resized: list[Pixels] = []
        for frame in frames:
            size = resized[0].shape[:2] if resized else self._fit(media, *frame.shape[:2])
            planes = torch.from_numpy(np.array(frame)).permute(2, 0, 1)[None]
            planes = F.interpolate(planes, size, mode="bicubic", antialias=True)
            resized.append(planes[0].permute(1, 2, 0).numpy())
        return resized

    def _fit(self, media: Media, *sides: int) -> tuple[int, ...]:
        """The nearest size in whole tokens whose area is within bounds."""
        if max(sides) > _MAX_ASPECT * min(sides):
            raise BadRowError(f"one side of {media} is over {_MAX_ASPECT} times the other.")
        (least, most), area = self.areas[media.kind], math.prod(sides)
        tokens = [round(side / self._side) for side in sides]
        if math.prod(tokens) * self._side**2 > most:
            tokens = [math.floor(side / math.sqrt(area / most) / self._side) for side in sides]
        elif math.prod(tokens) * self._side**2 < least:
            tokens = [math.ceil(side * math.sqrt(least / area) / self._side) for side in sides]
        return tuple(max(count, 1) * self._side for count in tokens)


def _image_settings(folder: Path) -> dict[str, Any]:
    if (file := folder / "preprocessor_config.json").is_file():
        return dict(read_json(file))
    return dict(read_json(folder / "processor_config.json").get("image_processor", {}))
