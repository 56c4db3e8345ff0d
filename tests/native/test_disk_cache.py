"""The cache of compiled code is never trusted blindly, and never in the way."""

import fcntl
import os
import threading
import time

import pytest

from envwire.native import disk_cache
from envwire.native.disk_cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "envwire"


def test_code_is_made_once_and_only_its_owner_can_change_it(folder):
    assert [cached("a", lambda made=made: made) for made in (b"first", b"second")] == [b"first"] * 2
    assert [(path.name, path.stat().st_mode & 0o777) for path in folder.iterdir()] == [("a", 0o600)]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old + b"x"])
def test_a_damaged_file_is_made_anew(folder, damage):
    cached("a", lambda: b"first")
    (folder / "a").write_bytes(damage((folder / "a").read_bytes()))
    assert [cached("a", lambda made=made: made) for made in (b"second", b"third")] == [
        b"second"
    ] * 2


def test_a_folder_that_others_can_write_is_not_read(folder):
    cached("a", lambda: b"first")
    folder.chmod(0o775)
    assert cached("a", lambda: b"second") == b"second"


def test_a_stopped_compiler_is_not_waited_for_for_ever(folder, monkeypatch):
    cached("a", lambda: b"first")
    monkeypatch.setattr(disk_cache, "_LOCK_TIMEOUT_S", 0.1)
    held = os.open(folder / "b.lock", os.O_RDONLY | os.O_CREAT)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert (cached("a", bytes), cached("b", lambda: b"second")) == (b"first", b"second")
    os.close(held)


def test_of_many_that_start_together_one_compiles(folder):
    calls, results = [], []

    def make():
        calls.append(time.sleep(0.2))
        return b"code"

    threads = [threading.Thread(target=lambda: results.append(cached("a", make))) for _ in "abc"]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert (len(calls), results, os.listdir(folder)) == (1, [b"code"] * 3, ["a"])


def test_the_lock_is_taken_on_a_writable_descriptor_as_nfs_needs(folder, monkeypatch):
    modes, flock = set(), fcntl.flock

    def note(descriptor, operation):
        modes.add(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", note)
    cached("a", bytes)
    assert modes == {os.O_RDWR}


def test_a_lock_that_cannot_be_opened_is_done_without(folder):
    cached("a", bytes)
    (folder / "b.lock").mkdir()
    assert [cached("b", lambda made=made: made) for made in (b"first", b"second")] == [b"first"] * 2


def test_compiling_deletes_what_has_not_been_used_for_30_days(folder):
    ages = {"used": 31, "unused": 31, "recent": 29, "killed.lock": 31, "tmpkilled": 31}
    for name in ages:
        cached(name, lambda: b"first")
    for name, days in ages.items():
        os.utime(folder / name, (time.time() - days * 86_400,) * 2)
    assert disk_cache.stored("used") == b"first"
    cached("new", bytes)
    assert sorted(os.listdir(folder)) == ["new", "recent", "used"]
