"""Compiling the programs of a run for a slice, with nothing trained."""

import hashlib
import logging
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import jax

from tsa_jax.core import formulations, progress, rehearsal, target
from tsa_jax.io import workdir as files
from tsa_jax.io.results import Record
from tsa_jax.pipeline.run import run
from tsa_jax.training import costs, feed
from tsa_jax.training.slices import Slice
from tsa_jax.version import VERSION

FORMAT_VERSION = 1
# A phase is named as in a run's `seconds`; any other, after its file.
_PHASES = {
    files.FIRST_PHASE: "meta",
    files.CLUSTER_STARTS: "clustering",
    files.CLUSTER_WARM: "tsa_warm",
    files.MODEL: "tsa",
    "": "test",
}
_COMPILERS_OWN = ("flops_per_step", "bytes_per_step", "scratch_bytes", "memory_bytes")
_log = logging.getLogger(__name__)


def compile_run(where: Slice, settings: Mapping[str, Any]) -> Record:
    """The costs, on each device, of every program that `run` would spread over the devices."""
    figures: dict[bytes, Record] = {}  # Phases share programs.
    programs: dict[str, Record] = {}
    with target.targeting(where.platform):
        (config, found), formulation = rehearse(where, settings), formulations.current()
        for (phase, task), alike in _by_name(found).items():
            lowered = {_digest(x): x for x in (_lower(where, one.traced) for one in alike)}
            resident = max(one.resident for one in alike)
            for number, (digest, program) in enumerate(lowered.items(), 1):
                name = _name(phase, task, number)
                if digest not in figures:
                    figures[digest] = _measure(where, name, program)
                programs[name] = _judged(where, figures[digest] | {"resident_bytes": resident})
    verdicts = {program["fits"] for program in programs.values()}
    return {
        "format_version": FORMAT_VERSION,
        "topology": where.name,
        "devices": where.mesh.size,
        "device_memory_bytes": where.memory,
        "compiled": where.compiles,
        "formulation": formulation,
        "fits": False if False in verdicts else None if None in verdicts else True,
        "programs": programs,
        "versions": {"tsa_jax": VERSION, "jax": jax.__version__},
        "config": config,
    }


def rehearse(where: Slice, settings: Mapping[str, Any]) -> tuple[Record, list[rehearsal.Program]]:
    """A run's whole settings, and its programs. What the phases write is thrown away."""
    results: Record = {}
    with tempfile.TemporaryDirectory(prefix="tsa-jax-") as folder, progress.hidden():
        programs = rehearsal.record(
            lambda: results.update(run(folder, **settings)),
            where.mesh,
            None if where.platform == "cpu" else where.memory,
            feed.resident_splits,
        )
    return results["config"], programs


def _by_name(programs: list[rehearsal.Program]) -> dict[tuple[str, str], list[rehearsal.Program]]:
    found: dict[tuple[str, str], list[rehearsal.Program]] = {}
    for program in programs:
        found.setdefault((program.phase, program.name), []).append(program)
    return found


def _name(file: str, task: str, number: int) -> str:
    phase = _PHASES.get(file, file.partition(".")[0])
    name = {"outer_steps": phase, "embedding": task}.get(task, f"{phase}_{task.strip('_<>')}")
    return name + f"_{number}" * (number > 1)


def _lower(where: Slice, traced: jax.stages.Traced) -> jax.stages.Lowered:
    return traced.lower() if where.compiles else traced.lower(lowering_platforms=(where.platform,))


def _digest(lowered: jax.stages.Lowered) -> bytes:
    return hashlib.sha256(lowered.as_text().encode()).digest()


def _measure(where: Slice, name: str, lowered: jax.stages.Lowered) -> Record:
    figures = costs.of_lowered(lowered) | dict.fromkeys(_COMPILERS_OWN)
    if not where.compiles:
        return figures
    _log.info("Compiling %s for %s.", name, where.name)
    began = time.monotonic()
    try:
        figures |= costs.of_compiled(lowered.compile())
    except jax.errors.JaxRuntimeError as error:  # The other programs may still be of interest.
        figures["error"] = str(error)
    return figures | {"compile_seconds": round(time.monotonic() - began, 1)}


def _judged(where: Slice, figures: Record) -> Record:
    """Adds `fits`, which is None where only a compiler could tell."""
    room, need = where.memory - figures["resident_bytes"], figures["memory_bytes"]
    if "RESOURCE_EXHAUSTED" in figures.get("error", "") or figures["argument_bytes"] > room:
        return figures | {"fits": False}
    return figures | {"fits": None if need is None else need <= room}
