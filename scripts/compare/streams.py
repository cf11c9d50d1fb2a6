"""Streams of requests, each with a length or data of its own.

A request is a list of arrays. A decoder's requests leave out the cache, which is the rest of the result before.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Random = np.random.Generator
Requests = Callable[[Random, int], list[Array]]
"""Makes the request of some number."""

# The tokens in a decoder's cache at its first request.
PROMPT = 32


def sentence(random: Random, _: int) -> list[Array]:
    ids = random.integers(1000, 20000, (1, random.integers(8, 129)))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def sequence(random: Random, _: int) -> list[Array]:
    return [random.integers(0, 5000, (1, random.integers(8, 101)))]


def picture(size: int) -> Requests:
    return lambda random, _: [random.standard_normal((1, 3, size, size), dtype=np.float32)]


def scored_boxes(random: Random, _: int) -> list[Array]:
    """The centres and sizes of 8,400 boxes, and their scores for 80 classes, of which about 400 are over 0.25."""
    boxes = np.concatenate([random.uniform(0, 640, (1, 8400, 2)), random.uniform(20, 200, (1, 8400, 2))], 2)
    scores = random.random((1, 80, 8400), np.float32)
    return [boxes.astype(np.float32), np.where(random.random(scores.shape) < 8e-4, scores, scores / 5)]


def piper_phonemes(random: Random, _: int) -> list[Array]:
    """Phonemes with a pad after each, between the marks for start and end. The noise is off, so that results compare."""
    spoken = random.integers(14, 60, random.integers(15, 46))
    ids = np.concatenate([[1, 0], np.stack([spoken, np.zeros_like(spoken)], 1).ravel(), [2]])
    return [ids[None], np.array([ids.size]), np.array([0, 1, 0], np.float32)]


def kokoro_phonemes(random: Random, _: int) -> list[Array]:
    ids = np.pad(random.integers(43, 69, random.integers(8, 23)), 1)
    return [ids[None], random.standard_normal((1, 256), dtype=np.float32) / 10, np.ones(1, np.float32)]


def token(random: Random, cached: int) -> list[Array]:
    return [random.integers(0, 49152, (1, 1)), np.ones((1, cached + 1), np.int64), np.array([[cached]])]


def token_and_cache(random: Random, cached: int, layers: int, heads: int) -> list[Array]:
    cache = [random.standard_normal((1, heads, cached, 64), dtype=np.float32) for _ in range(2 * layers)]
    return token(random, cached) + cache


def decoding(layers: int, heads: int) -> Requests:
    return lambda random, number: (
        token(random, PROMPT + number) if number else token_and_cache(random, PROMPT, layers, heads)
    )


def without_positions(requests: Requests) -> Requests:
    """For a decoder that counts its positions itself."""
    return lambda random, number: [array for place, array in enumerate(requests(random, number)) if place != 2]
