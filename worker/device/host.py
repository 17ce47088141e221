"""The CPU time and the memory that this process may use, within its container's limits."""

from collections.abc import Iterator
from pathlib import Path

import psutil


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Returns how many cores' worth of time this process may use, or None if there is no limit."""
    quotas = [_cgroup_cores(folder) for folder in _cgroup_folders(root, "cpu")]
    return min((quota for quota in quotas if quota is not None), default=None)


def available_memory(root: Path = Path("/")) -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        free_in_cgroup = _cgroup_free_bytes(folder)
        if free_in_cgroup is not None:
            available = min(available, free_in_cgroup)
    return max(available, 0)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folder of this process's cgroup, and those of its ancestors."""
    for line in read_words(root, "proc/self/cgroup"):
        # A line is "id:controllers:path". In cgroup v2, it names no controllers.
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers:
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for folder in cgroup, *cgroup.parents:
            yield mount / folder


def _cgroup_cores(folder: Path) -> float | None:
    """Returns a cgroup's CPU quota in cores, or None if it has no quota."""
    words = read_words(folder, "cpu.max")
    if not words:  # cgroup v1
        words = read_words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
    if len(words) != 2 or not words[0].isdecimal():
        return None
    quota, period = words
    return int(quota) / int(period)


def _cgroup_free_bytes(folder: Path) -> int | None:
    """Returns how much more memory a cgroup may use, or None if it has no limit."""
    words = read_words(folder, "memory.max", "memory.current")
    if not words:  # cgroup v1
        words = read_words(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")
    if len(words) != 2 or not words[0].isdecimal():
        return None
    limit, usage = words
    # The usage includes cached files, such as the checkpoint, which the kernel can drop.
    return int(limit) - int(usage) + _cached_file_bytes(folder)


def _cached_file_bytes(folder: Path) -> int:
    words = read_words(folder, "memory.stat")
    stats = dict(zip(words[::2], words[1::2], strict=True))
    # The usage counts a cgroup's descendants. In cgroup v1, only the "total_" stats do so too.
    prefix = "total_" if "total_inactive_file" in stats else ""
    active = int(stats.get(f"{prefix}active_file", 0))
    inactive = int(stats.get(f"{prefix}inactive_file", 0))
    return active + inactive


def read_words(folder: Path, *filenames: str) -> list[str]:
    """Returns the words of all the files, or none if one of the files cannot be read."""
    words = []
    try:
        for filename in filenames:
            words += (folder / filename).read_text(errors="replace").split()
    except OSError:
        return []
    return words
