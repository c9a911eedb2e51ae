"""Free memory stays under the tightest limit of the cgroups around the process."""

from types import SimpleNamespace

import pytest
import torch

from lm_eval_uspace.model import cgroups, memory

HOST_FREE = 10**6
NO_LIMIT = {1: 9223372036854771712, 2: "max"}


@pytest.fixture
def free_under(tmp_path, monkeypatch):
    """Returns the free bytes of a process in /slurm/job/step, given (limit, used) by folder."""
    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST_FREE))

    def measure(version, folders, top="/"):
        mount = tmp_path / "mount"
        if version == 1:
            membership = "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/\n"
            kind, limit_file = "cgroup cgroup rw,memory", "memory.limit_in_bytes"
            stat = "cache 7\nrss 1\ntotal_cache 900\ntotal_rss {}\ntotal_shmem 10\n"
        else:
            membership = "0::/slurm/job/step\n"
            kind, limit_file = "cgroup2 cgroup2 rw", "memory.max"
            stat = "anon {}\nfile 900\nshmem 10\n"
        (tmp_path / "cgroup").write_text(membership)
        mounts = (
            f"20 1 8:1 / / rw - ext4 /dev/sda rw\n40 36 0:36 {top} {mount} rw shared:9 - {kind}"
        )
        (tmp_path / "mountinfo").write_text(mounts)
        for name, (limit, used) in folders.items():
            (mount / name).mkdir(parents=True, exist_ok=True)
            (mount / name / limit_file).write_text(f"{limit or NO_LIMIT[version]}\n")
            (mount / name / "memory.stat").write_text(stat.format(used - 10))
        return memory.free_bytes(torch.device("cpu"))

    return measure


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("folders", "top", "expected"),
    [
        ({"slurm/job": (5000, 1000), "slurm/job/step": (None, 100)}, "/", 4000),
        ({"slurm": (9000, 8500), "slurm/job": (5000, 1000)}, "/", 500),
        ({"slurm/job": (5000, 1000), "slurm/job/step": (300, 100)}, "/", 200),
        ({"slurm/job": (None, 1000), "slurm/other_job": (50, 20)}, "/", HOST_FREE),
        ({"": (700, 100)}, "/slurm/job/step", 600),
        ({"": (700, 100), "step": (400, 100)}, "/slurm/job", 300),
    ],
)
def test_the_tightest_limit_above_the_process_counts(version, folders, top, expected, free_under):
    assert free_under(version, folders, top) == expected


@pytest.mark.usefixtures("free_under")
def test_without_cgroups_the_hosts_memory_counts():
    assert memory.free_bytes(torch.device("cpu")) == HOST_FREE
