"""The console, progress bars and status lines on stderr."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from threading import Event, Thread
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


_LOG_INTERVAL_SECONDS = 15

_current_steps: ContextVar[dict[str, str]] = ContextVar("current_steps")
"""The text of each running `track_steps` loop by label, outermost first."""


def create_console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 140)


@contextmanager
def track_progress(label: str, total: int, is_enabled: bool) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the number of newly completed units."""
    if not is_enabled or not total:
        yield lambda count: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    console = create_console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task, last_log_time = bar.add_task(label, total=total), time.monotonic()

    def report_progress(count: float) -> None:
        nonlocal last_log_time
        bar.advance(task, count)
        # A log file cannot redraw a bar, so print one line per interval.
        if not console.is_terminal and (bar.finished or time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS):
            console.print(bar.get_renderable())
            last_log_time = time.monotonic()

    with bar if console.is_terminal else nullcontext():
        yield report_progress


@contextmanager
def show_status(label: str, is_enabled: bool) -> Iterator[None]:
    """For work of unknown length, show the elapsed time and the position of each `track_steps` loop inside it.

    A terminal's line is erased at the end, and a log gets one line per interval, so quick work leaves no output.
    """
    if not is_enabled:
        yield
        return
    from rich.live import Live

    console, steps, start, finished = create_console(stderr=True), dict[str, str](), time.monotonic(), Event()

    def format_status() -> str:
        return f"{', '.join([label, *steps.values()])} ({time.monotonic() - start:.0f} s)"

    def log_status() -> None:
        while not finished.wait(_LOG_INTERVAL_SECONDS):
            console.print(format_status())

    with _current_steps.set(steps), ExitStack() as stack:
        if console.is_terminal:
            stack.enter_context(
                Live(console=console, get_renderable=format_status, transient=True, redirect_stdout=False)
            )
        else:
            Thread(target=log_status, daemon=True).start()
            stack.callback(finished.set)
        yield


def track_steps[T](label: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yield `items`, and show their count in the enclosing `show_status`, if there is one."""
    steps = _current_steps.get({})
    try:
        for number, item in enumerate(items, 1):
            steps[label] = f"{label} {number} of {total}"
            yield item
    finally:
        steps.pop(label, None)
