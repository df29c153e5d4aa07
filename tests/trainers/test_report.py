import json
import os
import shutil
import sys

import pytest

from tests.trainers.runs import SMALL, train
from trainers.cli import main

ATTACK = "<script>document.title = 'ran'</script></td><img src=x>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The report of a run that was killed in the middle of a line."""
    out = tmp_path_factory.mktemp("report") / "run"
    assert train(out, "--steps", 4, ahead=1, **SMALL) == 0
    with (out / "samples.jsonl").open("a") as file:
        sample = {"step": 5, "prompt": "p", "response": ATTACK, "reward": 0.0, "reward/<img>": "a"}
        print(json.dumps(sample), file=file)
    with (out / "metrics.jsonl").open("a") as file:
        odd = {"reward/mean/by/_$a^$<img>": 1, "val/reward/mean/by/held": 1, "reward/<img>": 1}
        print(json.dumps({"step": 5, "reward/mean": "NaN", "stream/rejected": 2, **odd}), file=file)
        file.write('{"step": 6, "rew')
    assert main(["report", str(out)]) == 0
    return out / "report.html"


def test_the_page_has_every_chart(page):
    text = page.read_text()
    for title in ("Reward", "KL to the", "Policy loss", "Value loss", "Throughput", "rank 1"):
        assert f">{title}" in text
    log = map(json.loads, page.with_name("metrics.jsonl").read_text().splitlines()[:4])
    best = max(log, key=lambda row: row.get("val/reward/mean", 0))["step"]
    assert f"best step<b>{best}</b>" in text
    for title in ("Response tokens", "Staleness", "Rejected groups", "The learner", "reward/exact"):
        assert f">{title}" in text
    for label in ("_$a^$&lt;img&gt;<", "held<", "Actor 0, idle", "Reward 1, idle", "update<"):
        assert f">{label}" in text
    assert "Failed rewards" not in text and "<img" not in text


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium and chromedriver")
def test_a_browser_shows_a_response_as_text_and_fetches_nothing(page, tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = [
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "disable-quic",
    ]
    flags = ["headless", "disable-gpu", "no-first-run", f"user-data-dir={tmp_path}", *quiet]
    for flag in [
        *flags,
        "host-resolver-rules=MAP * ~NOTFOUND",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        browser.get(page.as_uri())
        assert ATTACK in [cell.text for cell in browser.find_elements("tag name", "td")]
        assert (browser.title, browser.find_elements("css selector", "script, img")) == ("run", [])
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_folder_with_no_run(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "holds no run" in capsys.readouterr().err


def test_without_matplotlib_the_extra_is_named(page, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "trainers.report")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", str(page.parent)]) == 1
    assert "Install the extra 'report': run pip install '.[report]'" in capsys.readouterr().err
