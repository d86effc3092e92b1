"""Runs the benchmarks, and writes their table in docs/performance.md. With suites named, other rows stay."""

import argparse
import re
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

from common import MissingDataError, Row

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = "| Work | Function | Beside | Peer | Ratio | Command | Remark |\n|---|---|---|---|---|---|---|\n"
SUITES = {
    "capture": "capture.generate_rows",
    "loss": "capture.generate_loss_rows",
    "libraries": "capture.generate_library_rows",
    "sites": "sites.generate_rows",
    "bfloat16": "capture.generate_half_precision_rows",
    "host": "host.generate_rows",
    "injection": "injection.generate_rows",
    "batch": "batch.generate_rows",
    "first-run": "first_run.generate_rows",
    "patching": "patching.generate_rows",
    "tracing": "patching.generate_scaling_rows",
    "lens": "lens.generate_rows",
    "generation": "generation.generate_rows",
    "fold": "fold.generate_rows",
    "analysis": "analysis.generate_rows",
    "probes": "probes.generate_rows",
    "atlas": "atlas.generate_rows",
    "large": "large.generate_rows",
    "million": "large.generate_million_rows",
}


def format_seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.0f} s" if value >= 10 else f"{value:.2g} s"


def format_row(row: Row) -> str:
    ratio = f"**{row.peer / row.ours:.1f}×**" if row.peer else ""
    command = f"{format_seconds(row.command['seconds'])}, {row.command['peak (GB)']:.2f} GB" if row.command else ""
    cells = row.work, format_seconds(row.ours), row.beside, format_seconds(row.peer), ratio, command, row.remark
    return f"| {' | '.join(cells)} |\n"


def write_rows(rows: list[Row], *, keep_others: bool) -> None:
    before, table, after = re.split(f"{re.escape(HEADER)}((?:\\|.*\n)*)", PAGE.read_text("utf-8"))
    other_lines = table.splitlines(keepends=True) if keep_others else []
    lines = {line.split(" | ")[0]: line for line in [*other_lines, *map(format_row, rows)]}
    PAGE.write_text(before + HEADER + "".join(lines.values()) + after, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="by default, all")
    suites, rows, failed_suites = parser.parse_args().suites, [], []
    for suite in suites or SUITES:
        (module, function), start = SUITES[suite].split("."), time.perf_counter()
        try:
            for row in getattr(import_module(module), function)():
                print(format_row(row), end="", flush=True)
                rows.append(row)
                write_rows(rows, keep_others=bool(suites))
        except MissingDataError as error:
            print(f"Skipped {suite}: {error}.")
        except Exception:
            traceback.print_exc()
            failed_suites.append(suite)
        print(f"{suite}: {time.perf_counter() - start:.0f} s", flush=True)
    if failed_suites:
        sys.exit(f"These suites failed: {', '.join(failed_suites)}.")


if __name__ == "__main__":
    main()
