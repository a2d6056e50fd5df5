"""glibc allocator tuning that retains freed memory during CPU training.

By default, glibc unmaps each large tensor, so the kernel zeroes those pages again in the next step.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_RETENTION_OPTIONS = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# The values that glibc's dynamic thresholds converge to.
_DEFAULT_OPTIONS = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def set_memory_retention(enabled: bool) -> None:
    if _libc is not None:
        for option, value in (_RETENTION_OPTIONS if enabled else _DEFAULT_OPTIONS).items():
            _libc.mallopt(option, value)
    release_freed_memory()


def release_freed_memory() -> None:
    if _libc is not None:
        _libc.malloc_trim(0)
