"""popart's worker and the peer, each in a process of its own, so that they can take turns and have their memory read."""

import json
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from .job import Job, Ready, UnsupportedTypeError, type_name

DTYPES = {type_name(np.dtype(code)): np.dtype(code) for code in "?bhilBHILefd"}
LEAST_CALLS = 3


class Popart:
    def __init__(self, worker: Path, job: Job, inputs: list[np.ndarray], threads: int, folder: Path) -> None:
        (folder / "model.onnx").write_bytes(job.model)
        for index, array in enumerate(inputs):
            array.tofile(folder / f"input_{index}")
        infos = [[type_name(array.dtype), array.shape] for array in inputs]
        request = json.dumps({**job.request, "folder": str(folder), "inputs": infos, "threads": threads})
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([worker, request], stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        self.results = [
            np.fromfile(folder / f"output_{index}", DTYPES[name]).reshape(shape)
            for index, (name, shape) in enumerate(self.answer())
        ]

    def answer(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(self.process.communicate()[1].strip() or "the worker was killed")
        return json.loads(line)

    def turn(self, seconds: float) -> float:
        """The median time of a call."""
        print(seconds, file=self.process.stdin, flush=True)
        return self.answer()

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024

    def close(self) -> None:
        self.process.communicate()


class Peer:
    """It is stopped between its turns, since its idle threads spin."""

    def __init__(self, job: Job, threads: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(job, threads, theirs))
        self.process.start()
        theirs.close()
        answer = self.pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        self.ready: Ready = answer[0]
        self.is_timed: bool = answer[1]
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        assert self.process.pid
        os.kill(self.process.pid, number)

    def turn(self, seconds: float) -> float:
        self.signal(signal.SIGCONT)
        self.pipe.send(seconds)
        median = self.pipe.recv()
        self.signal(signal.SIGSTOP)
        return median

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def serve(job: Job, threads: int, pipe: Connection) -> None:
    try:
        ready = job.set_up_peer(threads)
    except UnsupportedTypeError as error:
        return pipe.send(error)
    pipe.send((replace(ready, call=None), ready.call is not None))
    while (seconds := pipe.recv()) and ready.call:
        pipe.send(median_time(ready.call, seconds))


def median_time(call: Callable[[], Any], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (started := time.perf_counter()) < end or len(times) < LEAST_CALLS:
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
