"""The limits of this process's control groups, v1 and v2, which psutil and `os.cpu_count` ignore."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")

# For cgroup v2, then v1: the limit file, the usage file, and the prefix of the totals in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def free_bytes() -> int | None:
    """Returns the minimum free bytes under any enclosing cgroup's limit, or None if there is no limit."""
    headrooms = []
    for group in _ancestors("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _read(group / limit_file)
            if limit.isdigit():
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                # File cache counts as free, because the kernel drops it before it kills a process.
                cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                used = int(_read(group / usage_file) or 0) - cache
                headrooms.append(max(0, int(limit) - used))
    return min(headrooms, default=None)


def cpu_quota() -> float | None:
    """Returns the minimum CPU quota of any enclosing cgroup, in cores, or None if there is no quota."""
    quotas = []
    for group in _ancestors("cpu"):
        v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or v1
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _ancestors(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its visible ancestors, wherever they are mounted."""
    groups = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(PROC / "mountinfo").splitlines():
        fields = line.split()
        root, mount, kind, options = fields[3], Path(fields[4]), fields[fields.index("-") + 1], fields[-1]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container mounts its own cgroup as the root, but /proc may still show the host's path.
            group = groups[kind]
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (mount / part for part in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
