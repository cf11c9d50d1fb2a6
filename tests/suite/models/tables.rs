//! Which of a file's tensors are trained, and which are fixed tables.

use popart::prelude::*;
use popart::{Arrays, Result, TensorData, onnx};

use super::message::{Message, graph, model, node, tensor};
use crate::common::assert_fails;

fn noise(shape: &[usize]) -> TensorData {
    let mut random = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    ArrayD::from_shape_simple_fn(shape, || random.f32() - 0.5).into()
}

fn table(element: impl Fn(f32, f32) -> f32) -> TensorData {
    Array2::from_shape_fn((8, 8), |(row, column)| element(row as f32, column as f32)).into()
}

fn frequency(index: f32) -> f32 {
    10_000f32.powf(-index / 8.)
}

/// Attention over `x`, in which `before` makes `h` of it, and `within` makes `masked` of `scores`. Both may read `t`.
fn transformer(before: &[&str], within: &[&str], t: TensorData) -> Message {
    let (start, end) = (
        ["q = MatMul(h, w)", "k = Transpose(q)", "scores = MatMul(q, k)"],
        ["p = Softmax(masked)", "o = MatMul(p, h)", "e = Mul(o, x)", "y = ReduceMean(e)"],
    );
    let nodes = [before, &start, within, &end].concat().into_iter().map(node);
    let positions = Array2::from_shape_fn((8, 1), |(row, _)| row as i64);
    let main = graph(&["x: f32[8, 8]"], nodes.chain([node("at = Cast(positions)").with("to", 1)]), &["y"]);
    model(main.holding(tensor("w", noise(&[8, 8]))).holding(tensor("t", t)).holding(tensor("positions", positions)))
}

/// The names of the weights that three steps change.
fn changed(file: &Message, optimizer: impl Optimizer) -> Result<Vec<String>> {
    let mut training = TrainingSession::new(onnx::from_bytes(file.as_ref())?, optimizer, &Device::cpu())?;
    let before = training.read_weights()?;
    (0..3).try_for_each(|_| training.step(noise(&[8, 8])).map(drop))?;
    let after = training.read_weights()?;
    Ok(before.iter().filter(|(name, data)| after[name.as_str()] != **data).map(|(name, _)| name.to_string()).collect())
}

const PLAIN: &[&str] = &["h = Identity(x)"];
const UNMASKED: &[&str] = &["masked = Identity(scores)"];
const ADDED: &[&str] = &["masked = Add(scores, t)"];

fn causal(shown: f32, hidden: f32) -> TensorData {
    table(|query, key| if key <= query { shown } else { hidden })
}

#[test]
fn masks_and_tables_of_positions_are_left_alone() -> Result<()> {
    let waves = table(|at, column| (at * frequency(column - column % 2.) + column % 2. * 1.570_796_4).sin());
    let frequencies = || Array2::from_shape_fn((1, 8), |(_, index)| frequency(index as f32)).into();
    let rotated = ["angles = MatMul(at, t)", "cosines = Cos(angles)", "h = Mul(x, cosines)"];
    for (label, before, within, t) in [
        ("infinite mask", PLAIN, ADDED, causal(0., f32::NEG_INFINITY)),
        ("lowest mask", PLAIN, ADDED, causal(0., f32::MIN)),
        ("mild mask", PLAIN, ADDED, causal(0., -100.)),
        ("multiplied mask", PLAIN, &["masked = Mul(scores, t)"], causal(1., 0.)),
        ("ALiBi", PLAIN, ADDED, table(|query, key| -0.25 * (query - key).abs())),
        ("scale of scores", PLAIN, &["masked = Div(scores, t)"], array![8f32.sqrt()].into()),
        ("scale of queries", PLAIN, &["a = Mul(q, t)", "masked = MatMul(a, k)"], array![8f32.powf(-0.25)].into()),
        ("rotary frequencies", &rotated, UNMASKED, frequencies()),
        ("any frequencies", &rotated, UNMASKED, noise(&[1, 8])),
        ("cached cosines", &["h = Mul(x, t)"], UNMASKED, table(|at, column| (at * frequency(column)).cos())),
        ("position encoding", &["h = Add(x, t)"], UNMASKED, waves.clone()),
        ("the same, after a layer", &["z = MatMul(x, w)", "h = Add(z, t)"], UNMASKED, waves),
        ("mask that hides nothing", PLAIN, ADDED, Array4::<f32>::zeros((1, 1, 8, 8)).into()),
        ("standardising a multiple", &["z = Mul(x, at)", "c = Sub(z, t)", "h = Div(c, t)"], UNMASKED, noise(&[8])),
        ("standardising", &["centred = Sub(x, t)", "h = Div(centred, t)"], UNMASKED, noise(&[8])),
    ] {
        assert_eq!(changed(&transformer(before, within, t), AdamW::new(0.01))?, ["w"], "{label}");
    }
    Ok(())
}

#[test]
fn weights_train_whatever_they_start_from() -> Result<()> {
    for (label, before, within, t) in [
        ("learnt bias of scores", PLAIN, ADDED, noise(&[8, 8])),
        ("the same, from zeros", PLAIN, ADDED, table(|_, _| 0.)),
        ("learnt positions", &["h = Add(x, t)"], UNMASKED, noise(&[8, 8])),
        ("gain", &["h = Mul(x, t)"], UNMASKED, Array1::<f32>::ones(8).into()),
        ("temperature", PLAIN, &["masked = Div(scores, t)"], array![1.3f32].into()),
        ("single gain", &["h = Mul(x, t)"], UNMASKED, array![0.5f32].into()),
        ("ramp", &["h = Mul(x, t)"], UNMASKED, Array1::linspace(1f32, 2., 8).into()),
        ("identity", &["h = MatMul(x, t)"], UNMASKED, Array2::<f32>::eye(8).into()),
        ("sine layer", &["z = MatMul(x, t)", "h = Sin(z)"], UNMASKED, noise(&[8, 8])),
    ] {
        assert_eq!(changed(&transformer(before, within, t), AdamW::new(0.01))?, ["t", "w"], "{label}");
    }
    Ok(())
}

#[test]
fn a_table_trains_on_request_and_stays_a_table_when_exported() -> Result<()> {
    let (file, sgd) = (transformer(PLAIN, ADDED, causal(0., -5.)), Sgd::new(0.1));
    assert_eq!(changed(&file, sgd.unfreeze("t"))?, ["t", "w"]);
    assert_eq!(changed(&file, sgd.freeze("*").unfreeze("t*"))?, ["t"]);
    assert_eq!(changed(&file, sgd.freeze("*").unfreeze("*"))?, ["w"]);
    assert_fails(changed(&file, sgd.freeze("w")), &["nothing to train", "frozen"]);

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.onnx");
    super::session(&file)?.export_onnx(&path, &[TensorInfo::new(DataType::F32, [8, 8])])?;
    let weights = onnx::inspect(&path)?.weights;
    assert!(weights.iter().map(|it| (&*it.name, it.is_trained)).eq([("w", true), ("t", false)]));
    Ok(())
}

#[test]
fn weights_in_constant_nodes_train_and_may_be_absent_from_a_file() -> Result<()> {
    let constants =
        [("w", noise(&[8, 8])), ("b", noise(&[8])), ("mask", causal(1., 0.)), ("half", array![0.5f32].into())];
    let nodes = constants.map(|(name, data)| node(&format!("{name} = Constant()")).valued(data));
    let layer = ["p = MatMul(x, w)", "q = Add(p, b)", "r = Mul(q, mask)", "s = Mul(r, half)", "y = ReduceMean(s)"];
    let file = model(graph(&["x: f32[8, 8]"], nodes.into_iter().chain(layer.map(node)), &["y"]));
    assert_eq!(changed(&file, Sgd::new(0.1))?, ["b", "w"]);

    // That is what the first release saved of such a model.
    let folder = tempfile::tempdir()?;
    Arrays::new().save(folder.path().join("weights.safetensors"))?;
    super::session(&file)?.load_weights(folder.path().join("weights.safetensors"))
}
