"""Tuning glibc's allocator for XLA, which allocates a program's scratch memory on every call."""

import ctypes
import mmap
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From malloc.h.
_MADV_HUGEPAGE = 14  # From sys/mman.h.
_KEPT_BYTES = 1 << 30
_HUGE_BYTES = 960 << 20  # Less than what is kept, or freeing it would give it back.


def tune() -> None:
    """Keeps freed memory for reuse, and asks for huge pages, unless the user has tuned glibc.

    By default a large block is mapped afresh each time, and faulting it in takes up to a third
    of a CPU step. Huge pages save on translating addresses, which is slow on a virtual machine.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    tuned |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_TRIM_THRESHOLD, _KEPT_BYTES), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    _advise_huge_pages(libc)


def _advise_huge_pages(libc: ctypes.CDLL) -> None:
    """Marks the heap's next addresses. They take no memory until something is put there.

    glibc's own switch for this is read only as a process starts. A refusal costs only speed.
    """
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(_HUGE_BYTES)):
        page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(_HUGE_BYTES), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
