"""Specs and plans for a `Schedule` that has no workers. A task's message is its number."""

from controller.call.plan import Plan
from controller.call.spec import CallSpec
from controller.dispatch.lists import OneToAll
from controller.dispatch.mode import Options, Split


def spec_of(method, order, queue=None, replay=False, priority=0, role="", **rest):
    options = Options(queue or OneToAll(), replay=replay, priority=priority)
    return CallSpec.of(role, method, options, order=order, **rest)


def plan_of(spec, replicas, pieces=(), has_batch=False):
    messages = range(len(pieces or replicas))
    return Plan(spec, Split((), replicas, pieces), messages, None, has_batch, (), (), (), None)
