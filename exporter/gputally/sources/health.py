"""A source's health, logged once for each change."""

import logging
import math
import time

from gputally.model.snapshot import SourceStatus

log = logging.getLogger("gputally")


class Health:
    def __init__(self, source: str) -> None:
        self._source = source
        self._problems: dict[str, str] = {}
        self._up_at: float | None = None
        self.tried = False

    @property
    def up(self) -> bool:
        return self.tried and not self._problems

    def ok(self, part: str = "") -> None:
        """Note a success. A source with several parts is up when all of them are."""
        self.tried = True
        if self._problems.pop(part, None) and not self._problems:
            log.info("%s is back", self._source)

    def fail(self, problem: str, part: str = "") -> None:
        """Note a failure; `problem` gives the cause and what to do."""
        if self.up:
            self._up_at = time.monotonic()
        self.tried = True
        if problem not in self._problems.values():
            log.warning("%s is down: %s", self._source, problem)
        self._problems[part] = problem

    def seconds_down(self) -> float:
        """Infinite if it has never been up."""
        if self.up:
            return 0
        return math.inf if self._up_at is None else time.monotonic() - self._up_at

    def status(self) -> SourceStatus:
        problem = next(iter(self._problems.values()), "" if self.tried else "no answer yet")
        return SourceStatus(self._source, self.up, problem)
