"""The stacks of many ranks in a few lines, with the odd one first."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from controller.backends.stacks import IDLE
from controller.errors import name_ranges

_FRAME = '  File "'
_INSTALLED = re.compile(r"/lib(64)?/python3")  # Python's own files, and packages
_MOST_STACKS = 3
_LEAST_LINES = 8  # of a stack


@dataclass
class Fold:
    """Ranks whose stacks are equal."""

    ranks: list[int]
    stack: str  # or a sentence on why there is none

    @property
    def has_frames(self) -> bool:
        return _FRAME in self.stack

    @property
    def is_in_collective(self) -> bool:
        return "torch/distributed/" in self.stack.rpartition(_FRAME)[2].partition("\n")[0]


def fold(stacks: Mapping[int, str]) -> list[Fold]:
    """The likeliest cause of a hang comes first.

    That is a process that gives no stack, and then the rarest stack. A rank that is idle or in a
    collective is probably waiting for another, so those come last.
    """
    ranks: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        ranks.setdefault(stack, []).append(rank)
    folds = [Fold(each, stack) for stack, each in ranks.items()]
    return sorted(
        folds, key=lambda f: (f.stack == IDLE, f.has_frames, f.is_in_collective, len(f.ranks))
    )


def as_text(folds: Sequence[Fold], lines: int) -> str:
    """The first stacks and the commonest, cut to about so many lines in all."""
    shown = list(folds[: _MOST_STACKS - 1])
    if rest := folds[_MOST_STACKS - 1 :]:
        shown.append(max(rest, key=lambda each: len(each.ranks)))
    parts = []
    for number, each in enumerate(shown):
        # What a short stack leaves of its share is not wasted on the ones before it.
        later = [min(_length(f.stack), lines // len(shown)) for f in shown[number + 1 :]]
        stack = shortened(each.stack, lines - sum(later))
        lines -= _length(stack)
        parts.append(name_ranges(each.ranks) + (":\n" if each.has_frames else ": ") + stack)
    if others := [each for each in rest if each is not shown[-1]]:
        ranks = name_ranges(rank for each in others for rank in each.ranks)
        parts.append(f"{ranks}: {len(others)} other {'stacks' if others[1:] else 'stack'}")
    return "\n".join(parts)


def shortened(stack: str, lines: int) -> str:
    """A rank's text may hold several stacks, the rarest first. Each has an unindented heading."""
    if _length(stack) <= lines:
        return stack
    sections = re.split(r"\n(?=\S)", stack)
    shown = sections[: max(lines // _LEAST_LINES, 1)]
    more = [f"and {len(sections) - len(shown)} more"] if len(shown) < len(sections) else []
    return "\n".join([*(_with_fewer_frames(each, lines // len(shown)) for each in shown), *more])


def _length(text: str) -> int:
    return text.count("\n") + 1


def _with_fewer_frames(stack: str, lines: int) -> str:
    """Keep the user's method and where it waits. Then the user's own frames, innermost first."""
    heading, *frames = (each.rstrip("\n") for each in re.split(f"(?={_FRAME})", stack))
    ends = 0, len(frames) - 1
    by_worth = sorted(
        range(len(frames)), key=lambda n: (n not in ends, bool(_INSTALLED.search(frames[n])), -n)
    )
    kept = by_worth[: max((lines - 2) // 2, 3)]
    parts = [heading] if heading else []
    for is_kept, numbers in itertools.groupby(range(len(frames)), kept.__contains__):
        run = [frames[n] for n in numbers]
        parts += run if is_kept else [f"  ... {len(run)} more ..."]
    return "\n".join(parts)
