"""Output to a reader that may stop reading, as `head` does.

The `sde-sim` command. Each command imports its page and its study when it runs, so that --help is quick.
"""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

import typer

from sde_sim.errors import InputError

from .bound import bound
from .forecast import forecast
from .info import info
from .reality import reality
from .spectrum import spectrum
from .stability import stability
from .sweep import sweep
from .validate import validate


class _Forgiving:
    """Once its pipe is closed, the stream writes to nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            self._discard()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._discard()

    def _discard(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_closed_pipes() -> Iterator[None]:
    """Typer and Rich would exit with 1, which here means "disagree". Instead the command ends with its own status."""
    streams: list[Any] = [_Forgiving(sys.stdout), _Forgiving(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            yield
        finally:
            for stream in streams:
                stream.flush()


BAD_INPUT = 2
OUR_FAULT = 4

app = typer.Typer(
    help="Where AdamW and Adam+L2 settle near a minimum, and what that means for generalization.",
    epilog="Exit status: 0 agree or done, 1 disagree, 2 bad input, 3 inconclusive, 4 a fault of ours.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (validate, bound, reality, forecast, spectrum, sweep, stability, info):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with forgiving_closed_pipes():
        _run()


def _run() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="sde-sim")
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {str(error) or 'out of memory.'}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception as error:
        if os.environ.get("SDE_SIM_DEBUG"):
            raise
        print(f"A fault in sde-sim: {error!r}. Set SDE_SIM_DEBUG=1 for the traceback.", file=sys.stderr)
        sys.exit(OUR_FAULT)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
