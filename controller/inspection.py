"""`status`: where the groups and streams are, however stuck their workers may be."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from controller.backends import folding
from controller.call import scheduler as schedulers
from controller.control.thread import CONTROL
from controller.diagnosis import driver, survey, text
from controller.diagnosis.findings import GroupStatus, StreamStatus
from controller.group import WorkerGroup
from controller.stream import Stream
from dataproto import DataProtoError


@dataclass(repr=False)
class Status:
    """What `status` returns. It prints as a table."""

    groups: list[GroupStatus]
    streams: list[StreamStatus]
    driver_stacks: str | None = None  # of the user's code that the library's threads are running

    def as_dict(self) -> dict[str, Any]:
        """All of it as JSON data, with every rank, call and frame that the table leaves out."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        parts = [*map(text.of_group, self.groups), *map(text.of_stream, self.streams)]
        if self.driver_stacks:
            parts.append(folding.shortened(self.driver_stacks, text.STACK_LINES))
        return "\n\n".join(parts) or "No group or stream is open."


def status(*groups: WorkerGroup[Any] | Stream | type, stacks: bool = False) -> Status:
    """What each rank runs, what each call waits for, and which unit each stream needs next.

    The result prints as a table of one screen, and its `as_dict()` has everything. This answers
    within seconds, from any thread, however stuck the workers are, and disturbs no call.

    ```python
    print(status(learner, stacks=True))
    ```

    A stack has Python frames only. A GPU runs a collective in the background, so a rank may be seen
    waiting at a later line, such as an `.item()`. Calls are not in Ray's dashboard.

    The same is logged by the logger `controller` when a wait has made no progress for
    `DATAPROTO_STALL_SECONDS`, and again each time the wait has doubled. That variable is read when
    a group or a stream is made. Progress is a finished shard or piece, or an episode's end.

    Args:
        groups: Groups and streams. With none, all that are open.
        stacks: Add the Python stack of each busy rank and of each episode. Ranks whose stacks are
            equal share an entry, and the odd one comes first.
    """
    for each in groups:
        if not isinstance(each, WorkerGroup | Stream):
            raise DataProtoError(
                f"status takes groups and streams, not a {type(each).__name__}. For stacks, write "
                "status(stacks=True)."
            )
    asked = [each._runtime.scheduler for each in groups if isinstance(each, WorkerGroup)]
    streams: list[survey.Stream] = [each for each in groups if isinstance(each, Stream)]
    if not groups:
        asked = [each for each in schedulers.running.copy() if each.condition != "is closed"]
        streams = survey.open_streams()
    asked = list(dict.fromkeys(asked))
    found = CONTROL.ask(
        lambda: Status(
            [*map(survey.of_group, asked)], [survey.of_stream(s, stacks) for s in streams]
        )
    )
    if stacks:
        for scheduler, group in zip(asked, found.groups):
            survey.add_stacks(scheduler, group)
        found.driver_stacks = driver.running_code()
    return found
