import pytest

from milepost.runtime.memory import available_bytes

GIB = 1 << 30
MACHINE = {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {64 << 20} kB\n"}
SLURM_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/memory.current": "5\n",
    "sys/fs/cgroup/job/memory.max": f"{16 * GIB}\n",
    "sys/fs/cgroup/job/memory.current": f"{15 * GIB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon 9\ninactive_file {2 * GIB}\nactive_file {GIB}\n",
}
CONTAINER_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{7 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}\ntotal_active_file 0\n",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (MACHINE, 64 * GIB),
        (MACHINE | SLURM_2, 4 * GIB),
        (MACHINE | CONTAINER_1, 2 * GIB),
    ],
    ids=["not Linux", "no cgroup", "a job's limit", "a container's limit"],
)
def test_the_tightest_limit_counts_and_cached_files_count_as_free(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected
