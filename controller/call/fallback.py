"""A piece with no tries left is served on the driver, in the pool, by its fallback."""

from typing import Any

from controller.call.plan import Plan
from controller.call.result import explained
from controller.control.caller import calling
from controller.dispatch.queue import Queue
from controller.errors import WorkerError, add_context
from controller.scheduling.faults import Fault
from controller.scheduling.records import Answer
from controller.transport.inbox import Arrived, Inbox
from controller.transport.messages import Message, Reply
from controller.transport.reads import LastGathered
from controller.transport.store import Store, StoredObject
from dataproto import DataProtoError, transit


def fall_back(plan: Plan, store: Store, message: Message, fault: Fault) -> Answer:
    spec, error = plan.spec, explained(plan, fault)
    assert isinstance(spec.mode, Queue) and spec.mode.fallback and isinstance(error, WorkerError)
    inbox = Inbox(store.get(message), LastGathered())
    given = (v.get() if isinstance(v, Arrived) else v for v in inbox.arguments().values())
    piece: Any = next(filter(transit.is_batch, given), None) if plan.split.sharding else None
    try:
        with calling(place=plan.order):
            result = spec.mode.fallback(piece, error)
    except Exception as raised:
        is_from_none = raised.__suppress_context__ and raised.__cause__ is None
        if raised is not error and not is_from_none:
            # It keeps its class, which a caller may be catching.
            add_context(raised, after=f"The fallback of {spec.method} raised this. {error}")
        raise
    if piece is not None and not transit.is_batch(result):
        raise DataProtoError(
            f"The fallback of {spec.method} returned a {type(result).__name__}. "
            "It must return a DataProto."
        )
    header, body = inbox.answer(result)
    return Answer(Reply(header), StoredObject.put(store, body))
