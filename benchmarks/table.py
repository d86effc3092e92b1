"""Runs the benchmarks, and writes their table in docs/performance.md. A row that is not run again stays."""

import argparse
import re
from importlib import import_module
from pathlib import Path

from common import MissingDataError, Row

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = "| Work | Function | Beside | Peer | Ratio | Command | Remark |\n|---|---|---|---|---|---|---|\n"
SUITES = {
    "host": "host.generate_rows",
    "batch": "batch.generate_rows",
    "capture": "capture.generate_rows",
    "loss": "capture.generate_loss_rows",
    "tenfold": "capture.generate_tenfold_rows",
    "libraries": "capture.generate_library_rows",
    "sites": "sites.generate_rows",
    "bfloat16": "capture.generate_half_precision_rows",
    "injection": "injection.generate_rows",
    "patching": "patching.generate_rows",
    "generation": "generation.generate_rows",
    "fold": "fold.generate_rows",
    "analysis": "analysis.generate_rows",
    "probes": "probes.generate_rows",
    "scoring": "scoring.generate_rows",
    "large": "large.generate_rows",
    "report": "large.generate_report_rows",
    "million": "large.generate_million_rows",
}


def format_seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.0f} s" if value >= 10 else f"{value:.2g} s"


def format_row(row: Row) -> str:
    ratio = f"**{row.peer / row.ours:.1f}×**" if row.peer else ""
    command = f"{format_seconds(row.command['seconds'])}, {row.command['peak (GB)']:.2f} GB" if row.command else ""
    cells = row.work, format_seconds(row.ours), row.beside, format_seconds(row.peer), ratio, command, row.remark
    return f"| {' | '.join(cells)} |\n"


def write_row(row: Row) -> None:
    before, table, after = re.split(f"{re.escape(HEADER)}((?:\\|.*\n)*)", PAGE.read_text("utf-8"))
    lines = {line.split(" | ")[0].removeprefix("| "): line for line in table.splitlines(keepends=True)}
    PAGE.write_text(before + HEADER + "".join((lines | {row.work: format_row(row)}).values()) + after, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="by default, all")
    for suite in parser.parse_args().suites or SUITES:
        module, function = SUITES[suite].split(".")
        try:
            for row in getattr(import_module(module), function)():
                print(format_row(row), end="", flush=True)
                write_row(row)
        except MissingDataError as error:
            print(f"Skipped {suite}: {error}.")


if __name__ == "__main__":
    main()
