"""OpenVINO, with static shapes, tuned for latency."""

import openvino
from peer import Call, Job

VERSION = openvino.__version__.split("-")[0]


def prepare(job: Job) -> Call:
    core = openvino.Core()
    model = core.read_model(job.folder / "model.onnx")
    model.reshape({place: list(x.shape) for place, x in enumerate(job.inputs)})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        "INFERENCE_PRECISION_HINT": "bf16" if job.variant == "bf16" else "f32",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(job.inputs, share_inputs=True, share_outputs=True)[0]
