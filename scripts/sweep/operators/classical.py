"""The operators of `ai.onnx.ml`."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from ..draw import Draw
from ..job import Job
from .model import Fixed, node, operators


def table(d: Draw, share: float = 1) -> np.ndarray:
    """Rows of features."""
    features = d.between(1, 4) if d.kind == "thin" else d.length(d.between(8, 100))
    return d.normal((d.length(d.elements * share / features), features))


def floats(d: Draw, count: int, deviation: float = 1) -> list[float]:
    return d.normal((count,), deviation=deviation).tolist()


@operators("Scaler Imputer Binarizer Normalizer")
def preprocessor(d: Draw, op: str) -> Job:
    x = table(d)
    one, other = floats(d, x.shape[1]), floats(d, x.shape[1])
    settings: dict[str, dict[str, Any]] = {
        "Scaler": {"offset": one, "scale": other},
        "Imputer": {"imputed_value_floats": one, "replaced_value_float": np.nan},
        "Binarizer": {"threshold": 0.5},
        "Normalizer": {"norm": d.pick("MAX", "L1", "L2")},
    }
    return node(op, np.where(x > 1, np.nan, x) if op == "Imputer" else np.abs(x), **settings[op])


@operators("ArrayFeatureExtractor")
def extractor(d: Draw, op: str) -> Job:
    x = table(d)
    return node(op, x, Fixed(d.indices((d.between(1, x.shape[1]),), x.shape[1])))


@operators("FeatureVectorizer")
def vectorizer(d: Draw, op: str) -> Job:
    x = table(d, 1 / 2)
    return node(op, x, -x, inputdimensions=[x.shape[1]] * 2)


@operators("OneHotEncoder")
def one_hot(d: Draw, op: str) -> Job:
    rows, categories = table(d).shape
    return node(op, d.indices((rows,), categories), cats_int64s=d.order(categories))


@operators("LabelEncoder")
def label_encoder(d: Draw, op: str) -> Job:
    keys = [3 * key for key in d.order(d.pick(3, 20, 500))]
    return node(
        op, 3 * d.indices(d.shape(1, 1 / 4), len(keys) + 1), keys_int64s=keys, values_floats=floats(d, len(keys))
    )


@operators("CategoryMapper")
def category_mapper(d: Draw, op: str) -> Job:
    count = d.pick(3, 20, 500)
    return node(
        op, d.indices(d.shape(1, 1 / 16), count), cats_int64s=d.order(count), cats_strings=list(map(str, range(count)))
    )


@operators("ZipMap")
def zip_map(d: Draw, op: str) -> Job:
    x = table(d, 1 / 16)
    return node(op, x, classlabels_int64s=list(range(x.shape[1])))


@operators("LinearRegressor LinearClassifier")
def linear(d: Draw, op: str) -> Job:
    x, scores = table(d), d.pick(1, 3, 10)
    weights: dict[str, Any] = {"coefficients": floats(d, scores * x.shape[1]), "intercepts": floats(d, scores)}
    if op == "LinearRegressor":
        return node(op, x, **weights, targets=scores)
    transform = "SOFTMAX" if scores > 1 else "NONE"
    return node(op, x, **weights, classlabels_ints=list(range(max(scores, 2))), post_transform=transform, outputs=2)


@operators("SVMRegressor SVMClassifier")
def svm(d: Draw, op: str) -> Job:
    x, classes, each = table(d, 1 / 64), d.pick(2, 3, 5), d.between(10, 100)
    kernel: dict[str, Any] = {
        "kernel_type": d.pick("RBF", "RBF", "LINEAR", "POLY", "SIGMOID"),
        "kernel_params": [1 / x.shape[1], 0.5, 3.0],
        "support_vectors": floats(d, classes * each * x.shape[1]),
    }
    if op == "SVMRegressor":
        return node(op, x, **kernel, coefficients=floats(d, classes * each), rho=[0.5], n_supports=classes * each)
    kernel |= {"coefficients": floats(d, (classes - 1) * classes * each), "rho": floats(d, sum(range(classes)))}
    return node(op, x, **kernel, vectors_per_class=[each] * classes, classlabels_ints=list(range(classes)), outputs=2)


@operators("TreeEnsembleRegressor TreeEnsembleClassifier")
def trees_by_ids(d: Draw, op: str) -> Job:
    """Full trees, whose nodes are numbered level by level."""
    x, count, leaves = table(d, 1 / 32), d.between(20, 200), 2 ** d.between(3, 8)
    tree, place = np.divmod(np.arange(count * (2 * leaves - 1)), 2 * leaves - 1)
    is_leaf = place >= leaves - 1
    prefix, scores = ("target", 1) if op == "TreeEnsembleRegressor" else ("class", d.pick(3, 10))
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": place,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": d.indices(tree.shape, x.shape[1]),
        "nodes_values": d.normal(tree.shape),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * place + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * place + 2),
        f"{prefix}_treeids": tree[is_leaf],
        f"{prefix}_nodeids": place[is_leaf],
        f"{prefix}_ids": tree[is_leaf] % scores,
        f"{prefix}_weights": d.normal((count * leaves,)),
    }
    settings: dict[str, Any] = {name: array.tolist() for name, array in lists.items()}
    if op == "TreeEnsembleRegressor":
        return node(op, x, **settings, n_targets=1)
    return node(op, x, **settings, classlabels_int64s=list(range(scores)), post_transform="SOFTMAX", outputs=2)


@operators("TreeEnsemble")
def tree_ensemble(d: Draw, op: str) -> Job:
    x, count, leaves = table(d, 1 / 32), d.between(20, 200), 2 ** d.between(3, 8)
    tree, place = np.divmod(np.arange(count * (leaves - 1)), leaves - 1)
    settings: dict[str, Any] = {
        "tree_roots": list(range(0, len(tree), leaves - 1)),
        "nodes_featureids": d.indices(tree.shape, x.shape[1]).tolist(),
        "nodes_splits": numpy_helper.from_array(d.normal(tree.shape)),
        "nodes_modes": numpy_helper.from_array(np.zeros(len(tree), np.uint8)),
        "leaf_targetids": [0] * (count * leaves),
        "leaf_weights": numpy_helper.from_array(d.normal((count * leaves,))),
    }
    for side, child in [("true", 2 * place + 1), ("false", 2 * place + 2)]:
        is_leaf = child >= leaves - 1
        ids = np.where(is_leaf, tree * leaves + child - (leaves - 1), tree * (leaves - 1) + child)
        settings |= {f"nodes_{side}leafs": is_leaf.astype(int).tolist(), f"nodes_{side}nodeids": ids.tolist()}
    return node(op, x, **settings, n_targets=1)
