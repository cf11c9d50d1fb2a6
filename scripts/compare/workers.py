"""The processes that take turns.

A worker does its work once and prints a line of JSON: `first_ms` since it began to load, a sample of the `result`, and
its `version`. Then, for each line that gives it a number of seconds, it prints the median milliseconds of a call.
For a stream the number is one of further requests, and it prints their mean.
"""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from works import Work

HERE = Path(__file__).parent


def build() -> Path:
    """Builds popart's worker."""
    command = ["cargo", "build", "--release", "--bench", "compare", "--message-format=json-render-diagnostics"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return next(
        Path(it["executable"]) for it in map(json.loads, lines) if it.get("target", {}).get("name") == "compare"
    )


@dataclass
class First:
    first_ms: float
    result: list[float]
    version: str


class Worker:
    """It has the first `threads` cores, and is stopped between its turns so that it can't spin during another's."""

    def __init__(self, runtime: str, work: Work, folder: Path, threads: int, popart: Path) -> None:
        python = os.environ["POPART_TORCH"] if runtime == "pytorch" else sys.executable
        kinds = {"popart": work.kind, "f32": work.kind, "fixed shape": "repeat", "memory": "memory", "peak": "peak"}
        variant = "f32" if runtime == "f32" else work.variant
        program = [popart, kinds[runtime]] if runtime in kinds else [python, HERE / "peer.py", runtime, work.kind]
        forced = {"POPART_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"} if work.variant == "avx2" else {}
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
        self.name = f"{runtime} on {work.name}"
        self.process = subprocess.Popen(
            ["taskset", "--cpu-list", cores, *map(str, program), str(folder), str(threads), variant],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | forced,
        )

    def first(self) -> First:
        """Waits until it has done the work once."""
        return First(**json.loads(self.answer()))

    def turn(self, length: float) -> float:
        self.process.send_signal(signal.SIGCONT)
        print(length, file=self.process.stdin, flush=True)
        return float(self.answer())

    def answer(self) -> str:
        line = self.process.stdout.readline() if self.process.stdout else ""
        if not line:
            sys.exit(f"{self.name} ended with status {self.process.wait()}")
        self.process.send_signal(signal.SIGSTOP)
        return str(line)

    def status(self, field: str) -> int:
        """A number that the kernel keeps for the process, such as `Threads`."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))

    def idle_ms(self) -> float:
        """The processor time that its threads take in a second with no work, which starts soon after a call."""

        def used_ms() -> float:
            threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
            return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6

        self.turn(0)
        self.process.send_signal(signal.SIGCONT)
        time.sleep(0.01)
        before = used_ms()
        time.sleep(1)
        return used_ms() - before

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()
