"""The cores and memory that this process may use; a container's limits count."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cores(root: Path = Path("/")) -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # Two threads of one core share its multipliers and its path to memory.
    limits = [cores, psutil.cpu_count(logical=False) or cores]
    for folder in _control_groups(root, "cpu"):
        quota = _words(folder, "cpu.max") or _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().available]
    for folder in _control_groups(root, "memory"):
        usage = _words(folder, "memory.max", "memory.current")
        usage = usage or _words(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")
        if len(usage) == 2 and usage[0].isdecimal():
            words = _words(folder, "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            # The usage includes cached files, such as the checkpoint, which the kernel can drop.
            # In version 1, only the totals count the groups below, as the usage does.
            prefix = "total_" if "total_inactive_file" in stat else ""
            cached = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            limits.append(int(usage[0]) - int(usage[1]) + cached)
    return max(min(limits), 0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2."""
    for line in _words(root, "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / each for each in (group, *group.parents))


def _words(folder: Path, *filenames: str) -> list[str]:
    try:
        return [word for name in filenames for word in (folder / name).read_text().split()]
    except OSError:
        return []
