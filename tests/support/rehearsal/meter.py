"""Watches every operation on the meta device, and answers those that need values.

Meta tensors have no values, but shapes depend on some: the lengths of clips, and the choice of
experts. So a small tensor that came from the host has a twin on the CPU, and an operation whose
inputs all have twins is repeated on them. Other values that reach the host are placeholders.
"""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")

_BLOCK = 512  # bytes; CUDA's allocator rounds each tensor up to this
_MOST_INTEGERS, _MOST_FLOATS = 1 << 22, 1 << 10  # in a tensor that gets a twin
_MOST_EXPERTS = 256
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# CUDA accepts tensors of both devices in these.
_CROSSING = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_"}
# The host waits for these, to learn the size of the result.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "repeat_interleave", "unique_consecutive"}
_NOT_REPEATED = {"histc"}  # the CPU has no kernel for integers, and no shape depends on it
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


@dataclass
class Reading:
    peak: int = 0  # bytes
    operations: int = 0  # that launch a kernel
    waits: Counter = field(default_factory=Counter)  # of the host for the device, by caller
    copied_out: int = 0  # bytes
    host_allocations: int = 0  # of raw bytes, as offloading makes them


class Meter(TorchDispatchMode):
    current = None

    def __init__(self):
        super().__init__()
        Meter.current = self
        self.held = 0  # bytes
        self.mixed = Counter()  # operations that CUDA would refuse, by caller
        self.reading = Reading()
        self._sizes, self._twins = {}, {}  # by the id of a storage
        self._random = torch.Generator().manual_seed(0)

    def measure(self, action, *args):
        self.reading = reading = Reading(peak=self.held)
        action(*args)
        self.reading = Reading()
        return reading

    def count(self, storage):
        key, size = id(storage), -(-storage.nbytes() // _BLOCK) * _BLOCK
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.held += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.reading.peak = max(self.reading.peak, self.held)

    def _forget(self, key):
        self.held -= self._sizes.pop(key)
        self._twins.pop(key, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # it comes back with the local tensors
        # In inference mode, an operator such as `item` or `reshape` arrives before it is split up.
        if torch.is_inference_mode_enabled() and operator.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        # DTensor works out shapes on fake tensors of the whole size, which take no memory.
        if operator.is_view or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        name, on_device = operator._opname, [tensor for tensor in inputs if tensor.is_meta]
        if not on_device and kwargs.get("device") != META:
            is_buffer = name == "empty" and kwargs.get("dtype") == torch.uint8 and args[0] != [0]
            self.reading.host_allocations += is_buffer
            return operator(*args, **kwargs)
        if on_device and name not in _CROSSING and any(t.dim() and t.is_cpu for t in inputs):
            self.mixed[f"{name} in {_caller()}"] += 1
        self.reading.operations += name not in _FREE
        result = self._run(operator, args, kwargs, all(map(self._has_twin, on_device)))
        for tensor in _tensors(result):
            if tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def _run(self, operator, args, kwargs, known):
        name = operator._opname

        def on_twins():
            return operator(*tree_map(self._twin, args), **tree_map(self._twin, kwargs))

        if name == "_local_scalar_dense":
            self._wait()
            return on_twins() if known else torch.ones((), dtype=args[0].dtype).item()
        if name == "copy_" and args[0].is_cpu:
            self.reading.copied_out += args[0].nbytes
            self._wait(unless=args[2:] == (True,))
            return args[0]
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            self._wait(unless=kwargs.get("non_blocking"))
            if args[0].is_meta:
                source = self._twin(args[0]) if known else torch.zeros_like(args[0], device=CPU)
                return source.to(kwargs.get("dtype"), copy=True)
        if name == "masked_select" and not known:
            self._wait()
            return args[0].new_empty(int(self._twin(args[1]).sum()))
        by_mask = name == "index" and any(t.dtype == torch.bool for t in _tensors(args[1]))
        if known and (by_mask or name in _SIZED_BY_VALUES):
            self._wait()
            return tree_map(self._upload, on_twins())
        if name.startswith("_fused_adam"):  # it has no meta kernel, and allocates nothing
            return None

        result = operator(*args, **kwargs)
        outputs = _tensors(result)
        if operator.namespace == "c10d":
            if name == "_allgather_base_" and self._has_twin(args[1]):  # all ranks are alike
                self._set(args[0], self._twin(args[1]).repeat(len(args[0]) // len(args[1])))
        elif name == "topk":  # random experts, and so a nearly even load
            scores = torch.rand(args[0].shape, generator=self._random)
            self._set(result[1], operator(scores, *args[1:])[1])
        elif operator._schema.is_mutable:
            if known and name != "set_":
                on_twins()
            elif not known:
                for tensor in _tensors(kwargs.get("out", args[0])):
                    self._twins.pop(id(tensor.untyped_storage()), None)
        elif name == "zeros_like" and result.dim() == 2 and result.shape[1] <= _MOST_EXPERTS:
            self._set(result, torch.zeros(()))  # the map of tokens to experts starts so
        elif known and name not in _FREE | _NOT_REPEATED and all(map(_is_small, outputs)):
            for output, values in zip(outputs, _tensors(on_twins()), strict=True):
                self._set(output, values)
        return result

    def _wait(self, unless=False):
        if not unless:
            self.reading.waits[_caller()] += 1

    def _has_twin(self, tensor):
        return id(tensor.untyped_storage()) in self._twins

    def _twin(self, item):
        if not isinstance(item, torch.Tensor):
            return CPU if item is not None and item == META else item
        if not item.is_meta:
            return item
        place = self._twins[id(item.untyped_storage())], item.storage_offset()
        return torch.empty(0, dtype=item.dtype).set_(*place, item.shape, item.stride())

    def _set(self, tensor, values):
        storage = tensor.untyped_storage()
        self.count(storage)
        self._twins.setdefault(id(storage), torch.UntypedStorage(storage.nbytes()))
        self._twin(tensor).copy_(values)
        return tensor

    def _upload(self, values):
        return self._set(torch.empty_like(values, device=META), values)


def _tensors(tree):
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_small(tensor):
    return tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS)


def _caller():
    """The innermost function that is neither torch's nor the rehearsal's."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(("torch.", __package__))
    ):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
