"""Control flow."""

import numpy as np

from ..draw import Draw
from ..job import Job
from .model import Fixed, graph, operators


@operators("If")
def branch(d: Draw, op: str) -> Job:
    text = "y = If(c) <then_branch = t () => (float[] a) { a = Relu(x) }, else_branch = e () => (float[] b) { b = Neg(x) }>"
    return graph(text, c=np.array(d.pick(True, False)), x=d.normal(d.shape()))


@operators("Loop")
def loop(d: Draw, op: str) -> Job:
    trips, width = d.shape(2, 1 / 4)
    body = (
        "b (int64 i, bool c, float[] h) => (bool e, float[] g, float[] o) { e = Identity(c) g = Add(h, x) o = Neg(g) }"
    )
    text = f"last, all = Loop(trips, go, x) <body = {body}>"
    return graph(text, trips=min(trips, 1000), go=Fixed(np.array(True)), x=d.normal((width,)))


@operators("Scan")
def scan(d: Draw, op: str) -> Job:
    x = d.normal(d.shape(2, 1 / 4))
    body = "b (float[] h, float[] row) => (float[] g, float[] o) { g = Add(h, row) o = Neg(g) }"
    return graph(f"last, all = Scan(first, x) <num_scan_inputs = 1, body = {body}>", first=x[0].copy(), x=x)
