"""The available memory, under the limits of containers and Slurm jobs."""

from types import SimpleNamespace

import psutil
import pytest

from abreast import memory


def v2(limit, used, cached=0):
    stat = f"anon 7\nactive_file {cached}\ninactive_file {cached}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


V1 = {
    "memory.limit_in_bytes": 500,
    "memory.usage_in_bytes": 200,
    "memory.stat": "total_active_file 10\ntotal_inactive_file 20\n",
}


@pytest.mark.parametrize(
    ("memberships", "groups", "expected"),
    [
        (None, {}, 1000),
        ("0::/", {"": v2("max", 200)}, 1000),
        ("0::/", {"": v2(5000, 200)}, 1000),
        ("0::/", {"": v2(500, 200, cached=50)}, 400),
        ("0::/", {"": v2(500, 600)}, 0),
        ("0::/job/step", {"job": v2(500, 200), "job/step": v2("max", 100)}, 300),
        ("3:cpu:/other\n4:memory:/job\n0::/", {"memory/job": V1}, 330),
        ("4:memory:/docker/not-mounted", {"memory": V1}, 330),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, memberships, groups, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    if memberships:
        (tmp_path / "memberships").write_text(memberships)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(str(content))
    assert memory.available_memory() == expected
