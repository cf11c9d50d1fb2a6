"""Single nodes of `ai.onnx.ml`, with the results of onnxruntime. It must run every one of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from ..runtimes import run_onnxruntime
from .case import Case, describe
from .draw import Call, Callers, Dice, call

FEATURES = 4
MODES = [f"BRANCH_{test}" for test in "LEQ LT GTE GT EQ NEQ MEMBER".split()]
OPSETS = {"LabelEncoder": 4, "TreeEnsemble": 5}
Lists = defaultdict[str, list[Any]]

CALLERS = Callers[Callable[[Dice], Call]]()
calls = CALLERS.register


def floats(d: Dice, *shape: int) -> list[float]:
    return [float(it) for it in d.numbers.normal(size=shape).flat]


def rows(d: Dice, *types: str) -> np.ndarray:
    return d.numbers.normal(0, 2, (d.pick(1, 3, 8, 45), FEATURES)).astype(d.pick("float32", "float32", *types))


def coarse_rows(d: Dice, *types: str) -> np.ndarray:
    """Features that often equal a threshold or a key, or are missing."""
    x = rows(d, *types)
    odd = d.numbers.choice([np.nan, np.nan, np.inf, -np.inf] if x.dtype.kind == "f" else [0], x.shape)
    return np.where(d.numbers.random(x.shape) < 0.2, odd, np.round(x)).astype(x.dtype)


def labels(d: Dice, count: int) -> list[int]:
    return list(d.pick(range(count), d.random.sample(range(-5, 50), count)))


def transform(d: Dice, scores: int) -> str | None:
    """onnxruntime overlooks that of a single score."""
    return d.word("NONE SOFTMAX LOGISTIC SOFTMAX_ZERO") if scores > 1 else None


@calls("Scaler")
def scaler(d: Dice) -> Call:
    count = d.pick(1, FEATURES)
    return call(rows(d, "float64", "int64", "int32"), offset=floats(d, count), scale=floats(d, count))


@calls("Normalizer")
def normalizer(d: Dice) -> Call:
    x = rows(d, "float64", "int64")
    x[1:2] = 0
    return call(d.pick(x, x, x[0]), norm=d.pick("MAX", "L1", "L2"))


@calls("Binarizer")
def binarizer(d: Dice) -> Call:
    return call(rows(d), threshold=d.real())


@calls("Imputer")
def imputer(d: Dice) -> Call:
    x, count = coarse_rows(d, "int64"), d.pick(1, FEATURES)
    if x.dtype.kind == "i":
        return call(x, imputed_value_int64s=labels(d, count), replaced_value_int64=d.pick(0, 1))
    return call(x, imputed_value_floats=floats(d, count), replaced_value_float=d.pick(np.nan, 1.0))


@calls("ArrayFeatureExtractor")
def extractor(d: Dice) -> Call:
    x = rows(d, "float64", "int64")
    return call(d.pick(x, x[0], x[None]), d.numbers.integers(0, FEATURES, d.pick((), (3,), (2, 1))))


@calls("FeatureVectorizer")
def vectorizer(d: Dice) -> Call:
    x = rows(d, "int64")
    return call(x, x[:, :2] + 1, inputdimensions=[d.between(3, 5), d.between(1, 3)])


@calls("OneHotEncoder")
def one_hot(d: Dice) -> Call:
    return call(rows(d, "float64", "int64"), cats_int64s=d.random.sample(range(-3, 4), 4))


@calls("LabelEncoder")
def label_encoder(d: Dice) -> Call:
    x, keys = coarse_rows(d, "int64"), d.random.sample(range(-6, 7), d.between(1, 11))
    settings: dict[str, Any] = {"keys_int64s": keys}
    if x.dtype.kind == "f":
        settings = {"keys_floats": [d.pick(np.nan, np.inf, 0.5), *map(float, keys[1:])]}
    if d.flag():
        return call(x, **settings, values_floats=floats(d, len(keys)), default_float=d.real())
    return call(x, **settings, values_int64s=labels(d, len(keys)), default_int64=d.maybe(77))


@calls("LinearRegressor")
def linear_regressor(d: Dice) -> Call:
    targets = d.between(1, 3)
    weights = {"coefficients": floats(d, targets, FEATURES), "intercepts": d.maybe(floats(d, targets))}
    return call(rows(d), **weights, targets=targets, post_transform=transform(d, targets))


@calls("LinearClassifier")
def linear_classifier(d: Dice) -> Call:
    scores = d.between(1, 4)
    weights = {"coefficients": floats(d, scores, FEATURES), "intercepts": floats(d, scores)}
    x, classes = rows(d, "float64", "int64"), labels(d, max(scores, 2))
    return call(x, **weights, classlabels_ints=classes, post_transform=transform(d, scores), outputs=2)


def kernel(d: Dice, vectors: int) -> dict[str, Any]:
    return {
        "kernel_type": d.pick("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.1, d.pick(0.0, 0.5), d.pick(2.0, 3.0, 4.0)],
        "support_vectors": floats(d, vectors, FEATURES) or None,
    }


@calls("SVMRegressor")
def svm_regressor(d: Dice) -> Call:
    vectors = d.pick(0, 3, 20)
    weights = {"coefficients": floats(d, vectors or FEATURES), "rho": floats(d, 1), **kernel(d, vectors)}
    return call(rows(d), **weights, n_supports=vectors, one_class=d.flag())


@calls("SVMClassifier")
def svm_classifier(d: Dice) -> Call:
    counts = [d.between(1, 4) for _ in range(d.pick(2, 2, 3, 5))]
    pairs = len(counts) * (len(counts) - 1) // 2
    weights = {"coefficients": floats(d, len(counts) - 1, sum(counts)), "rho": floats(d, pairs)}
    if d.flag():
        weights |= {"prob_a": floats(d, pairs), "prob_b": floats(d, pairs)}
    classes = {"vectors_per_class": counts, "classlabels_ints": labels(d, len(counts))}
    return call(rows(d), **weights, **classes, **kernel(d, sum(counts)), outputs=2)


def add(lists: Lists, prefix: str, **items: Any) -> None:
    for name, item in items.items():
        lists[f"{prefix}_{name}"].append(item)


def trees_by_ids(d: Dice, prefix: str, votes: Callable[[], Iterable[tuple[int, float]]]) -> Lists:
    lists: Lists = defaultdict(list)
    for tree in range(d.pick(1, 3, 8, 19)):
        depths = [0]
        for node, depth in enumerate(depths):
            is_leaf = d.between(0, 5) < depth + (tree == 2)
            children = [0, 0] if is_leaf else [len(depths), len(depths) + 1]
            depths += [] if is_leaf else [depth + 1] * 2
            add(lists, "nodes", treeids=tree, nodeids=node, truenodeids=children[0], falsenodeids=children[1])
            add(lists, "nodes", modes="LEAF" if is_leaf else d.pick(*MODES[:-1]), featureids=d.between(0, FEATURES - 1))
            add(lists, "nodes", values=d.between(-4, 4) / 2, missing_value_tracks_true=d.between(0, 1))
            for target, weight in votes() if is_leaf else []:
                add(lists, prefix, treeids=tree, nodeids=node, ids=target, weights=weight)
    return lists


@calls("TreeEnsembleRegressor")
def tree_regressor(d: Dice) -> Call:
    targets = d.pick(1, 1, 3)
    settings = {"aggregate_function": d.word("SUM AVERAGE MIN MAX"), "base_values": d.maybe(floats(d, targets))}

    def votes() -> Iterable[tuple[int, float]]:
        """onnxruntime leaves out the base value of a target that has no vote."""
        voted = range(targets) if settings["base_values"] else {d.between(0, targets - 1) for _ in range(3)}
        return [(target, floats(d, 1)[0]) for target in voted]

    lists = trees_by_ids(d, "target", votes)
    return call(coarse_rows(d, "float64"), **lists, **settings, n_targets=targets, post_transform=transform(d, targets))


@calls("TreeEnsembleClassifier")
def tree_classifier(d: Dice) -> Call:
    classes, is_forest = d.pick(2, 2, 3, 9), d.flag()
    scores = 1 if classes == 2 else classes
    lists = trees_by_ids(d, "class", lambda: enumerate(d.numbers.uniform(0 if is_forest else -1, 0.4, scores)))
    settings = {"base_values": floats(d, scores), "post_transform": "LOGISTIC" if scores == 1 else transform(d, scores)}
    x = coarse_rows(d, "float64", "int64")
    return call(x, **lists, **({} if is_forest else settings), classlabels_int64s=labels(d, classes), outputs=2)


@calls("TreeEnsemble")
def tree_ensemble(d: Dice) -> Call:
    x, targets, members = coarse_rows(d, "float64"), d.pick(1, 3), list[float]()
    lists: Lists = defaultdict(list)

    def grow(depth: int) -> tuple[int, int]:
        """Whether it is a leaf, and its position."""
        if d.between(0, 4) < depth:
            add(lists, "leaf", targetids=d.between(0, targets - 1), weights=floats(d, 1)[0])
            return 1, len(lists["leaf_weights"]) - 1
        (is_true_leaf, true), (is_false_leaf, false), mode = grow(depth + 1), grow(depth + 1), d.between(0, 6)
        add(lists, "nodes", trueleafs=is_true_leaf, truenodeids=true, falseleafs=is_false_leaf, falsenodeids=false)
        add(lists, "nodes", modes=mode, featureids=d.between(0, FEATURES - 1), splits=d.between(-4, 4) / 2)
        members.extend([*d.random.sample(range(-3, 5), d.between(1, 3)), np.nan] * (MODES[mode] == "BRANCH_MEMBER"))
        return 0, len(lists["nodes_modes"]) - 1

    settings: dict[str, Any] = {"tree_roots": [grow(0)[1] for _ in range(d.pick(1, 4, 11))], **lists}
    typed = {"nodes_splits": lists["nodes_splits"], "leaf_weights": lists["leaf_weights"], "membership_values": members}
    settings |= {name: onnx.numpy_helper.from_array(np.array(it, x.dtype)) for name, it in typed.items() if it}
    settings["nodes_modes"] = onnx.numpy_helper.from_array(np.array(lists["nodes_modes"], np.uint8))
    # onnxruntime has the numbers of the softmax and the logistic function the wrong way round.
    chosen = {"aggregate_function": d.between(0, 3), "post_transform": d.pick(0, 3) * (targets > 1)}
    return call(x, **settings, **chosen, n_targets=targets)


def cases(seeds: Iterable[int]) -> Iterator[Case]:
    for seed in seeds:
        for op, caller in CALLERS.items():
            drawn = caller(Dice(op, seed))
            inputs = {f"x{at}": np.asarray(array) for at, array in enumerate(drawn.operands)}
            names = [f"y{at}" for at in range(drawn.outputs or 1)]
            node = onnx.helper.make_node(op, list(inputs), names, domain="ai.onnx.ml", **drawn.settings)
            outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in names]
            graph = onnx.helper.make_graph([node], op, [describe(*it) for it in inputs.items()], outputs)
            opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", OPSETS.get(op, 3))]
            model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
            yield Case(f"{op}_{seed}", model, inputs, run_onnxruntime(model.SerializeToString())(inputs))
