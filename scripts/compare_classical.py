"""Convert models of scikit-learn, XGBoost and LightGBM, and compare popart's results and times with onnxruntime's.

pip install onnxruntime skl2onnx 'scikit-learn<1.9' onnxmltools xgboost-cpu lightgbm
python -m scripts.compare_classical target/release/popart FOLDER [--only GLOB] [--time]

A model that is in the folder already isn't trained again.
"""

import argparse
import fnmatch
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .runtimes import difference, load_onnxruntime, run_onnxruntime, run_popart

TOLERANCE = 1e-4
BATCHES = [1, 100, 10_000]
TIMED = "forest forest_deep boosting xgboost xgboost_binary lightgbm lightgbm_regressor logistic svc svr".split()


def estimators() -> dict[str, tuple[str, Any]]:
    """Each with the kind of target that it learns."""
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn import compose, ensemble, impute, linear_model, multiclass, naive_bayes, neighbors, svm, tree
    from sklearn import preprocessing as steps
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.feature_selection import SelectKBest
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from xgboost import XGBClassifier, XGBRegressor

    def logistic(*before: Any) -> Any:
        return make_pipeline(*before, linear_model.LogisticRegression())

    ordinal = steps.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = [(steps.OneHotEncoder(handle_unknown="ignore"), [0]), (ordinal, [1]), (steps.RobustScaler(), [2, 3, 4])]
    return {
        "logistic": ("classes", logistic(steps.StandardScaler())),
        "logistic_text": ("text", logistic(steps.MinMaxScaler(), PCA(8))),
        "logistic_binary": ("binary", logistic(steps.Normalizer("max"), SelectKBest(k=9))),
        "imputed": ("missing", logistic(impute.SimpleImputer(), steps.Normalizer("l1"), steps.Binarizer())),
        "columns": ("binary", logistic(compose.make_column_transformer(*columns))),
        "bins": ("binary", logistic(steps.KBinsDiscretizer(encode="onehot-dense"), steps.MaxAbsScaler())),
        "ridge": ("number", make_pipeline(steps.PolynomialFeatures(), linear_model.Ridge())),
        "ridge_classifier": ("binary", linear_model.RidgeClassifier()),
        "sgd": ("text", linear_model.SGDClassifier(loss="modified_huber")),
        "linear_svc": ("classes", svm.LinearSVC()),
        "svc": ("classes", svm.SVC(probability=True)),
        "svc_votes": ("text", svm.SVC(kernel="poly")),
        "svc_binary": ("binary", svm.SVC(kernel="sigmoid")),
        "svr": ("number", svm.SVR()),
        "one_class": ("number", svm.OneClassSVM()),
        "tree": ("text", tree.DecisionTreeClassifier()),
        "forest": ("classes", ensemble.RandomForestClassifier(max_depth=8)),
        "forest_deep": ("number", ensemble.RandomForestRegressor(max_features=0.3)),
        "forest_binary": ("binary", ensemble.ExtraTreesClassifier(20)),
        "forest_missing": ("missing", ensemble.RandomForestClassifier(20)),
        "boosting": ("number", ensemble.GradientBoostingRegressor()),
        "boosting_binary": ("binary", ensemble.GradientBoostingClassifier(n_estimators=20)),
        "boosting_text": ("text", ensemble.GradientBoostingClassifier(n_estimators=5)),
        "histograms": ("missing", ensemble.HistGradientBoostingClassifier(max_iter=20)),
        "adaboost": ("classes", ensemble.AdaBoostClassifier(n_estimators=10)),
        "bagging": ("text", ensemble.BaggingClassifier(n_estimators=4)),
        "isolation": ("number", ensemble.IsolationForest(n_estimators=8)),
        "calibrated": ("classes", CalibratedClassifierCV(svm.LinearSVC(), method="isotonic", cv=2)),
        "one_vs_rest": ("text", multiclass.OneVsRestClassifier(linear_model.LogisticRegression())),
        "bayes": ("text", naive_bayes.GaussianNB()),
        "neighbours": ("text", neighbors.KNeighborsClassifier()),
        "perceptron": ("text", MLPClassifier(max_iter=10)),
        "clusters": ("number", KMeans(4)),
        "xgboost": ("classes", XGBClassifier(n_estimators=50)),
        "xgboost_binary": ("missing", XGBClassifier(n_estimators=300)),
        "xgboost_regressor": ("number", XGBRegressor(n_estimators=30)),
        "lightgbm": ("text", LGBMClassifier(n_estimators=50, verbose=-1)),
        "lightgbm_binary": ("missing", LGBMClassifier(n_estimators=30, verbose=-1)),
        "lightgbm_regressor": ("number", LGBMRegressor(n_estimators=500, verbose=-1)),
        "lightgbm_categories": ("number", LGBMRegressor(n_estimators=30, categorical_column=[0, 1], verbose=-1)),
        "lightgbm_poisson": ("number", LGBMRegressor(n_estimators=30, objective="poisson", verbose=-1)),
    }


def data(kind: str, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """30 features, of which the first two are categories."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 30)).astype(np.float32)
    x[:, :2] = random.integers(0, 12, (rows, 2))
    scores = np.sin(x) @ np.random.default_rng(0).normal(size=(30, 5)) + random.normal(size=(rows, 5))
    x[(random.random(x.shape) < 0.1) & (kind == "missing")] = np.nan
    best = scores.argmax(1)
    targets = {
        "classes": best,
        "text": np.array(["ant", "bee", "cat", "dog", "eel"])[best],
        "number": abs(scores[:, 0]),
    }
    return x, targets.get(kind, best % 2)


def converted(name: str, kind: str, estimator: Any) -> onnx.ModelProto:
    import onnxmltools
    import skl2onnx

    x, y = data(kind, 3000, seed=1)
    types = [("X", onnxmltools.convert.common.data_types.FloatTensorType([None, x.shape[1]]))]
    convert = {"xgboost": onnxmltools.convert_xgboost, "lightgbm": onnxmltools.convert_lightgbm}.get(name.split("_")[0])
    estimator.fit(x, y)
    if convert:
        return convert(estimator, initial_types=types)
    return skl2onnx.to_onnx(estimator, x[:1], target_opset={"": 21, "ai.onnx.ml": 3})


def as_arrays(outputs: list[Any], labels: list[list[str]]) -> list[np.ndarray]:
    """onnxruntime's results in popart's form: maps as rows, and text as positions."""

    def array(output: Any, labels: list[str]) -> np.ndarray:
        if isinstance(output, list):
            return np.array([[{str(k): v for k, v in row.items()}[it] for it in labels] for row in output], np.float32)
        return np.vectorize(labels.index)(output) if output.dtype == object else output

    return [array(*pair) for pair in zip(outputs, labels, strict=True)]


def error(command: Path, path: Path, x: np.ndarray) -> float:
    summary = subprocess.check_output([command, "inspect", path], text=True)
    lines = summary.split("outputs:\n")[1].split("\nops:")[0].splitlines()
    labels = [json.loads(line.partition(", labels ")[2] or "[]") for line in lines]
    return difference(
        run_popart(command, path)({"X": x}), as_arrays(run_onnxruntime(path, threads=1)({"X": x}), labels)
    )


def median_ms(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times[1:])


def times(command: Path, path: Path, x: np.ndarray, threads: int) -> tuple[float, float]:
    """onnxruntime's is without the final ZipMap, whose Python dictionaries would take most of the time."""
    runs, model = max(7, min(2000, 20_000 // len(x))), onnx.load(path)
    np.save(rows := path.with_suffix(".npy"), x)
    flags = [f"--input={rows}", f"--threads={threads}", f"--runs={runs}", "--json"]
    ours = json.loads(subprocess.check_output([command, "bench", path, *flags]))["median_ms"]
    for node in [node for node in model.graph.node if node.op_type == "ZipMap"]:
        node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        model.graph.output[-1].ClearField("type")
    session = load_onnxruntime(model.SerializeToString(), threads=threads, spins=True)
    return ours, median_ms(lambda: session.run(None, {"X": x}), runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", type=Path, help="the popart command")
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("--only", default="*", metavar="GLOB", help="the names of the models to run")
    parser.add_argument("--time", action="store_true", help="time some, in ms, in place of checking all")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")

    worst = 0.0
    for name, (kind, estimator) in estimators().items():
        if not fnmatch.fnmatch(name, arguments.only) or (arguments.time and name not in TIMED):
            continue
        if not (path := arguments.folder / f"{name}.onnx").exists():
            onnx.save(converted(name, kind, estimator), path)
        if not arguments.time:
            worst = max(worst, found := error(arguments.command, path, data(kind, 203, seed=2)[0]))
            print(f"{name:20} {found:.1e}", flush=True)
            continue
        for rows in BATCHES:
            pairs = (times(arguments.command, path, data(kind, rows, seed=2)[0], threads) for threads in (1, 2))
            cells = (f"{ours:9.4f} against {theirs:9.4f} ({theirs / ours:4.1f}x)" for ours, theirs in pairs)
            print(f"{name:20} {rows:6}", *cells, flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
