"""One page about a run, which needs no network and runs no script."""

import html
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from dataproto import DataProtoError
from trainers.run_folder import METRICS, SAMPLES, TRACE, RunFolder
from trainers.timeline import busy_seconds, middle_step

Log = list[dict[str, Any]]

_CHARTS = {
    "Reward": {"training": "reward/mean", "validation": "val/reward/mean"},
    "KL to the reference": {"KL": "actor/kl"},
    "Policy loss": {"actor": "actor/loss"},
    "Value loss": {"critic": "critic/loss"},
    "Entropy (nats a token)": {"entropy": "response/entropy"},
    "Throughput (tokens a second)": {"tokens": "tokens/per_second"},
    "Response tokens": {name: f"response/tokens/{name}" for name in ("p50", "p90", "p99", "max")},
    "The learner's wait (seconds)": {"wait": "stream/wait", "whole step": "time/step"},
}
# These are shown if they are ever above zero. A step that lacks a key had none.
_COUNTS = {
    "Staleness (steps)": {"mean": "staleness/mean", "max": "staleness/max"},
    "Rejected groups": {"rejected": "stream/rejected"},
    "Failed rewards": {"retries": "queue/retries", "fallbacks": "queue/fallbacks"},
}
_BY_SOURCE = "reward/mean/by/"
_SCORE_KEYS = ("reward/mean", "reward/std", "reward/min", "reward/max")
_LINES_A_CHART = 6
# Keys and sources are the user's text, in which a dollar sign starts no formula.
_MATPLOTLIB: dict[Any, Any] = {"svg.fonttype": "none", "text.parse_math": False}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1120px; margin: 2em auto;
       padding: 0 1em; }
h1 { margin-bottom: 0; } h2 { margin-top: 1.6em; font-size: 1.15em; }
.facts, .charts { display: grid; gap: 12px; }
.facts { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); margin: 1em 0; }
.facts div { background: #f1f4f8; border-radius: 6px; padding: .6em 1em; }
.facts b { display: block; font-size: 1.25em; }
.charts { grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); }
svg { width: 100%; height: auto; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .3em .8em; border-bottom: 1px solid #dde; }
td { white-space: pre-wrap; overflow-wrap: anywhere; font-family: ui-monospace, monospace; }
"""


def write_report(folder: RunFolder) -> Path:
    if not (folder.path / METRICS).is_file() and not (folder.path / "run.json").is_file():
        raise DataProtoError(f"{folder.path} holds no run: it has no {METRICS}.")
    log, samples = folder.read_log(METRICS), folder.read_log(SAMPLES)
    settings = folder.settings() if (folder.path / "run.json").is_file() else {}
    try:
        with matplotlib.rc_context(_MATPLOTLIB):
            timeline = _timeline(folder.path / TRACE, settings.get("epochs", 1))
            page = _page(html.escape(folder.path.resolve().name), settings, log, samples, timeline)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise DataProtoError(f"Cannot chart {folder.path / METRICS}: {error}.") from error
    (folder.path / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder.path / "report.html"


def _page(name: str, settings: dict[str, Any], log: Log, samples: Log, timeline: str) -> str:
    best = next((int(r["val/best_step"]) for r in reversed(log) if "val/best_step" in r), None)
    charts = [_lines(title, keys, log, best) for title, keys in _CHARTS.items()]
    for title, keys in _COUNTS.items():
        if any(record.get(key) for record in log for key in keys.values()):
            zeros = dict.fromkeys(keys.values(), 0)
            charts.append(_lines(title, keys, [zeros | record for record in log], best))
    rewards = "".join(_lines(title, keys, log, best) for title, keys in _reward_charts(log))
    shown = {samples[0]["step"], best, samples[-1]["step"]} if samples else set()
    columns = [*dict.fromkeys(["step", "prompt", "response", "reward", *chain(*samples)])]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{name}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>{_STYLE}</style></head><body>
<h1>{name}</h1>
<div class="facts">{_facts(log, settings, best)}</div>
<div class="charts">{"".join(charts)}</div>
{"<p>A dotted line marks the best step.</p>" if best else ""}
<h2>Timeline of one step</h2>{timeline}
{rewards and f'<h2>Reward by source and by key</h2><div class="charts">{rewards}</div>'}
<h2>Time by phase and rank</h2>{_phases(log)}
<h2>Sample responses</h2>
{_table(columns, ([s.get(key, "") for key in columns] for s in samples if s["step"] in shown))}
<h2>Settings</h2>{_table(("setting", "value"), (i for i in settings.items() if i[1] is not None))}
</body></html>
"""


def _reward_charts(log: Log) -> Iterator[tuple[str, dict[str, str]]]:
    """The title and the lines of a chart of the data sources, and of each extra of the reward."""
    keys = sorted({key.removeprefix("val/") for record in log for key in record})
    sources = [key for key in keys if key.startswith(_BY_SOURCE)]
    for start in range(0, len(sources), _LINES_A_CHART):
        some = {key.removeprefix(_BY_SOURCE): key for key in sources[start:][:_LINES_A_CHART]}
        yield "Reward by source", some
        yield "Validation reward by source", {name: f"val/{key}" for name, key in some.items()}
    for key in keys:
        if key.startswith("reward/") and not key.startswith(_BY_SOURCE) and key not in _SCORE_KEYS:
            yield key, {"training": key, "validation": f"val/{key}"}


def _series(log: Log, key: str) -> dict[int, float]:
    return {record["step"]: float(record[key]) for record in log if record.get(key) is not None}


def _facts(log: Log, settings: dict[str, Any], best: int | None) -> str:
    facts = {"steps logged": f"{log[-1]['step'] if log else 0} of {settings.get('steps', '?')}"}
    if rewards := list(_series(log, "reward/mean").values()):
        facts["reward, first to last"] = f"{rewards[0]:.3g} → {rewards[-1]:.3g}"
    if best is not None:
        facts["best step"] = str(best)
        facts["its validation reward"] = (
            f"{_series(log, 'val/reward/mean').get(best, math.nan):.3g}"
        )
    if totals := list(_series(log, "tokens/total").values()):
        facts["tokens"] = f"{totals[-1]:,.0f}"
    return "".join(f"<div>{k}<b>{html.escape(value)}</b></div>" for k, value in facts.items())


def _lines(title: str, keys: dict[str, str], log: Log, best: int | None) -> str:
    series = {label: points for label, key in keys.items() if (points := _series(log, key))}
    if not series:
        return ""
    axes = _axes(4, 2.7)
    for index, label in enumerate(keys):  # so that a source has one colour in both its charts
        if points := series.get(label, {}):
            is_sparse = len(points) < 20 or len(points) < len(log) / 2
            axes.plot(*zip(*points.items()), "o-" if is_sparse else "-", ms=4, color=f"C{index}")
    if len(keys) > 1 or title.endswith("source"):
        axes.legend(axes.lines, [*map(_short, series)], frameon=False, fontsize="small")
    if best is not None:
        axes.axvline(best, color="gray", linestyle=":")
    axes.set(title=_short(title), xlabel="step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _svg(axes)


def _short(text: str) -> str:
    return text if len(text) <= 36 else f"{text[:15]}…{text[-20:]}"


def _timeline(path: Path, epochs: int) -> str:
    if not path.is_file():
        return "<p>No step has been traced yet.</p>"
    try:
        ranks, seconds = middle_step(json.loads(path.read_bytes()), epochs)
    except (ValueError, LookupError, TypeError):
        return f"<p>{TRACE} is damaged.</p>"
    axes = _axes(12, 1.2 + 0.28 * len(ranks))
    methods = dict.fromkeys(span.method for spans in ranks.values() for span in spans)
    for index, method in enumerate(methods):
        for row, spans in enumerate(ranks.values()):
            bars = [(span.start, span.end - span.start) for span in spans if span.method == method]
            label = None if row else method
            axes.broken_barh(bars, (row - 0.35, 0.7), color=f"C{index}", lw=0, label=label)
    idle = (max(1 - busy_seconds(spans) / seconds, 0) for spans in ranks.values())
    axes.set_yticks(range(len(ranks)), [f"{n}, idle {x:.0%}" for n, x in zip(ranks, idle)])
    axes.set(xlabel="seconds", xlim=(0, seconds), ylim=(len(ranks) - 0.5, -0.5))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return _svg(axes)


def _phases(log: Log) -> str:
    keys = dict.fromkeys(key for record in log for key in record if key.startswith("rank_time/"))
    seconds: dict[str, dict[int, float]] = {}
    for key in keys:
        phase, _, number = key.removeprefix("rank_time/").rpartition("/")
        values = _series(log, key).values()
        seconds.setdefault(phase, {})[int(number)] = sum(values) / len(values)
    if not seconds:
        return "<p>No times are logged yet.</p>"
    axes, ranks = _axes(12, 2.8), sorted({rank for each in seconds.values() for rank in each})
    for index, rank in enumerate(ranks):
        places = [n + 0.8 * ((index + 0.5) / len(ranks) - 0.5) for n in range(len(seconds))]
        heights = [each.get(rank, 0) for each in seconds.values()]
        axes.bar(places, heights, 0.8 / len(ranks), label=f"rank {rank}")
    axes.set_xticks(range(len(seconds)), seconds)
    axes.set_ylabel("mean seconds a step")
    if len(ranks) <= 8:
        axes.legend(frameon=False)
    return _svg(axes)


def _axes(width: float, height: float) -> Any:
    figure = Figure((width, height), layout="tight")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any) -> str:
    text = io.StringIO()
    metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    axes.figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return html.escape(f"{value:.4g}" if isinstance(value, float) else str(value))

    head = "".join(f"<th>{cell(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell(v)}</td>' for v in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"
