"""A bar chart of speed ratios, as SVG."""

import math
from dataclasses import dataclass
from html import escape

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 760, 230, 140, 64, 30
BAR, GAP = 13, 9
COLOURS = ["#1f6fb2", "#8fc1e8", "#2e8b57", "#a5d6b7"]


@dataclass
class Bar:
    group: str
    series: str
    ratio: float
    peer: str


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def chart(bars: list[Bar]) -> str:
    groups, series = list(dict.fromkeys(bar.group for bar in bars)), list(dict.fromkeys(bar.series for bar in bars))
    pitch = BAR * len(series) + GAP
    floor, halves = TOP + pitch * len(groups), math.ceil(2 * max(1, *(bar.ratio for bar in bars)))
    scale = (WIDTH - LEFT - RIGHT) / halves * 2

    parts = [box(0, 0, WIDTH, floor + BOTTOM, "#fff")]
    parts.append(
        text(16, 26, "popart's speed, as a multiple of the fastest peer's", 'font-size="15" font-weight="600"')
    )
    for place, label in enumerate(series):
        parts += [
            box(LEFT + 100 * place, 38, 11, 11, COLOURS[place % len(COLOURS)]),
            text(LEFT + 100 * place + 16, 48, label),
        ]
    for half in range(halves + 1):
        parts.append(box(LEFT + half / 2 * scale, TOP - 4, 1, floor - TOP + 4, "#e2e2e2"))
        parts.append(text(LEFT + half / 2 * scale, floor + 16, f"{half / 2:g}×", 'text-anchor="middle"'))
    for place, group in enumerate(groups):
        parts.append(text(LEFT - 10, TOP + pitch * place + (pitch - GAP) / 2 + 4, group, 'text-anchor="end"'))
    for bar in bars:
        place = series.index(bar.series)
        y = TOP + pitch * groups.index(bar.group) + BAR * place
        parts.append(box(LEFT, y, bar.ratio * scale, BAR - 1, COLOURS[place % len(COLOURS)]))
        parts.append(
            text(LEFT + max(bar.ratio, 1) * scale + 6, y + 10, f"{bar.ratio:.2f}× {bar.peer}", 'font-size="11"')
        )
    parts.append(box(LEFT + scale, TOP - 4, 1, floor - TOP + 4, "#222"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {floor + BOTTOM}" width="{WIDTH}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="12" fill="#222">', *parts, "</svg>\n"])
