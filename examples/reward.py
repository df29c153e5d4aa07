"""Reward functions: `dataproto train ... --reward examples/reward.py:cheerful`."""

import re

CHEERFUL = {"amazing", "beautiful", "best", "fun", "good", "great", "happy", "love", "wonderful"}


def cheerful(prompt, response, row):
    """Up to 1 for cheerful words. The keys beside `score` are logged as metrics."""
    words = re.findall(r"[a-z']+", response.lower())
    return {"score": min(sum(word in CHEERFUL for word in words) / 4, 1.0), "words": len(words)}


def on_topic(prompt, response, row):
    """1 if the response names the `topic` column of its row."""
    return float(row["topic"] in response.lower())


def digits(prompt, response, row):
    """The share of the response's characters that are digits."""
    return sum(character.isdigit() for character in response) / max(len(response), 1)
