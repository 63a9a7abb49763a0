"""Keeping freed memory for the next step.

glibc hands large blocks back to the system, so each step of a CPU job would fault its activations in afresh. The
policy holds for the whole process, so only the command line sets it.
"""

import ctypes
import platform

# mallopt(3)
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
