"""What several hosts need from start-up and from the leader, with the hosts mocked."""

import os
import pickle

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import tsa_jax
from tsa_jax import UserError
from tsa_jax.core import parallel
from tsa_jax.io.files import cache_root
from tsa_jax.io.workdir import Workdir
from tsa_jax.training import startup

JOINING = {"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 0}


@pytest.fixture
def events(monkeypatch):
    """What start-up does, in order. Nothing connects, and JAX's settings stay as they are."""
    seen = []
    monkeypatch.setattr(parallel, "connect", lambda *_: seen.append("connect"))
    monkeypatch.setattr(jax, "devices", lambda: seen.append("backend"))
    monkeypatch.setattr(jax.config, "update", lambda *change: seen.append(change))
    monkeypatch.setattr(startup._log, "warning", lambda text, *x: seen.append(text % x))
    return seen


def test_the_backend_starts_before_a_host_can_be_slow_with_its_data(events, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "warm_up_collectives", lambda: events.append("first exchange"))
    with pytest.raises(UserError, match="absent"):
        tsa_jax.run(tmp_path, dataset="absent", **JOINING)
    assert events == ["connect", "backend", "first exchange"]


def test_gpu_hosts_compile_together_and_unused_gpus_are_named(events, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    values = {"jax_compilation_cache_dir": str(cache_root() / "compiled")}
    monkeypatch.setattr(type(jax.config), "values", values)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    monkeypatch.setenv("SLURM_NNODES", "2")
    startup.start(**JOINING)
    assert events[2] == ("jax_enable_compilation_cache", False)
    assert "8 of the job's 16 GPUs" in events[3]


def test_hosts_that_the_users_program_joined_are_set_up_as_from_flags(events, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    values = {"jax_compilation_cache_dir": str(cache_root() / "compiled")}
    monkeypatch.setattr(type(jax.config), "values", values)
    monkeypatch.setattr(parallel, "warm_up_collectives", lambda: events.append("first exchange"))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    for flags in ({}, JOINING):
        events.clear()
        startup.start(**flags)
        assert events == ["backend", ("jax_enable_compilation_cache", False), "first exchange"]


def test_hosts_that_have_not_joined_are_refused_at_the_start(monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    for begin in (tsa_jax.run, tsa_jax.Checkpoints):
        with pytest.raises(UserError, match="--detect_cluster"):
            begin(tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [0, 1])
def test_the_leader_is_the_host_that_jax_puts_first(events, monkeypatch, index):
    monkeypatch.setattr(jax, "process_index", lambda: index)
    monkeypatch.setattr(startup._log, "info", lambda text, *x: events.append(text % x))
    startup.start(**JOINING | {"process_id": 1 - index})
    assert any("leads" in str(event) for event in events) == (index == 0)


def test_a_run_on_a_host_that_no_longer_leads_is_not_begun_again(monkeypatch, tmp_path):
    monkeypatch.setattr(parallel, "of_all_hosts", lambda ours: np.append(ours, True))
    with pytest.raises(UserError, match="does not lead"):
        Workdir(tmp_path / "run", 1).claimed({}, lambda: None).__enter__()
    assert not list(tmp_path.iterdir())


def test_any_error_of_the_leader_reaches_the_other_hosts(monkeypatch):
    sent = []
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "broadcast_one_to_all", lambda x: sent.append(x) or x)
    with pytest.raises(ZeroDivisionError):
        parallel.from_leader(lambda: 1 / 0)
    assert "ZeroDivisionError" in str(pickle.loads(np.asarray(sent[1]).tobytes())[1])


def test_half_an_entry_in_the_compilation_cache_is_dropped(tmp_path):
    from jax._src.lru_cache import LRUCache

    cache = LRUCache(str(tmp_path), max_size=100)
    for key in ("whole", "half"):
        cache.put(key, b"program")
    (tmp_path / "half-atime").unlink()
    startup._drop_incomplete_entries(tmp_path)
    cache.put("next", b"program")
    assert [cache.get(key) for key in ("whole", "half", "next")] == [b"program", None, b"program"]


@pytest.mark.parametrize(
    ("given", "width"), [("", 512), ("--xla_cpu_prefer_vector_width=128", 128)]
)
def test_vectors_are_wide_unless_the_user_has_said(events, monkeypatch, given, width):
    monkeypatch.setenv("XLA_FLAGS", given)
    monkeypatch.setattr(startup.xla_bridge, "backends_are_initialized", lambda: False)
    seen = []
    monkeypatch.setattr(jax, "devices", lambda: seen.append(os.environ["XLA_FLAGS"]))
    startup.prepare()
    assert os.environ["XLA_FLAGS"] == given
    widths = [flag for flag in seen[0].split() if "vector_width" in flag]
    assert widths == [f"--xla_cpu_prefer_vector_width={width}"]


@pytest.mark.parametrize(("mappings", "traces"), [(40, 1), (60, 2)])
def test_programs_are_freed_near_the_limit_on_mappings(mappings, traces, tmp_path, monkeypatch):
    for name, text in (("_MAPPINGS", "a mapping\n" * mappings), ("_MOST_MAPPINGS", "100\n")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(startup, name, tmp_path / name)
    traced = []
    program = jax.pmap(lambda x: traced.append(x.shape) or x)
    program(np.ones(1))
    startup.start()
    program(np.ones(1))
    assert len(traced) == traces
