"""`Dispatch.STATE`: every rank returns the objects that `Checkpoints` saves and loads."""

from __future__ import annotations

from dataclasses import dataclass

from controller.dispatch.mode import Arguments, CallSpec, Execute, Mode, Options, Planner, Split
from dataproto import DataProtoError


@dataclass(frozen=True, repr=False)
class LiveState(Mode):
    """It only marks a method. The functions that `Checkpoints` runs on the ranks call that."""

    name: str = "STATE"
    takes = frozenset()

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        raise DataProtoError(
            f"{spec.method} returns objects that stay on their ranks, so the driver cannot call "
            f"it. Pass the method itself: Checkpoints(folder, learner=group.{spec.method})."
        )

    def check(self, options: Options, is_async: bool | None) -> None:
        if is_async or options.replay is not None or options.execute_mode is Execute.RANK_ZERO:
            raise DataProtoError(
                "A Dispatch.STATE method only names every rank's objects. Make it a plain `def`, "
                "with no replay and no Execute.RANK_ZERO. A rank that has no state returns {}."
            )
        super().check(options, is_async)
