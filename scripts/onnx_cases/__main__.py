"""Write test cases in the layout of ONNX's own, with the results of its reference evaluator.

python -m scripts.onnx_cases KIND FOLDER
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

from . import package, recipes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "kind",
        choices=["graphs", "package", "variants"],
        help="random graphs of many ops, the onnx package's cases, or those in every other opset and element type",
    )
    parser.add_argument("folder", type=Path, help="where they go, in a subfolder KIND that is replaced")
    parser.add_argument("--count", type=int, default=200, help="how many graphs")
    parser.add_argument("--seed", type=int, default=0, help="that of the first graph")
    arguments = parser.parse_args()

    cases = {
        "graphs": map(recipes.generate, range(arguments.seed, arguments.seed + arguments.count)),
        "package": package.cases(),
        "variants": package.variants(),
    }[arguments.kind]
    folder = arguments.folder / arguments.kind
    if folder.exists():
        shutil.rmtree(folder)
    with np.errstate(all="ignore"):
        for case in cases:
            case.write(folder)


main()
