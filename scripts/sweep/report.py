"""Tables of rows, the worst first."""

import re
from pathlib import Path
from statistics import geometric_mean

from .measure import Row

FLOOR = 0.8
MIB = 1 << 20
# Ten times the data can fall out of a cache, so time may grow this much more than the job or the peer's time does.
TIME_SLACK = 3
# Memory may be this many times the inputs and outputs, on top of what the process needs anyway.
MEMORY_SLACK, PROCESS_BYTES = 8, 32 * MIB


def timed(rows: list[Row]) -> list[Row]:
    return sorted((row for row in rows if row.peer_seconds and not row.fault), key=lambda row: row.speed)


def mean(rows: list[Row]) -> str:
    return f"{geometric_mean(row.speed for row in rows):.2f}×"


def summary(title: str, rows: list[Row]) -> str:
    rows = timed(rows)
    kinds = [f"{mean([row for row in rows if row.kind == kind])} {kind}" for kind in sorted({it.kind for it in rows})]
    slow = sum(row.speed < FLOOR for row in rows)
    return f"| {title} | {len(rows)} | **{mean(rows)}** | {', '.join(kinds)} | {slow} |" if rows else ""


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.3g} ms"


def table(rows: list[Row]) -> list[str]:
    lines = ["| Op | Inputs | popart | Peer | Speed | Peak MiB |", "|---|---|--:|--:|--:|--:|"]
    for row in rows:
        cells = [row.op, f"`{row.description}`", duration(row.seconds), duration(row.peer_seconds)]
        lines.append(f"| {' | '.join(cells)} | {row.speed:.2f}× | {row.peak_bytes / MIB:.0f} |")
    return lines


def figures(suites: dict[str, list[Row]], worst: int) -> str:
    """Each suite's mean, and then each suite's worst rows."""
    lines = [f"| Ops | Rows | Geometric mean | By shape | Rows under {FLOOR}× |", "|---|--:|--:|---|--:|"]
    lines += filter(None, (summary(title, rows) for title, rows in suites.items()))
    for title, rows in suites.items():
        if timed(rows):
            lines += ["", f"{title}, the worst rows:", "", *table(timed(rows)[:worst])]
    return "\n".join(lines)


def publish(page: Path, text: str) -> None:
    marked = re.compile(r"(?<=<!-- sweep -->\n).*(?=\n<!-- end of sweep -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: text, page.read_text()))


def growth_fault(usual: Row, larger: Row) -> str:
    """What is wrong with how an op grows, if anything."""
    if fault := usual.fault or larger.fault:
        return fault
    job = max(larger.job_bytes / usual.job_bytes, larger.peer_seconds / usual.peer_seconds if usual.peer_seconds else 0)
    if larger.seconds / usual.seconds > TIME_SLACK * max(job, 10):
        return f"time went from {duration(usual.seconds)} to {duration(larger.seconds)}, for {job:.0f} times the job"
    if larger.peak_bytes > PROCESS_BYTES + MEMORY_SLACK * larger.job_bytes:
        return f"{larger.peak_bytes / MIB:.0f} MiB for inputs and outputs of {larger.job_bytes / MIB:.0f}"
    return ""
