"""onnxruntime, with all its graph optimisations."""

from typing import Any

import numpy as np
import onnxruntime
from peer import DECODED_TOKENS, Call, Job

VERSION = onnxruntime.__version__


def prepare(job: Job) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, 3
    session = onnxruntime.InferenceSession(job.folder / "model.onnx", options, ["CPUExecutionProvider"])
    names, outputs = [port.name for port in session.get_inputs()], [port.name for port in session.get_outputs()]
    if job.kind == "decode":
        return lambda: decode(session, names, job.inputs[0])
    if job.kind == "stream":
        return server(session, names)
    feed = dict(zip(names, job.inputs, strict=True))
    return lambda: session.run(outputs, feed)[0]


def server(session: Any, names: list[str]) -> Call:
    cache: list[Any] = []

    def serve(request: list[Any]) -> Any:
        result, *cache[:] = session.run(None, dict(zip(names, request + cache, strict=False)))
        return result

    return serve


def decode(session: Any, names: list[str], token: Any) -> list[int]:
    tokens, past = [], [np.zeros((1, 12, 0, 64), np.float32)] * (len(names) - 3)
    for position in range(DECODED_TOKENS):
        inputs = [token, np.ones((1, position + 1), np.int64), np.array([[position]]), *past]
        logits, *past = session.run(None, dict(zip(names, inputs, strict=True)))
        token = logits.argmax(-1)
        tokens.append(token.item())
    return tokens
