"""Read the memory limits that Linux control groups (cgroups) put on this process.

A container or a Slurm job is killed when it reaches its cgroup's memory limit, even if the host has
free memory. Cgroups appear as nested folders. A process is bound by the limit of its own cgroup and
by the limits of all parent cgroups. Slurm, for example, sets its limit a few levels above the
process's cgroup. Versions 1 and 2 of cgroups are both in use, and name their files differently.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

PROC_SELF = Path("/proc/self")


@dataclass(frozen=True)
class CgroupVersion:
    """The names of the files and keys that give memory figures in one version of cgroups."""

    file_system: str
    """The file system type that this version's mounts have in /proc/self/mountinfo."""
    controller: str
    """The name of the hierarchy (tree of cgroups) that limits memory.

    Version 1 has a hierarchy for each resource. Version 2 has only one, with no name.
    """
    limit_file: str
    usage_keys: tuple[str, ...]
    """The keys in `memory.stat` whose sum is the bytes used by the cgroup and its descendants.

    They count private memory ("rss" or "anon") and shared memory ("shmem"). Cached files are left
    out, since the kernel drops them before it kills a process.
    """


VERSIONS = (
    CgroupVersion(
        file_system="cgroup",
        controller="memory",
        limit_file="memory.limit_in_bytes",
        usage_keys=("total_rss", "total_shmem"),
    ),
    CgroupVersion(
        file_system="cgroup2", controller="", limit_file="memory.max", usage_keys=("anon", "shmem")
    ),
)


def free_bytes_under_limits() -> list[int]:
    """Return the bytes that are still free under each memory limit that applies to this process."""
    free_bytes = []
    for version in VERSIONS:
        for folder in _enclosing_folders(version):
            limit = _read(folder / version.limit_file).strip()
            # Without a limit, the file is absent or says "max". Version 1 instead gives a huge
            # number, which is harmless, since only the tightest limit matters.
            if limit.isdigit():
                free_bytes.append(int(limit) - _bytes_in_use(folder, version))
    return free_bytes


def _enclosing_folders(version: CgroupVersion) -> Iterator[Path]:
    """Yield the folder of this process's cgroup, and that of each visible cgroup above it."""
    cgroup = _cgroup_of_process(version)
    if cgroup is None:
        return
    # A line is like "40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory".
    for line in _read(PROC_SELF / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        # Keep only this version's mounts. In version 1, they include those for other resources,
        # such as "cpu". Their folders have no memory limit file, so the caller skips them.
        if not file_system.startswith(f"{version.file_system} "):
            continue
        # The folder `mount_point` shows the cgroup `top_cgroup` and everything below it. In the
        # example line, `top_cgroup` is "/". In a container, it may be the container's own cgroup.
        top_cgroup, mount_point = mount.split()[3:5]
        if cgroup.is_relative_to(top_cgroup):
            below_top = cgroup.relative_to(top_cgroup)
            for path in (below_top, *below_top.parents):  # Such as "slurm/job_7", "slurm" and ".".
                yield Path(mount_point, path)


def _cgroup_of_process(version: CgroupVersion) -> PurePosixPath | None:
    """Return the path of this process's memory cgroup, or None if this version is not in use."""
    # A line is like "4:memory:/slurm/job_7" in version 1, and "0::/slurm/job_7" in version 2.
    for line in _read(PROC_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        # In version 2, `version.controller` and `controllers` are both "", so they match.
        if version.controller in controllers.split(","):
            return PurePosixPath(path)
    return None


def _bytes_in_use(folder: Path, version: CgroupVersion) -> int:
    """Return the memory that a cgroup uses, from lines such as "anon 1048576" in `memory.stat`."""
    total = 0
    for line in _read(folder / "memory.stat").splitlines():
        key, _, value = line.partition(" ")
        if key in version.usage_keys:
            total += int(value)
    return total


def _read(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read, as on a system without cgroups."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
