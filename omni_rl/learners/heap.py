"""Makes malloc cache freed memory, as CUDA's allocator does, to speed up CPU training."""

from __future__ import annotations

import ctypes
import platform

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # malloc.h
_GROWTH = 1.1  # of resident memory, at which the free pages are given back


def keep_freed_memory() -> None:
    """Otherwise glibc returns activations to the OS, and each pass page-faults them in again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


class HeapCache:
    """Keeps freed memory, and gives it back when the process has grown."""

    def __init__(self) -> None:
        self._needed = 0  # resident bytes after the first update since the last trim
        self._is_first = True
        keep_freed_memory()

    def after_update(self) -> None:
        """Batches of changing shapes leave holes that none fits, so the heap keeps growing."""
        if self._is_first:  # its passes ran without Adam's state, so the next needs more
            self._is_first = False
            return
        resident = psutil.Process().memory_info().rss
        self._needed = self._needed or resident
        if resident > _GROWTH * self._needed:
            self.trim()

    def trim(self) -> None:
        if _GLIBC:
            _GLIBC.malloc_trim(0)
        self._needed = 0
