"""The lock for storage that has none, here in a local folder."""

import concurrent.futures
import contextlib
import errno
import pathlib
import shutil
import threading
import time

import pytest

from tsa_jax import UserError
from tsa_jax.io import files, lease

KILLED = pathlib.Path(__file__).parent / "stored" / "lease_v1"


def lasting(seconds, folder, monkeypatch):
    """A lease that nothing renews."""
    monkeypatch.setenv("TSA_JAX_LEASE_SECONDS", str(seconds))
    return lease._Lease(folder)


def test_a_live_holder_is_named_and_a_released_one_is_not_waited_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TSA_JAX_LEASE_SECONDS", "6")
    with lease.held(tmp_path):
        with pytest.raises(UserError, match=r"Another run \(process \d+ on"):
            lease._Lease(tmp_path).take()
        files.write_atomically(tmp_path / "still_ours", "")
    caplog.clear()
    with lease.held(tmp_path):
        assert [path.name[:2] for path in (tmp_path / lease.FOLDER).iterdir()] == ["2-"]
    assert not caplog.text


@pytest.mark.parametrize("cut", [None, 20])
def test_a_killed_holder_is_waited_out(tmp_path, monkeypatch, cut):
    (old,) = shutil.copytree(KILLED, tmp_path / lease.FOLDER).iterdir()
    old.write_bytes(old.read_bytes()[:cut])
    began = time.monotonic()
    lasting(0.3 if cut else 600, tmp_path, monkeypatch).take()
    assert 0.3 <= time.monotonic() - began < 500
    assert [path.name[:2] for path in old.parent.iterdir()] == ["4-"]


@pytest.mark.parametrize("successor_ends", [False, True])
def test_a_holder_that_was_cut_off_writes_nothing_more(tmp_path, monkeypatch, successor_ends):
    monkeypatch.setenv("TSA_JAX_LEASE_SECONDS", "0.2")
    online, write = threading.Event(), lease._Lease._write

    def flaky(self, seconds):
        if self._name.startswith("1-") and self._beat and not online.is_set():
            raise OSError(errno.EIO, "cut off")
        write(self, seconds)

    monkeypatch.setattr(lease._Lease, "_write", flaky)
    (tmp_path / "checkpoints").mkdir()
    with lease.held(tmp_path):
        (successor := lease._Lease(tmp_path)).take()
        if successor_ends:
            successor.release()
        online.set()
        with pytest.raises(UserError, match="took over"):
            files.write_atomically(tmp_path / "model", "stale")
        with pytest.raises(UserError, match="took over"):
            files.remove_tree(tmp_path / "checkpoints")
    assert sorted(path.name for path in tmp_path.iterdir()) == [lease.FOLDER, "checkpoints"]
    assert [path.name[:2] for path in (tmp_path / lease.FOLDER).iterdir()] == ["2-"]


def test_a_newcomer_gives_way_to_a_holder_that_wakes_at_the_last_moment(tmp_path, monkeypatch):
    holder, newcomer = (lasting(0.1, tmp_path, monkeypatch) for _ in range(2))
    holder.take()
    outlast, looks = newcomer._outlast, []

    def too_late(before):
        if looks:
            raise lease.Taken(tmp_path)
        looks.append(outlast(before))
        holder.renew()
        return True

    monkeypatch.setattr(newcomer, "_outlast", too_late)
    with pytest.raises(lease.Taken):
        newcomer.take()
    holder.renew()
    assert looks == [True] and len(list((tmp_path / lease.FOLDER).iterdir())) == 1


def test_of_runs_that_start_together_one_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TSA_JAX_LEASE_SECONDS", "6")
    together, write = threading.Barrier(3), lease._Lease._write

    def racing(self, seconds):  # All have found the folder empty before any writes.
        if not self._beat:
            together.wait(60)
        write(self, seconds)

    monkeypatch.setattr(lease._Lease, "_write", racing)
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(3) as pool:
        tries = [pool.submit(stack.enter_context, lease.held(tmp_path)) for _ in range(3)]
        outcomes = sorted(type(one.exception()).__name__ for one in tries)
    assert outcomes == ["NoneType", "Taken", "Taken"]


def test_a_wrong_time_and_a_newer_format_are_refused(tmp_path, monkeypatch):
    for seconds in ("soon", 0, "nan"):
        with pytest.raises(UserError, match="TSA_JAX_LEASE_SECONDS"):
            lasting(seconds, tmp_path, monkeypatch)
    shutil.copytree(KILLED, tmp_path / lease.FOLDER)
    monkeypatch.setattr(lease, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="newer"):
        lasting(1, tmp_path, monkeypatch).take()
