"""What was measured, as a table, as notes and as the figures of docs/performance.md."""

import json
import math
import os
import statistics
import sys
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from chart import Bar, chart
from works import DECODERS, HAS_AVX512, LOAD, PROCESSOR, RUNTIMES, TINY, TRAINERS, WORKS, Work

PEERS = ("onnxruntime", "openvino", "pytorch", "jax")
NAMES = {
    "openvino": "OpenVINO",
    "pytorch": "PyTorch",
    "jax": "JAX",
    "f32": "popart in `f32`",
    "fixed shape": "popart at a fixed shape",
    "memory": "a bare pass over memory",
}
# The arithmetic in one call of the worker that measures the peak.
PEAK_GFLOP = 0.1


@dataclass
class Measurement:
    work: Work
    threads: int
    turns: dict[str, list[float]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    started_threads: int = 0
    idle_ms: float | None = None
    model_bytes: int = 0
    midway_bytes: int = 0

    def add(self, runtime: str, ms: float) -> None:
        self.turns.setdefault(runtime, []).append(ms)

    def keep(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.work.name}.{self.threads}.json").write_text(json.dumps(vars(self) | {"work": None}))

    def ms(self, runtime: str) -> float:
        return (statistics.mean if self.work.requests else statistics.median)(self.turns[runtime])

    def fastest_peer(self) -> str:
        return min((peer for peer in self.work.peers if peer != "fixed shape"), key=self.ms)

    def ratio(self) -> float:
        """The ratio of the times as the table shows them, so that a row agrees with itself."""
        return shown(self.ms(self.fastest_peer())) / shown(self.ms("popart"))

    def peak_gflops(self) -> float:
        """From the best turn, since threads that were long stopped can share a core for a while."""
        return PEAK_GFLOP / min(self.turns["peak"]) * 1e3

    def notes(self) -> list[str]:
        if self.errors:
            errors = " and ".join(
                f"{error:.1e} for {name(runtime)}" for runtime, error in self.errors.items() if runtime != "f32"
            )
            return [f"- {self.work.title}: the largest error is {errors}, as a share of the largest `f32` output."]
        if self.work is LOAD:
            ours, theirs = self.peak_bytes["popart"], self.peak_bytes[self.fastest_peer()]
            size = f"{ours / 2**20:.0f} MiB, arena and code included: {ours / self.model_bytes:.2f}× its file"
            other = f"onnxruntime's is {theirs / 2**20:.0f} MiB, Python included"
            notes = [f"- MiniLM's peak memory on {threads(self.threads)} is {size}. {other}."]
            if self.idle_ms is not None:
                notes.append(
                    f"- Idle for a second, with {threads(self.threads)}, it took {self.idle_ms:.1f} ms of CPU time."
                )
            return notes
        if self.work is TINY and self.threads > 1:
            return [f"- With {threads(self.threads)} allowed, the one addition started {self.started_threads} of them."]
        return []


def recall(folder: Path) -> list[Measurement]:
    """What has been kept, in the table's order."""
    files = [(work, sorted(folder.glob(f"{work.name}.*.json"))) for work in WORKS]
    if missing := [work.name for work, paths in files if not paths]:
        sys.exit(f"nothing is published until these are measured too: {' '.join(missing)}")
    return [Measurement(**json.loads(path.read_text()) | {"work": work}) for work, paths in files for path in paths]


def name(runtime: str) -> str:
    return NAMES.get(runtime, runtime)


def threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def shown(ms: float) -> float:
    return float(f"{ms:.3g}")


def duration(ms: float) -> str:
    value, unit = (shown(ms), "ms") if ms >= 0.1 else (shown(ms) * 1e3, "µs")
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f} {unit}"


def table_head(found: Measurement) -> str:
    last = "Peak MiB: midway, at the end, onnxruntime's" if found.work.requests else "Share of peak"
    return f"| Work | Threads | popart | Peers | Speed | {last} |\n|---|--:|--:|---|--:|--:|"


def row(found: Measurement) -> str:
    work, ratio = found.work, found.ratio()
    peers = ", ".join(f"{name(peer)} {duration(found.ms(peer))}" for peer in sorted(work.peers, key=found.ms))
    last = f"{work.gflop / found.ms('popart') * 1e3 / found.peak_gflops():.0%}" if work.gflop else ""
    if work.requests:
        peaks = (found.midway_bytes, found.peak_bytes["popart"], found.peak_bytes["onnxruntime"])
        last = ", ".join(f"{peak / 2**20:.0f}" for peak in peaks)
    return f"| {work.title} | {found.threads} | {duration(found.ms('popart'))} | {peers} | **{ratio:.2f}×** | {last} |"


def machine(measurements: list[Measurement]) -> str:
    peaks: dict[int, list[float]] = {}
    for found in measurements:
        if found.work.gflop:
            peaks.setdefault(found.threads, []).append(found.peak_gflops())
    peak = " and ".join(f"{statistics.median(rates):.0f} GFLOP/s on {threads(count)}" for count, rates in peaks.items())
    versions = {runtime: version for found in measurements for runtime, version in found.versions.items()}
    peers = ", ".join(f"{name(peer)} {versions[peer]}" for peer in PEERS)
    processor = f"{PROCESSOR.get('model name', 'an unnamed processor')} (family {PROCESSOR.get('cpu family', '?')})"
    flags = PROCESSOR.get("flags", "")
    features = {"AVX-512": HAS_AVX512, "VNNI": "_vnni" in flags, "bf16 instructions": "avx512_bf16" in flags}
    vectors, integers, halves = (feature if has else f"no {feature}" for feature, has in features.items())
    return (
        f"Measured on {os.cpu_count()} cores of {processor}, with {vectors}, {integers} and {halves}.\n"
        f"The peers were {peers}.\nThe measured peak was {peak}."
    )


def publish(measurements: list[Measurement], docs: Path) -> None:
    notes = dict.fromkeys(note for found in measurements for note in found.notes())
    tables = ["\n".join([head, *map(row, rows)]) for head, rows in groupby(measurements, table_head)]
    figures = "\n\n".join([machine(measurements), *tables, "\n".join(notes)])
    page, start, end = docs / "performance.md", "<!-- figures -->", "<!-- end of figures -->"
    before, after = page.read_text().split(start)[0], page.read_text().split(end)[1]
    page.write_text(f"{before}{start}\n{figures}\n{end}{after}")

    # These have two peers each, and scales that are alike.
    charted = [it for it in measurements if it.work.peers in (RUNTIMES, DECODERS, TRAINERS)]
    bars = [Bar(it.work.title, threads(it.threads), it.ratio(), name(it.fastest_peer())) for it in charted]
    (docs / "images").mkdir(exist_ok=True)
    (docs / "images/speed.svg").write_text(chart(bars))
