"""Write test cases in the layout of ONNX's own, with the results of its reference evaluator or of onnxruntime.

python -m scripts.onnx_cases FOLDER [--graphs N] [--nodes N] [--contrib N] [--ml N] [--published] [--variants] [--smooth]
"""

import argparse
import itertools
import warnings
from pathlib import Path

import numpy as np

from . import contrib, ml, nodes, package, recipes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where they go; it must be new or empty")
    parser.add_argument("--graphs", type=int, default=0, metavar="N", help="random graphs of many ops")
    parser.add_argument("--nodes", type=int, default=0, metavar="N", help="tries at a random node of each op")
    parser.add_argument("--contrib", type=int, default=0, metavar="N", help="nodes of each of onnxruntime's own ops")
    parser.add_argument("--ml", type=int, default=0, metavar="N", help="nodes of each op of ai.onnx.ml")
    parser.add_argument("--published", action="store_true", help="ONNX's own, as the onnx package defines them")
    parser.add_argument("--variants", action="store_true", help="those, and again in each other opset and element type")
    parser.add_argument("--smooth", action="store_true", help="floats without ties or extremes, to check gradients")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*")):
        parser.error(f"{arguments.folder} isn't empty")

    graphs = (recipes.generate(arguments.seed + at, arguments.smooth) for at in range(arguments.graphs))
    singles = nodes.cases(range(arguments.seed, arguments.seed + arguments.nodes), arguments.smooth)
    contributed = contrib.cases(range(arguments.seed, arguments.seed + arguments.contrib))
    classical = ml.cases(range(arguments.seed, arguments.seed + arguments.ml))
    published = package.cases(arguments.variants) if arguments.published or arguments.variants else []
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for case in itertools.chain(graphs, singles, contributed, classical, published):
            case.write(arguments.folder)


if __name__ == "__main__":
    main()
