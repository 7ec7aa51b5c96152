"""The `tsa-jax` entry point: picks a command, and turns mistakes into short messages."""

import contextlib
import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

import jax
from absl import flags

from tsa_jax.cli.commands import COMMANDS
from tsa_jax.cli.flags import parse
from tsa_jax.cli.help import describe
from tsa_jax.core.errors import UserError
from tsa_jax.core.formulations import formulation
from tsa_jax.core.interrupts import Interrupted, enforced
from tsa_jax.core.notices import Once
from tsa_jax.pipeline.user_code import raised_within
from tsa_jax.version import VERSION

_AGAIN = "Run the same command again to continue."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    set_up_messages()
    try:
        with enforced():
            _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return 0
    except UserError as error:
        return _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        return _fail(f"Stopped, with the work so far saved. {_AGAIN}", 128 + stop.signal)
    except KeyboardInterrupt:
        return _fail("Stopped.", 128 + signal.SIGINT)
    except BrokenPipeError:
        sys.stdout, sys.stderr = _nowhere(), _nowhere()  # Or Python flushes them again, and fails.
        return 128 + 13  # What a shell reports for SIGPIPE, as after `| head`.
    except OSError as error:
        if raised_within(error):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _fail(
                f"Error: the disk is full ({error.strerror}). The last checkpoint is intact. "
                "Free some space, then run the same command again.",
                1,
            )
        if error.filename and error.strerror:
            return _fail(f"Error: cannot use {error.filename}: {error.strerror}.", 1)
        return _fail(f"Error: {error.strerror or error}.", 1)
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        cause = (str(error).splitlines() or ["MemoryError"])[0][:200]
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
            return _fail(f"Error: out of memory ({cause}). Try --remat or --task_chunk=1.", 1)
        if jax.distributed.is_initialized() and "gloo" in str(error).lower():
            return _fail(f"Error: lost contact with another host. Restart them all. {_AGAIN}", 1)
        raise


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name == "--version":
        print(f"tsa-jax {VERSION}")
        return
    if name in ("-h", "--help", "help"):
        print("Usage: tsa-jax COMMAND [--flag=value ...]\n")
        print("\n".join(f"  {name:10}{command.purpose}" for name, command in COMMANDS.items()))
        print("\n`tsa-jax COMMAND --help` lists a command's flags.")
        return
    if name not in COMMANDS:
        raise UserError(f"{name!r} is not a command. Start with one of: {', '.join(COMMANDS)}.")
    command, values = COMMANDS[name], flags.FlagValues()
    command.define(values)
    if {"-h", "--help", "--helpfull"} & set(arguments):
        print(describe(name, command, values))
        return
    rest = parse(values, arguments[1:])
    if rest and not command.takes_arguments:
        raise UserError(f"Unexpected argument {rest[0]!r}. Flags are written --name=value.")
    with formulation(values.formulation if "formulation" in values else None):
        command.run(values, rest)


class _Notices(logging.Handler):
    """Prints each distinct notice once."""

    def __init__(self) -> None:
        super().__init__()
        self.addFilter(Once())

    def emit(self, record: logging.LogRecord) -> None:
        _tell(record.getMessage())


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):  # Nobody is listening.
        print(text, file=sys.stderr, flush=True)


def _nowhere() -> TextIO:
    return open(os.devnull, "w")


def set_up_messages() -> None:
    """Sends the library's messages to standard error, each once, and quiets other libraries."""
    sys.stdout, sys.stderr = sys.stdout or _nowhere(), sys.stderr or _nowhere()  # If closed.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A terminal may not be able to show every name.
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("tsa_jax")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax logs its every move there.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs the errors that it raises.
    sys.unraisablehook = _report_unraisable


def _report_unraisable(failure: Any) -> None:
    # When Orbax gives up on a damaged checkpoint, its other reads finish with nobody listening.
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def _fail(message: str, status: int) -> int:
    _tell(message)
    if jax.distributed.is_initialized() and not message.startswith("Stopped,"):
        sys.stdout.flush()
        os._exit(status)  # A normal exit would wait for hosts that may never come.
    return status
