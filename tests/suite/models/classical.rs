//! The ops of `ai.onnx.ml`. `.ci/onnx` compares many more nodes with onnxruntime.

use popart::ndarray::{Axis, concatenate};
use popart::prelude::*;
use popart::{Result, TensorData, onnx};

use super::message::{Message, graph, hollow, model, node};
use super::{assert_close, assert_runs, session};
use crate::common::assert_fails;

const NAN: f32 = f32::NAN;

fn ml(text: &str) -> Message {
    node(&text.replace(" = ", " = ai.onnx.ml."))
}

fn file(nodes: impl IntoIterator<Item = Message>, outputs: &[&str]) -> Message {
    model(graph(&["x"], nodes, outputs)).importing("ai.onnx.ml", 5)
}

#[track_caller]
fn assert_maps(op: Message, x: impl Into<TensorData>, y: impl Into<TensorData>) -> Result<()> {
    assert_runs(&file([op], &["y"]), &[x.into()], &[y.into()])
}

#[test]
fn features_are_prepared() -> Result<()> {
    let x = || array![[3f32, -4.], [0., 0.]];
    assert_maps(
        ml("y = Scaler(x)").with("offset", [1., -2.]).with("scale", [2.]),
        x(),
        array![[4f32, -4.], [-2., 4.]],
    )?;
    assert_maps(ml("y = Normalizer(x)").with("norm", "L2"), x(), array![[0.6f32, -0.8], [0., 0.]])?;
    assert_maps(ml("y = Binarizer(x)"), x(), array![[1f32, 0.], [0., 0.]])?;
    let imputer = ml("y = Imputer(x)").with("imputed_value_floats", [7., 8.]).with("replaced_value_float", NAN);
    assert_maps(imputer, array![[NAN, 1.], [2., NAN]], array![[7f32, 1.], [2., 8.]])?;
    assert_maps(
        ml("y = FeatureVectorizer(x, x)").with("inputdimensions", [1, 3]),
        array![[5i64, 6]],
        array![[5f32, 5., 6., 0.]],
    )?;
    let one_hot = ml("y = OneHotEncoder(x)").with("cats_int64s", [4, 2]);
    assert_maps(one_hot.clone(), array![2i64, 3], array![[0f32, 1.], [0., 0.]])?;
    assert_fails(session(&file([one_hot.with("zeros", 0)], &["y"]))?.call::<TensorData>(array![3i64]), &["unknown"]);
    let many = ml("y = OneHotEncoder(x)").with("cats_int64s", std::array::from_fn::<i64, 40, _>(|at| 39 - at as i64));
    let x = array![0i64, 40, 39, -1, 7];
    assert_maps(many, x.clone(), Array2::from_shape_fn((5, 40), |(row, at)| f32::from(x[row] == 39 - at as i64)))?;
    let encoder =
        ml("y = LabelEncoder(x)").with("keys_floats", [2., NAN, -1., 0., 9.]).with("values_int64s", [1, 2, 3, 4, 5]);
    assert_maps(encoder, array![-5f32, -1., -0., 1., 2., 9., 10., NAN], array![-1i64, 3, 4, -1, 1, 5, -1, 2])
}

#[test]
fn nan_is_no_category() -> Result<()> {
    let one_hot = |text| ml(text).with("cats_int64s", [0, 1]);
    let nodes =
        [one_hot("y = OneHotEncoder(x)"), node("whole = Cast(x)").with("to", 7), one_hot("z = OneHotEncoder(whole)")];
    let expected = TensorData::from(array![[0f32, 0.], [1., 0.]]);
    assert_runs(&file(nodes, &["y", "z"]), &[array![NAN, 0.].into()], &[expected.clone(), expected])
}

#[test]
fn a_gaussian_kernel_is_right_at_any_scale() -> Result<()> {
    for far in [2f32, 4e3, 4e6] {
        let machine = ml("y = SVMRegressor(x)")
            .with("n_supports", 2)
            .with("support_vectors", [0., 0., far, -far])
            .with("coefficients", [3., 1.])
            .with("rho", [0.5])
            .with("kernel_type", "RBF")
            .with("kernel_params", [1., 0., 3.]);
        let x = array![[0.5f32, 0.25], [far + 0.5, 1. - far], [3e38, 0.], [f32::INFINITY, 1.]];
        let y = x.map_axis(Axis(1), |row| {
            let kernel = |at: f32| (-(row[0] - at).powi(2) - (row[1] + at).powi(2)).exp();
            3. * kernel(0.) + kernel(far) + 0.5
        });
        assert_maps(machine, x, y.insert_axis(Axis(1)))?;
    }
    Ok(())
}

#[test]
fn text_is_given_as_positions_and_maps_as_rows() -> Result<()> {
    let labelled = |op: Message| op.with("classlabels_strings", ["no", "yes"]);
    let nodes = [
        labelled(ml("found, scores = LinearClassifier(x)"))
            .with("coefficients", [-1., 1.])
            .with("intercepts", [0., 1.]),
        node("label = Cast(found)").with("to", 8),
        labelled(ml("maps = ZipMap(scores)")),
        node("best = ArgMin(scores)").with("axis", 1),
        ml("size = ArrayFeatureExtractor(sizes, best)"),
    ];
    let outputs = ["label: string[n]", "maps: seq map f32[]", "size: string[1, n]"];
    let with = |extra: Option<Message>, outputs| {
        let sizes = hollow("sizes", "string", &[2]).each(6, ["small", "large"]);
        model(graph(&["x"], nodes.iter().cloned().chain(extra), outputs).holding(sizes)).importing("ai.onnx.ml", 1)
    };
    let expected = [array![1i64, 0].into(), array![[-2f32, 3.], [3., -2.]].into(), array![[0i64, 1]].into()];
    assert_runs(&with(None, &outputs), &[array![[2f32], [-3.]].into()], &expected)?;
    let exported = session(&with(None, &outputs))?.model_proto(&[TensorInfo::new(DataType::F32, [1, 1])])?;
    let model = onnx::from_bytes(&exported)?;
    let declared = Vec::from_iter(model.outputs().iter().map(|it| format!("{it} {}", it.labels.join("/"))));
    assert_eq!(declared, ["i64[n] no/yes", "f32[_, 2] no/yes", "i64[1, n] small/large"]);
    assert_fails(session(&with(Some(node("y = Cast(label)").with("to", 7)), &["y"])), &["reads a string"]);
    Ok(())
}

/// The results are onnxruntime's.
#[test]
fn a_support_vector_machine_votes_and_gives_probabilities() -> Result<()> {
    let machine = ml("label, scores = SVMClassifier(x)")
        .with("classlabels_ints", [4, 5, 6])
        .with("vectors_per_class", [1, 2, 1])
        .with("support_vectors", [0., 0., 2., 1., 1., 1., -1., 2.])
        .with("coefficients", [1., -0.5, -0.5, -1., 1., 0.25, 0.75, -1.])
        .with("rho", [0.125, -0.25, 0.])
        .with("kernel_type", "RBF")
        .with("kernel_params", [0.5, 0., 3.]);
    let scores =
        array![[0.900018f32, 0.667915, 0.214346], [-0.59618, -0.174653, 0.69816], [0.121828, -0.849793, -0.592418]];
    let chances =
        array![[0.555442f32, 0.195764, 0.248794], [0.159251, 0.745608, 0.09514], [0.180842, 0.167719, 0.651439]];
    let calibrated = machine.clone().with("prob_a", [-2., -1., -3.]).with("prob_b", [0., 0.5, -0.5]);
    for (machine, expected) in [(machine, scores), (calibrated, chances)] {
        let x = array![[0f32, 0.], [2., 1.], [-1., 3.]];
        assert_runs(
            &file([machine], &["label", "scores"]),
            &[x.into()],
            &[array![4i64, 5, 6].into(), expected.into()],
        )?;
    }
    Ok(())
}

/// One tree with one test of the first feature against 1. The `children` 1 and 2 are leaves.
fn stump(text: &str, mode: &str, is_nan_true: i64, children: [i64; 2]) -> Message {
    ml(text)
        .with("nodes_treeids", [0; 3])
        .with("nodes_nodeids", [0, 1, 2])
        .with("nodes_featureids", [0; 3])
        .with("nodes_modes", [mode, "LEAF", "LEAF"])
        .with("nodes_values", [1.; 3])
        .with("nodes_truenodeids", [children[0], 0, 0])
        .with("nodes_falsenodeids", [children[1], 0, 0])
        .with("nodes_missing_value_tracks_true", [is_nan_true; 3])
}

/// It gives 1 if the test holds, and otherwise 0.
fn regressor(mode: &str, is_nan_true: i64, children: [i64; 2], target: i64) -> Message {
    let op = stump("y = TreeEnsembleRegressor(x)", mode, is_nan_true, children).with("n_targets", 1);
    op.with("target_treeids", [0]).with("target_nodeids", [1]).with("target_ids", [target]).with("target_weights", [1.])
}

#[test]
fn every_test_of_a_tree_holds_at_its_threshold_and_for_what_is_missing() -> Result<()> {
    let x = array![f32::NEG_INFINITY, 1f32.next_down(), 1., 1f32.next_up(), f32::INFINITY, NAN].insert_axis(Axis(1));
    // These are enough for rows to descend together, and alone.
    let x = concatenate![Axis(0), x, x];
    type Test = fn(&f32, &f32) -> bool;
    let tests: [(_, Test); _] =
        [("LEQ", f32::le), ("LT", f32::lt), ("GTE", f32::ge), ("GT", f32::gt), ("EQ", f32::eq), ("NEQ", f32::ne)];
    for ((mode, holds), is_nan_true) in tests.into_iter().flat_map(|test| [(test, false), (test, true)]) {
        let op = regressor(&format!("BRANCH_{mode}"), is_nan_true.into(), [1, 2], 0);
        let y = x.mapv(|x| f32::from(holds(&x, &1.) || (is_nan_true && x.is_nan())));
        assert_maps(op.clone(), x.clone(), y.clone())?;
        assert_maps(op, x.mapv(f64::from), y)?;
    }
    Ok(())
}

#[test]
fn a_leaf_with_no_vote_gives_the_base_value() -> Result<()> {
    let op = regressor("BRANCH_LT", 0, [1, 2], 0).with("base_values", [0.5]);
    assert_maps(op, array![[0f32], [2.]], array![[1.5f32], [0.5]])
}

#[test]
fn two_classes_share_a_score() -> Result<()> {
    let classifier = |weights: [f32; 2], transform: &str| {
        let op = stump("label, scores = TreeEnsembleClassifier(x)", "BRANCH_LT", 0, [1, 2])
            .with("classlabels_int64s", [3, 7]);
        let op = op.with("class_treeids", [0; 2]).with("class_nodeids", [1, 2]).with("class_ids", [0; 2]);
        file([op.with("class_weights", weights).with("post_transform", transform)], &["label", "scores"])
    };
    let (x, odds) = ([array![[0f32], [2.]].into()], 3f32.ln());
    let expected = [array![3i64, 7].into(), array![[0.75f32, 0.25], [0.25, 0.75]].into()];
    assert_runs(&classifier([0.25, 0.75], "NONE"), &x, &expected)?;
    assert_runs(&classifier([-odds, odds], "LOGISTIC"), &x, &expected)
}

#[test]
fn the_second_form_has_sets_and_takes_extremes() -> Result<()> {
    let ensemble = ml("y = TreeEnsemble(x)")
        .with("tree_roots", [0, 1])
        .with("nodes_featureids", [0, 1])
        .with("nodes_modes", TensorData::from(array![6u8, 0]))
        .with("nodes_splits", TensorData::from(array![0f64, 0.5]))
        .with("membership_values", TensorData::from(array![2., 5., f64::NAN]))
        .with("nodes_truenodeids", [0, 2])
        .with("nodes_falsenodeids", [1, 3])
        .with("nodes_trueleafs", [1, 1])
        .with("nodes_falseleafs", [1, 1])
        .with("leaf_targetids", [0, 1, 0, 1])
        .with("leaf_weights", TensorData::from(array![1f64, -2., 4., -8.]))
        .with("n_targets", 2);
    let x = array![[5f64, 0.], [3., 0.], [3., 1.]];
    let expected = [
        array![[2.5, 0.], [2., -1.], [0., -5.]],
        array![[5., 0.], [4., -2.], [0., -10.]],
        array![[1., 0.], [4., -2.], [0., -8.]],
        array![[4., 0.], [4., -2.], [0., -2.]],
    ];
    for (function, y) in (0..).zip(expected) {
        let file = file([ensemble.clone().with("aggregate_function", function)], &["y"]);
        assert_runs(&file, &[x.clone().into()], &[y.clone().into()])?;

        // Inside graph code, it is exported as common ops.
        let (mut builder, model) = (Builder::new(), onnx::from_bytes(file.as_ref())?);
        let input = builder.input("x", TensorInfo::new(DataType::F64, [3, 2]));
        builder.output("y", model.call(&[("x", input)])[0]);
        let mut session = InferenceSession::new(onnx::from_bytes(&builder.model_proto()?)?, &Device::cpu())?;
        assert_close("traced", &[session.call(&x)?], &[y.into()], 0.)?;
    }
    Ok(())
}

#[test]
fn broken_models_are_refused() -> Result<()> {
    for (op, cause) in [
        (regressor("BRANCH_LT", 0, [0, 2], 0), "cycle"),
        (regressor("BRANCH_LT", 0, [1, 3], 0), "a node that isn't there"),
        (regressor("BRANCH_LT", 0, [1, 2], 1), "target 1"),
        (regressor("BRANCH_NEAR", 0, [1, 2], 0), "BRANCH_NEAR"),
        (ml("y = LinearRegressor(x)").with("coefficients", [1.; 3]).with("targets", 2), "don't make 2 rows"),
        (ml("y = LabelEncoder(x)").with("keys_strings", ["a"]).with("values_int64s", [1]), "keys are strings"),
    ] {
        assert_fails(session(&file([op], &["y"])), &[cause]);
    }
    let mut session = session(&file([regressor("BRANCH_LT", 0, [1, 2], 0)], &["y"]))?;
    assert_fails(session.call::<TensorData>(Array2::<f32>::zeros((2, 0))), &["reads 1 features"]);
    assert_eq!(session.call::<Array2<f32>>(Array2::<f32>::zeros((0, 1)))?.dim(), (0, 1));
    Ok(())
}
