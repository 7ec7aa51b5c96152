"""Network and bucket mounts: no folder renames, no file locks, and errors that pass."""

import concurrent.futures
import errno
import fcntl
import os
import pathlib
import time

import numpy as np
import pytest

from tsa_jax import Checkpoints, UserError
from tsa_jax.io import checkpoints
from tsa_jax.io.locks import cache_lock
from tsa_jax.io.workdir import Workdir


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def saved(folder, *steps):
    store = Checkpoints(folder)
    for step in steps:
        store.save(step, {"x": np.full(3, step)}, {"step": step})
    return store


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_saving_renames_no_folder(tmp_path, monkeypatch):
    def files_only(rename):
        return lambda old, *x, **y: (failing(errno.EMFILE) if os.path.isdir(old) else rename)(
            old, *x, **y
        )

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    assert saved(tmp_path, 1, 2, 3).notes() == {"step": 3}
    assert names(tmp_path) == ["2", "3"]


def test_a_save_that_was_cut_off_is_passed_over_and_cleared(tmp_path):
    store = saved(tmp_path, 1, 5)
    (tmp_path / "5" / "commit_success.txt").unlink()
    assert store.notes() == {"step": 1}
    saved(tmp_path, 2)
    assert names(tmp_path) == ["1", "2"]


def test_a_read_error_is_not_taken_for_damage(tmp_path, monkeypatch):
    store, reads = saved(tmp_path, 1, 2), iter([failing(errno.EIO), checkpoints._read])
    monkeypatch.setattr(checkpoints, "_read", lambda folder: next(reads)(folder))
    assert store.notes() == {"step": 2}
    monkeypatch.setattr(checkpoints, "_read", failing(errno.EIO))
    monkeypatch.setattr(pathlib.Path, "read_bytes", failing(errno.EIO))
    with pytest.raises(UserError, match="Input/output error"):
        store.notes()
    assert names(tmp_path) == ["1", "2"]


def test_without_file_locks_a_live_run_keeps_its_workdir_and_a_killed_does_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setenv("TSA_JAX_LEASE_SECONDS", "6")
    (tmp_path / ".lock").write_text("1\nanother-host\n")
    with Workdir(tmp_path, 1).claimed({"config": {"dataset": []}, "data": []}, lambda: None):
        assert (tmp_path / "settings.json").exists()
        with pytest.raises(UserError, match="Another run"):
            Workdir(tmp_path, 1).claimed({}, lambda: None).__enter__()


def test_without_file_locks_processes_still_fill_the_cache_one_at_a_time(tmp_path, monkeypatch):
    def fill(name):
        with cache_lock(tmp_path / "images.bin", name):
            order.append(name)
            time.sleep(0.3)
            order.append(name)

    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setenv("TSA_JAX_LEASE_SECONDS", "6")
    (tmp_path / "images.lock").write_text("1\nanother-host\n")
    order = []
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(fill, "ab"))
    assert "".join(order) in ("aabb", "bbaa")
