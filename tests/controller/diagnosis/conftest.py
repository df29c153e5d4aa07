import logging
import os
import queue

import pytest

from controller.diagnosis import watchdog

SCREEN = 50  # lines


class Stalls(logging.Handler):
    """The warnings about stalls, as they are logged."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.logged, self._monkeypatch = queue.SimpleQueue(), monkeypatch

    def after(self, seconds):
        self._monkeypatch.setenv("DATAPROTO_STALL_SECONDS", str(seconds))
        watchdog.start()

    def emit(self, record):
        self.logged.put(record.getMessage())

    def next(self, having="", showing=""):
        """The first line and the whole of the next warning that has these words in each."""
        while True:
            text = self.logged.get(timeout=60)
            print(text, end="\n\n")
            lines = text.splitlines()
            assert "could not be found" not in text
            if lines[0].startswith("No progress for ") and having in lines[0] and showing in text:
                assert len(lines) <= SCREEN
                return lines[0], text


@pytest.fixture
def stalls(monkeypatch):
    before, handler = os.environ.get("DATAPROTO_STALL_SECONDS", 300), Stalls(monkeypatch)
    logging.getLogger("controller").addHandler(handler)
    handler.after(0.1)
    yield handler
    handler.after(before)
    logging.getLogger("controller").removeHandler(handler)
