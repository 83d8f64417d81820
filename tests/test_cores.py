import os

import pytest

import batchwire as bw
from batchwire import cores
from tests.helpers import numbers

TORCHRUN = {"LOCAL_WORLD_SIZE": "8"}
V1 = "4:cpu,cpuacct:/job/step\n3:cpuset:/\n0::/"


@pytest.mark.parametrize(
    ("variables", "rank_cores", "launcher_cores", "membership", "files", "threads"),
    [
        pytest.param({}, 192, 192, "0::/", {"cpu.max": "max 100000"}, 192, id="alone"),
        pytest.param({}, 4, 192, "0::/", {}, 4, id="alone under taskset"),
        pytest.param(TORCHRUN, 192, 192, "0::/", {}, 24, id="a whole machine"),
        pytest.param(TORCHRUN, 32, 32, "0::/", {}, 4, id="a container's cpuset"),
        pytest.param(TORCHRUN, 24, 192, "0::/", {}, 24, id="each rank pinned"),
        pytest.param(TORCHRUN, 96, 192, "0::/", {}, 24, id="four ranks pinned to each socket"),
        pytest.param(TORCHRUN, 192, 192, "0::/", {"cpu.max": "3200000 100000"}, 4, id="a container's quota"),
        pytest.param(TORCHRUN, 24, 192, "0::/", {"cpu.max": "3200000 100000"}, 4, id="pinned, under a quota"),
        pytest.param(TORCHRUN, 192, 192, "0::/", {"cpu.max": "50000 100000"}, 1, id="half a core"),
        pytest.param(
            TORCHRUN,
            192,
            192,
            "0::/job/step",
            {"job/cpu.max": "1600000 100000", "job/step/cpu.max": "max 100000"},
            2,
            id="the quota of a group above",
        ),
        pytest.param(
            TORCHRUN,
            192,
            192,
            V1,
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "3200000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
            4,
            id="cgroup v1",
        ),
        pytest.param(
            TORCHRUN,
            192,
            192,
            V1,
            {"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"},
            1,
            id="v1 root",
        ),
        pytest.param(
            TORCHRUN, 192, 192, V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 24, id="v1, none"
        ),
        pytest.param({"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "12"}, 12, 12, "", {}, 12, id="srun"),
        pytest.param(
            {**TORCHRUN, "SLURM_NTASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "96"},
            96,
            96,
            "",
            {},
            12,
            id="srun torchrun",
        ),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 64, 64, "", {}, 16, id="mpirun"),
    ],
)
def test_each_rank_takes_its_share_of_the_quota_and_the_affinity(
    tmp_path, monkeypatch, variables, rank_cores, launcher_cores, membership, files, threads
):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(launcher_cores if process else rank_cores)))
    monkeypatch.setattr(os, "environ", variables)
    assert bw.Loader(numbers(4)).num_workers == threads
    assert bw.Loader(numbers(4), num_workers=3).num_workers == 3


def test_a_system_without_affinity_shares_out_all_its_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "missing")
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert bw.Loader(numbers(4)).num_workers == 5
