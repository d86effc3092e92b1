"""The entry point of the `basinscope` command. It reports an error as one line and an exit code."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress

from basinscope.commands.groups import get_root_command
from basinscope.core.errors import BasinscopeError, summarize_error
from basinscope.core.text import escape_control_characters


def run_process() -> None:
    """Run `main`, and exit without the interpreter's teardown of modules, which takes two seconds with torch."""
    exit_code = None

    @atexit.register  # the first handler runs last, after the threads have ended and the libraries' handlers have run
    def exit_process() -> None:
        if isinstance(exit_code, int):
            with suppress(OSError):  # the interpreter then reports a stream that cannot be flushed
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(exit_code)

    try:
        main()
    except SystemExit as request:
        exit_code = request.code
        raise


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has a legacy encoding, such as cp1252
        sys.stdout.reconfigure(errors="backslashreplace")
    # huggingface_hub logs a warning for every retry, which would obscure the error message.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Importing torch and transformers creates a million objects that stay, which each collection would traverse.
    gc.set_threshold(200_000)
    # NumPy and SciPy each have a BLAS pool, whose idle threads spin for 2²⁸ cycles and slow the working ones.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    BasinscopeError.shows_flags = True
    try:
        get_root_command()(prog_name="basinscope")
    except Exception as error:
        if os.environ.get("BASINSCOPE_TRACEBACK"):
            raise
        message = " ".join([_format_error(error), *getattr(error, "__notes__", ())])
        print(f"Error: {escape_control_characters(message)}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, BasinscopeError) else 1)
    finally:
        BasinscopeError.shows_flags = False


def _format_error(error: Exception) -> str:
    if isinstance(error, BasinscopeError):
        return str(error)
    if isinstance(error, OSError):
        return f"{summarize_error(error)}. Committed data is intact; fix the cause and run the command again."
    return f"{type(error).__name__}: {summarize_error(error)}. Set BASINSCOPE_TRACEBACK=1 to show the traceback."
