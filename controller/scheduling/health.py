"""Whether a worker is sick, and whether that is its own fault. Peers' successes are the clock.

A worker whose last tries all failed is *sick*. It then gets only *trials*, ever more rarely. A
trial is *refuted* if another worker finishes the very piece that it failed. Bad pieces refute
nothing, since they fail everywhere. Nor does an outage of all, since a trial must follow a success.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

SICK_AFTER = 3  # failed tries in a row
_LONGEST_PAUSE = 1024  # successes of its peers, between two trials
_LEAST_REFUTED = 3
_MEMORY = 0.99
_CHANCE = 1e-7  # that a sound worker of a flaky service is taken for broken


class Try(Enum):
    """What a failed try says of its worker, if another finishes the piece."""

    FLUKE = auto()  # It was healthy.
    TRIAL = auto()  # It was sick, and its peers were succeeding.
    NOTHING = auto()  # It was sick, and so may all have been.


@dataclass(eq=False, slots=True)
class Health:
    # Of about its last hundred tries:
    successes: float = 0
    flukes: float = 0  # failed tries, while it was not sick, whose piece was finished later
    # Since its last success:
    failures: int = 0
    trials: int = 0
    refuted: int = 0
    # As counts of the whole group's successes:
    last_failure: int = 0
    next_trial: int = 0

    @property
    def is_sick(self) -> bool:
        return self.failures >= SICK_AFTER

    def succeed(self) -> None:
        self.successes, self.flukes = self.successes * _MEMORY + 1, self.flukes * _MEMORY
        self.failures = self.trials = self.refuted = 0

    def fail(self, group_successes: int) -> None:
        self.failures += 1
        self.last_failure = group_successes
        self.next_trial = max(self.next_trial * bool(self.trials), group_successes + 1)

    def begin_trial(self, group_successes: int) -> None:
        self.trials += 1
        self.next_trial = group_successes + min(2**self.trials, _LONGEST_PAUSE)

    def is_broken(self, peers: Iterable["Health"]) -> bool:
        """Whether so many failures in a row cannot be chance, at the rate at which peers fail."""
        if self.refuted < _LEAST_REFUTED:
            return False
        healthy = [peer for peer in peers if not peer.is_sick]
        flukes = sum(peer.flukes for peer in healthy)
        rate = (flukes + 1) / (flukes + sum(peer.successes for peer in healthy) + 2)
        return rate ** (SICK_AFTER + self.refuted) < _CHANCE
