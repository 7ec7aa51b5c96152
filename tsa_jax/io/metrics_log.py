"""Training metrics, as JSON lines and for TensorBoard."""

import contextlib
import json
import math
import pathlib
import re
import struct
import time
from typing import Any

from tsa_jax.core.notices import notice, reason, some
from tsa_jax.io import files

METRICS = "metrics.jsonl"
Line = dict[str, Any]
_SECONDS_BETWEEN_UPLOADS = 15


def read_lines(workdir: pathlib.Path) -> list[Line]:
    """Reads a run's metrics. A last line that was cut off by a kill is ignored."""
    path, lines, stray = workdir / METRICS, [], []
    content = (path.read_bytes() if path.exists() else b"").decode("utf-8-sig", "replace")
    *texts, last = re.split("\r\n?|\n", content)
    for number, text in enumerate((*texts, last), 1):
        if line := _parsed(text):
            lines.append(line)
        elif text.strip() and number <= len(texts):
            stray.append(number)
    if stray:
        notice(f"Passed over lines of {path} that are not metrics: {some(stray)}.")
    return lines


def _parsed(text: str) -> Line | None:
    with contextlib.suppress(ValueError):
        match line := json.loads(text):
            case {"phase": str(), "step": int(), **values}:
                return line if all(isinstance(x, int | float) for x in values.values()) else None
    return None


class _AppendableFile:
    """A file to append to. Buckets cannot append, so there `flush` uploads the whole file."""

    def __init__(self, path: pathlib.Path, start: bytes = b"") -> None:
        self._path, self._content, self._has_unsaved = path, bytearray(start), False
        files.write_atomically(path, start)

    def append(self, data: bytes) -> None:
        if files.is_url(self._path):
            self._content += data
            self._has_unsaved = True
        else:
            files.confirm(self._path)
            with open(self._path, "ab") as file:
                file.write(data)

    def flush(self) -> None:
        if self._has_unsaved:
            files.write_atomically(self._path, bytes(self._content))
            self._has_unsaved = False


class MetricsLog:
    """Appends to a run's log. Steps that a resumed run repeats are not logged twice."""

    def __init__(self, workdir: pathlib.Path) -> None:
        self._workdir, self._tensorboard = workdir, workdir / "tensorboard"
        self._writes_events, self._flushed = True, time.monotonic()
        self._rewrite(read_lines(workdir))

    def discard(self, phase: str) -> None:
        """Removes the lines of a phase that is about to start again."""
        if any(logged == phase for logged, *_ in self._logged):
            self.flush()
            self._rewrite([x for x in read_lines(self._workdir) if x["phase"] != phase])

    def _rewrite(self, lines: list[Line]) -> None:
        """Replaces the log with these lines, and queues them for TensorBoard."""
        self._logged = {_line_key(line) for line in lines}
        self._log = _AppendableFile(self._workdir / METRICS, b"".join(map(_as_json, lines)))
        self._events: dict[str, _AppendableFile] = {}
        files.remove_tree(self._tensorboard)  # The event files are rebuilt from the log.
        self._backlog = lines  # Importing tensorboardX is slow, so it waits for the first step.

    def add(self, phase: str, step: int, values: dict[str, float]) -> None:
        """Logs one step's metrics, leaving out any that are not finite."""
        line = {"phase": phase, "step": step}
        line |= {name: x for name, x in values.items() if math.isfinite(x)}
        if len(line) > 2 and _line_key(line) not in self._logged:
            self._logged.add(_line_key(line))
            self._log.append(_as_json(line))
            self._backlog.append(line)
            if step > 0:
                self._write_events()
            if time.monotonic() - self._flushed > _SECONDS_BETWEEN_UPLOADS:
                with contextlib.suppress(OSError):  # Only a checkpoint needs the log to be stored.
                    self.flush()

    def flush(self) -> None:
        """Stores every line. Call it before a checkpoint: a resumed run skips the earlier steps."""
        try:
            for file in (self._log, *self._events.values()):
                file.flush()
        finally:
            self._flushed = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The log has everything, and a full disk was reported.
            self._write_events()
            self.flush()

    def _write_events(self) -> None:
        try:
            for line in self._backlog if self._writes_events else ():
                event = _as_event(line)
                if (phase := line["phase"]) not in self._events:
                    name = f"events.out.tfevents.{int(time.time())}"
                    self._events[phase] = _AppendableFile(self._tensorboard / phase / name)
                self._events[phase].append(event)
        except ImportError as error:
            self._writes_events = False
            notice(
                f"This run writes no TensorBoard files, because tensorboardX cannot be imported "
                f"({reason(error)}). {METRICS} has the same numbers."
            )
        self._backlog = []


def _as_json(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _as_event(line: Line) -> bytes:
    """Encodes a line as one record of a TensorBoard event file.

    `SummaryWriter` is not used because it writes from a thread, where a full disk would go
    unreported, and its writes would bypass the bucket client and the lease.
    """
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), step=line["step"])
    for name in sorted(line.keys() - {"phase", "step"}):
        event.summary.value.add(tag=name, simple_value=line[name])
    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def _line_key(line: Line) -> tuple[Any, ...]:
    """Identifies a line. A step may have one line of training metrics and one of validation."""
    return line["phase"], line["step"], "val" in line
