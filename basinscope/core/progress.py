"""The console and progress bars on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


_LOG_INTERVAL_SECONDS = 15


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
