"""Run a folder of cases, laid out as ONNX's own tests are, through the popart command. All of them must pass.

python -m scripts.onnx_cases FOLDER --published
python -m scripts.onnx_conformance target/debug/popart FOLDER [--only GLOB] [--at-least N] [--flags='--patterns none']
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import onnx

# The error allowed in each type: a share of the expected element, plus a little for sums that cancel. ONNX's own runner
# allows the same share in `float32`. All other types must be exact.
ALLOWED = {"float64": (1e-3, 1e-7), "float32": (1e-3, 1e-5), "float16": (4e-3, 2e-3), "bfloat16": (1.6e-2, 1e-2)}
TIMEOUT_SECONDS = 60


def tensor_files(folder: Path, stem: str) -> list[Path]:
    return [folder / f"{stem}_{index}.pb" for index, _ in enumerate(folder.glob(f"{stem}_*.pb"))]


def arrays_in(path: Path, declared: onnx.TypeProto) -> list[np.ndarray]:
    """Those of a tensor, a sequence or an optional."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        case "optional_type":
            optional = onnx.OptionalProto.FromString(path.read_bytes())
            tensors = [optional.tensor_value] * optional.HasField("tensor_value")
            return [onnx.numpy_helper.to_array(it) for it in [*tensors, *optional.sequence_value.tensor_values]]
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path))]


def outputs_in(folder: Path, graph: onnx.GraphProto) -> list[list[np.ndarray]]:
    return [arrays_in(path, port.type) for path, port in zip(tensor_files(folder, "output"), graph.output, strict=True)]


def mismatch(found: list[list[np.ndarray]], expected: list[list[np.ndarray]]) -> str | None:
    found_types, expected_types = (
        [[f"{it.dtype}{list(it.shape)}" for it in arrays] for arrays in side] for side in (found, expected)
    )
    if found_types != expected_types:
        return f"the outputs are {found_types}, not {expected_types}"
    for index, (ours, theirs) in enumerate(zip(chain(*found), chain(*expected), strict=True)):
        if theirs.dtype.kind in "biu":
            agrees = ours == theirs
        else:
            relative, absolute = ALLOWED.get(theirs.dtype.name, (0, 0))
            agrees = np.isclose(ours.astype(float), theirs.astype(float), relative, absolute, equal_nan=True)
        if not agrees.all():
            at = agrees.argmin()
            return f"element {at} of array {index} is {ours.flat[at]}, not {theirs.flat[at]}"
    return None


def fault(command: Path, flags: list[str], case: Path) -> str | None:
    data = case / "test_data_set_0"
    with tempfile.TemporaryDirectory() as folder:
        words = [str(command), "run", str(case / "model.onnx"), f"--output-dir={folder}", "--output-format=pb", *flags]
        words += [f"--input={path}" for path in tensor_files(data, "input")]
        try:
            subprocess.run(words, check=True, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"it took over {TIMEOUT_SECONDS} s"
        except subprocess.CalledProcessError as error:
            return f"status {error.returncode}: {error.stderr.decode(errors='replace').strip()}"
        graph = onnx.load(case / "model.onnx", load_external_data=False).graph
        return mismatch(outputs_in(Path(folder), graph), outputs_in(data, graph))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", type=Path, help="the popart command")
    parser.add_argument("folder", type=Path, help="it has a folder for each case")
    parser.add_argument("--only", default="*", metavar="GLOB", help="the names of the cases to run")
    parser.add_argument("--at-least", type=int, default=1, metavar="N", help="how many cases there must be")
    parser.add_argument("--flags", type=str.split, default=[], help="more arguments for `popart run`")
    arguments = parser.parse_args()

    cases = sorted(arguments.folder.glob(arguments.only))
    if len(cases) < arguments.at_least:
        parser.error(f"{arguments.folder} has {len(cases)} cases, and should have at least {arguments.at_least}")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        outcomes = threads.map(lambda case: fault(arguments.command, arguments.flags, case), cases)
        faults = [f"{case.name}: {outcome}" for case, outcome in zip(cases, outcomes, strict=True) if outcome]
    print(*faults, f"{len(cases) - len(faults)} of {len(cases)} cases pass", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
