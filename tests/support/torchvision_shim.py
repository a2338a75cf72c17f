"""Lets PyPI's torchvision, which is built for CUDA, import beside a CPU build of torch.

Its compiled operators do not load there, and importing it fails while describing two of them.
The stock Omni processors, our reference in tests, use only its Python image transforms.
The Makefile has a .pth file import this, so that subprocesses get it too.
"""

import sys


class DeclareMissingOperators:
    @staticmethod
    def find_spec(module, path=None, target=None):
        if module != "torchvision._meta_registrations":
            return
        import torch

        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        missing = [name for name in ("nms", "qnms") if not hasattr(torch.ops.torchvision, name)]
        for name in missing:
            torch.library.define(f"torchvision::{name}", schema)


sys.meta_path.insert(0, DeclareMissingOperators)
