from trainers.timeline import Span, busy_seconds, middle_step


def call(pid, method, start, end):
    times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
    return {"ph": "X", "name": method, "pid": pid, "args": {"rank": 0}, **times}


def test_the_middle_step_runs_from_one_last_update_to_the_next():
    roles = enumerate(["Actor", "Reward"])
    names = [{"ph": "M", "name": "process_name", "pid": n, "args": {"name": x}} for n, x in roles]
    updates = [call(0, "update", start, start + 1) for start in (0, 1, 10, 11, 20, 21)]
    scores = [call(1, "score", *times) for times in [(0, 1), (1, 5), (3, 4), (11, 15)]]
    ranks, seconds = middle_step({"traceEvents": names + updates + scores}, epochs=2)
    assert seconds == 10
    assert ranks["Actor 0"] == [Span("update", 8, 9), Span("update", 9, 10)]
    assert ranks["Reward 0"] == [Span("score", 0, 3), Span("score", 1, 2), Span("score", 9, 10)]
    assert busy_seconds(ranks["Reward 0"]) == 4


def test_the_drivers_events_are_left_out_and_an_unfinished_update_ends_no_step():
    roles = enumerate(["Actor", "driver"])
    names = [{"ph": "M", "name": "process_name", "pid": n, "args": {"name": x}} for n, x in roles]
    wait = call(1, "wait for update", 0, 9) | {"args": {}}
    unfinished = call(0, "update", 5, 9) | {"args": {"rank": 0, "unfinished": True}}
    events = [*names, wait, call(0, "update", 1, 4), unfinished]
    assert middle_step({"traceEvents": events}, epochs=1) == (
        {"Actor 0": [Span("update", 0, 3)]},
        3,
    )
