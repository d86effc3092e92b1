"""The status line of work whose length is unknown."""

import io
import sys
import time

import pytest

import basinscope
from basinscope.analysis.algorithms.communities import controls
from basinscope.analysis.data import stability
from basinscope.core import progress
from basinscope.core.progress import show_status, track_steps


def wait_for_output(stream, text, timeout=30):
    deadline = time.monotonic() + timeout
    while text not in stream.getvalue():
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.01)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_status_shows_nested_loops_until_they_end(monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with show_status("Working", True):
        for _ in track_steps("layer", "ab", 2):
            for _ in track_steps("draw", range(9), 9):
                break
        wait_for_output(stderr, "Working (")
        for _ in track_steps("layer", "a", 1):
            for _ in track_steps("draw", "a", 9):
                wait_for_output(stderr, "Working, layer 1 of 1, draw 1 of 9 (")
    assert stderr.getvalue().endswith("\x1b[2K") == is_terminal  # the escape sequence that erases a line


def test_quick_or_disabled_work_logs_nothing(clusters, capsys, monkeypatch):
    with show_status("Working", True):
        assert list(track_steps("layer", "ab", 2)) == ["a", "b"]
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0.001)
    basinscope.analyze_basins(clusters, draws=2)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("command", "module"), [("clusters", controls), ("basins", stability)])
def test_command_logs_its_subsamples(cli, clusters, monkeypatch, command, module):
    def track_and_wait(label, items, total):
        for number, item in enumerate(track_steps(label, items, total), 1):
            wait_for_output(stderr, f"{label} {number} of {total}")
            yield item

    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(module, "track_steps", track_and_wait)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    assert cli("analyze", command, clusters, "--layer", 1, "--draws", 2).code == 0
    assert f"Finding {command} at layer 1, subsample 2 of 2" in stderr.getvalue()
