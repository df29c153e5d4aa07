"""`DataProtoFuture`: the result of a call, whose rows stay in the object store until asked for."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NoReturn

from controller.collect import Value
from controller.crew import POLL_SECONDS, Crew, Flight, timed_out
from controller.errors import WorkerTimeoutError
from controller.sources import Source, is_batch
from dataproto import DataProto, DataProtoError, Metrics
from dataproto.columns import Key
from dataproto.validation import key_list

Outcome = Source | Value

_log = logging.getLogger("controller")


class Job(concurrent.futures.Future[Outcome]):
    """One submitted call."""

    def __init__(self, method: str, crew: Crew) -> None:
        super().__init__()
        self.method, self.crew = method, crew
        self.flight: Flight | None = None
        self._unread_failure: str | None = None

    def fail(self, error: Exception) -> None:
        if self.crew.is_usable:  # Otherwise the group's next call tells what happened.
            self._unread_failure = str(error).partition("\n")[0]
        self.set_exception(error)

    def result(self, timeout: float | None = None) -> Outcome:
        self._unread_failure = None
        return super().result(timeout)

    def __del__(self) -> None:
        if self._unread_failure is not None:
            _log.warning("Nobody read the future of %s: %s", self.method, self._unread_failure)


class DataProtoFuture:
    """What `group.method.submit(...)` returns. Pass it to any group in place of a batch."""

    def __init__(
        self, step: Callable[..., Outcome], *inputs: Job | DataProtoFuture | Source
    ) -> None:
        """The outcome is `step` of the inputs' outcomes, worked out when it is needed."""
        self._step, self._inputs = step, inputs
        self._known: Outcome | None = None
        jobs = (each._jobs if isinstance(each, DataProtoFuture) else [each] for each in inputs)
        self._jobs: dict[Job, None] = {j: None for run in jobs for j in run if isinstance(j, Job)}

    def done(self) -> bool:
        """Whether `get` would return, or raise, without waiting for a worker."""
        finished = [job for job in self._jobs if job.done()]
        return len(finished) == len(self._jobs) or any(job.exception() for job in finished)

    def get(self, timeout: float | None = None) -> Any:
        """What the blocking call would return. After a timeout the call goes on."""
        return self._result(timeout).fetch()

    def get_metrics(self, timeout: float | None = None) -> Metrics:
        """The result's metrics. No row is fetched."""
        outcome = self._result(timeout)
        return (outcome.metrics() if isinstance(outcome, Value) else outcome.outline.metrics).copy()

    def select(
        self,
        batch_keys: Iterable[Key] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
    ) -> DataProtoFuture:
        """A new future, of `DataProto.select` of this one's batch."""
        given = batch_keys, non_tensor_batch_keys, meta_info_keys
        keys = [None if each is None else key_list(each) for each in given]
        return DataProtoFuture(lambda outcome: _source(outcome).select(*keys), self)

    def union(self, other: DataProtoFuture | DataProto) -> DataProtoFuture:
        """A new future, of `DataProto.union` of the two batches. This one does not change.

        A batch is stored as it is now, once for all the calls that the new future feeds.
        """
        theirs: DataProtoFuture | Source
        if isinstance(other, DataProtoFuture):
            theirs = other
        elif is_batch(other):
            theirs = next(iter(self._jobs)).crew.store("union", other)
        else:
            raise DataProtoError(f"Cannot union a future with a {type(other).__name__}.")
        return DataProtoFuture(lambda a, b: _source(a).union(_source(b)), self, theirs)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._get_async().__await__()

    def __reduce__(self) -> NoReturn:
        raise DataProtoError(
            "A future can be an argument of a call, but not a part of one. Pass it by itself, "
            "or pass its get()."
        )

    def __repr__(self) -> str:
        methods = ", ".join(job.method for job in self._jobs)
        return f"<DataProtoFuture of {methods}: {'done' if self.done() else 'running'}>"

    async def _get_async(self) -> Any:
        while not self.done():
            await asyncio.sleep(POLL_SECONDS / 10)
        return await asyncio.to_thread(self.get)

    def _result(self, timeout: float | None = None) -> Outcome:
        for job in wait([self], timeout):
            advice = "The call goes on, and get() can be tried again."
            if job.flight is not None:
                raise timed_out(job.flight, timeout or 0, advice)
            message = f"{job.method} still waits for earlier calls after {timeout:g} s. {advice}"
            raise WorkerTimeoutError(message, (), job.method)
        return self._outcome()

    def _outcome(self) -> Outcome:
        pending = [self]  # No recursion, as a chain of unions may be of any length.
        while self._known is None:
            future = pending.pop()
            inputs = (each for each in future._inputs if isinstance(each, DataProtoFuture))
            if unknown := [each for each in inputs if each._known is None]:
                pending += [future, *unknown]
            elif future._known is None:
                future._known = future._step(*map(_outcome_of, future._inputs))
        return self._known


def wait(futures: Sequence[DataProtoFuture], timeout: float | None) -> list[Job]:
    """The jobs that are unfinished after `timeout`. A failure is raised as soon as it is known."""
    jobs = {job: None for future in futures for job in future._jobs}
    _, waiting = concurrent.futures.wait(jobs, timeout, concurrent.futures.FIRST_EXCEPTION)
    for job in jobs:
        if job not in waiting:
            job.result()
    return [job for job in jobs if job in waiting]


def _outcome_of(given: Job | DataProtoFuture | Source) -> Outcome:
    if isinstance(given, DataProtoFuture):
        return given._outcome()
    return given.result() if isinstance(given, Job) else given


def _source(outcome: Outcome) -> Source:
    if isinstance(outcome, Source):
        return outcome
    if not is_batch(value := outcome.fetch()):
        raise DataProtoError(
            f"select and union need the future of a batch, not of a {type(value).__name__}."
        )
    return Source.of(value).outlined()
