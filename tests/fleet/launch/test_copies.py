"""Where copies of weights are kept, and when they are removed."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from abreast.fleet.launch import copies as module
from abreast.fleet.launch.copies import Copies
from tests.fakes.serving import until


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Its places are the folders `disk` and `memory`, and 400 bytes of memory are free."""
    for place in ("disk", "memory"):
        (tmp_path / place).mkdir()
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "disk"))
    monkeypatch.setattr(module, "_IN_MEMORY", tmp_path / "memory")
    monkeypatch.setattr(module, "available_memory", lambda: 400)
    yield (copies := Copies())
    copies.close()


def place_of(folder):
    return folder.parent.parent.name


@pytest.mark.parametrize(("size", "place"), [(100, "memory"), (101, "disk"), (None, "disk")])
def test_a_copy_is_in_memory_if_two_take_at_most_half_of_it(copies, size, place):
    assert place_of(copies.new_folder(size)) == place


def test_the_copies_in_memory_do_not_push_the_next_one_out(copies, monkeypatch):
    (copies.new_folder(100) / "weights").write_bytes(bytes(100))
    monkeypatch.setattr(module, "available_memory", lambda: 300)
    assert place_of(copies.new_folder(100)) == "memory"
    monkeypatch.setattr(module, "available_memory", lambda: 299)
    assert place_of(copies.new_folder(100)) == "disk"


def test_a_copy_is_on_disk_if_shared_memory_is_small_or_missing(copies, tmp_path, monkeypatch):
    small = shutil.disk_usage(tmp_path)._replace(free=64)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    assert [place_of(copies.new_folder(size)) for size in (16, 17)] == ["memory", "disk"]
    shutil.rmtree(tmp_path / "memory")
    assert place_of(copies.new_folder(1)) == "disk"


def test_tmpdir_is_obeyed(copies, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "disk"))
    assert place_of(copies.new_folder(1)) == "disk"


def test_copies_go_on_after_a_cleaner_has_removed_them(copies):
    shutil.rmtree(copies.new_folder(1).parent)
    assert copies.others(()) == []
    assert [copies.new_folder(1)] == copies.others(())


def test_both_places_are_listed_and_emptied(copies, tmp_path):
    needed, *unused = (copies.new_folder(size) for size in (1, 1, None))
    assert set(copies.others([needed])) == set(unused)
    copies.close()
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(("size", "place"), [(1, "memory"), (None, "disk")])
def test_the_copies_of_a_killed_process_are_removed_and_those_of_a_live_one_kept(
    copies, tmp_path, size, place
):
    kept = copies.new_folder(size)
    (abandoned := tmp_path / place / "abreast-weights-dead/1").mkdir(parents=True)
    Copies().close()
    assert (kept.exists(), abandoned.parent.exists()) == (True, False)


async def test_copies_in_memory_end_with_a_killed_process():
    script = (
        "from abreast.fleet.launch.copies import Copies\n"
        "print((copies := Copies()).new_folder(1), flush=True); input()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TMPDIR"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        assert folder.is_relative_to("/dev/shm") and folder.exists()
        owner.kill()
    await until(lambda: not folder.parent.exists())
