"""Calls for a `Schedule` that has no workers. A task's message is its number."""

from controller.control.graph import Node
from controller.control.order import LAST, just_before
from controller.dispatch.mode import each_rank
from controller.scheduling.records import Answer, CallState, Rules, SessionState, Stage, Tasks
from controller.transport.messages import Cause, Failure, Reply
from controller.transport.values import ValueHeader

RAISED = Failure(Cause.RAISED, "raised")


class MadeUpCall(Node):
    def __init__(self, rules, tasks, order=None, session=None):
        super().__init__(order or next_place())
        self.rules, self.tasks, self.name, self.fault = rules, tasks, rules.method, None
        self.state = CallState(self, rules, self.order, session)

    def was_sent(self):
        pass

    def accept(self, task, answer, retries):
        pass

    def end(self, fault):
        if not self.is_done:
            self.fault = fault
            self.finish(fault is not None)


def next_place():
    return just_before(LAST)


def for_all(size, width=1, **more):
    """The tasks of a `ONE_TO_ALL` call."""
    return Tasks(range(size), each_rank(size), is_for_all=True, is_by_rank=True, **more)


def pieces(order, **more):
    return Tasks(range(len(order)), pieces=order, **more)


def constructor(size, kind=MadeUpCall):
    call = kind(Rules("__init__", replay=True, is_internal=True), for_all(size))
    call.state.tasks, call.state.stage = call.tasks, Stage.ENDED
    return call


def session_at(order, is_stateful):
    return SessionState(Node(order), order, is_stateful)


def answer(body=None, failure=None, is_none=False, **facts):
    header = failure or ValueHeader("NoneType" if is_none else "int")
    return Answer(Reply(header, b"", **facts), body)
