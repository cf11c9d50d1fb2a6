"""Sequences and optionals. Each model makes one from tensors and takes a tensor out, as exporters' models do."""

import numpy as np

from ..draw import Draw
from ..job import Job
from .model import graph, operators

PAIR = "s = SequenceConstruct(a, b)"
JOINED = "y = ConcatFromSequence <axis = {axis}> (t)"
TEXTS = {
    "SequenceConstruct": f"t = SequenceConstruct(a, b, a) {JOINED}",
    "SequenceEmpty": f"e = SequenceEmpty() s = SequenceInsert(e, a) t = SequenceInsert(s, b) {JOINED}",
    "SequenceInsert": f"{PAIR} t = SequenceInsert(s, b, first) {JOINED}",
    "SequenceErase": f"s = SequenceConstruct(a, b, a) t = SequenceErase(s, first) {JOINED}",
    "SequenceAt": f"{PAIR} y = SequenceAt(s, first)",
    "SequenceLength": f"{PAIR} y = SequenceLength(s)",
    "SequenceMap": f"{PAIR} t = SequenceMap <body = f (float[] x) => (float[] z) {{{{ z = Neg(x) }}}}> (s) {JOINED}",
    "ConcatFromSequence": f"{PAIR} y = ConcatFromSequence <axis = {{axis}}, new_axis = 1> (s)",
    "SplitToSequence": "s = SplitToSequence <axis = {axis}> (a) y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
    "Optional": "o = Optional(a) x = OptionalGetElement(o) y = Add(x, b)",
    "OptionalGetElement": "o = Optional(a) y = OptionalGetElement(o)",
    "OptionalHasElement": "o = Optional(a) y = OptionalHasElement(o)",
}


@operators(" ".join(TEXTS))
def sequence(d: Draw, op: str) -> Job:
    shape = d.shape(share=1 / 2)
    text = TEXTS[op].format(axis=int(np.argmin(shape)) if op == "SplitToSequence" else d.axis(len(shape)))
    return graph(text, a=d.normal(shape), b=d.normal(shape), first=0)
