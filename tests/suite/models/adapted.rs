//! Low-rank adapters on files.

use popart::lora::{Lora, merge};
use popart::prelude::*;
use popart::{Arrays, Model, Result, TensorData, onnx};

use super::message::{Message, graph, model, node, tensor};
use crate::adapters::{assert_close, wave};
use crate::common::assert_fails;

/// The field that holds a node's name.
const NAME: u32 = 3;

fn load(graph: Message) -> Result<Model> {
    onnx::from_bytes(model(graph).as_ref())
}

/// A `Gemm` of each layout, and a `MatMul` whose weight has only a number.
fn layers() -> Result<Model> {
    let nodes = [
        node("a = Gemm(x, first.weight, first.bias)").with("transB", 1).with("alpha", 0.5),
        node("b = MatMul(a, onnx::MatMul_7)").bytes(NAME, "/block/query/MatMul"),
        node("y = Gemm(b, last)"),
    ];
    let layers = graph(&["x: f32[n, 4]"], nodes, &["y: f32[n, 4]"])
        .holding(tensor("first.weight", wave(4, 4, 0.)))
        .holding(tensor("first.bias", wave(1, 4, 1.).row(0)))
        .holding(tensor("onnx::MatMul_7", wave(4, 4, 2.)))
        .holding(tensor("last", wave(4, 4, 3.)));
    load(layers)
}

graph! {
    fn loss(x: f32[n, 4], y: f32[n, 4], body: &Model) -> f32[] {
        mse_loss(body(x = x)[0], y)
    }
}

#[test]
fn a_file_is_adapted_trained_merged_and_exported() -> Result<()> {
    let adapted = Lora::new(2, ["first.*", "*/query/*", "last"]).alpha(3).adapt(layers()?)?;
    let mut training = TrainingSession::new(loss::model(&adapted), Adam::new(0.05), &Device::cpu())?;
    let (x, y) = (wave(5, 4, 4.), wave(5, 4, 5.));
    let first = training.step((&x, &y))?;
    (0..30).try_for_each(|_| training.step((&x, &y)).map(drop))?;
    assert!(training.evaluate((&x, &y))? < first / 2.);

    let weights = training.read_weights()?;
    let term = |name: &str| {
        let factor = |letter| -> Array2<f32> { weights.array(&name.replace('?', letter)).unwrap() };
        1.5 * factor("B").dot(&factor("A"))
    };
    let hidden = 0.5 * x.dot(&(wave(4, 4, 0.) + term("first.lora_?.weight")).t()) + wave(1, 4, 1.);
    let hidden = hidden.dot(&(wave(4, 4, 2.) + term("onnx::MatMul_7.T.lora_?").t()));
    let expected = hidden.dot(&(wave(4, 4, 3.) + term("last.T.lora_?").t()));

    for (model, weights) in [(layers()?, merge(&weights)?), (adapted, weights.clone())] {
        let mut session = InferenceSession::new(model, &Device::cpu())?;
        session.write_weights(&weights)?;
        let exported = onnx::from_bytes(&session.model_proto(&[TensorInfo::new(DataType::F32, [2, 4])])?)?;
        assert_close(&session.call(&x)?, &expected, 1e-5);
        assert_close(&InferenceSession::new(exported, &Device::cpu())?.call(&x)?, &expected, 1e-5);
    }
    Ok(())
}

#[test]
fn a_file_of_halves_is_adapted_in_its_branches() -> Result<()> {
    let half = |array: &Array2<f32>| array.mapv(f16::from_f32);
    let branch = |nodes: &[&str]| graph(&[], nodes.iter().copied().map(node), &["z"]);
    let choice = node("y = If(c)")
        .with("then_branch", branch(&["t = Transpose(w)", "z = MatMul(x, t)"]))
        .with("else_branch", branch(&["z = MatMul(x, w)"]));
    let (x, w, a, b) = (wave(3, 4, 0.), wave(4, 4, 1.), wave(2, 4, 2.), wave(4, 2, 3.));
    let file = load(graph(&["x: f16[3, 4]", "c: bool[]"], [choice], &["y"]).holding(tensor("w", half(&w))))?;
    let mut session = InferenceSession::new(Lora::new(2, ["w"]).alpha(2).adapt(file)?, &Device::cpu())?;
    session.write_weights(&Arrays::from_iter([("w.lora_A", &a), ("w.lora_B", &b)]))?;
    let sum = w + b.dot(&a);
    for (holds, expected) in [(true, x.dot(&sum.t())), (false, x.dot(&sum))] {
        assert_close(&session.call::<Array2<f16>>((half(&x), holds))?.mapv(f32::from), &expected, 2e-3);
    }
    Ok(())
}

#[test]
fn unfreezing_a_layer_leaves_its_mask_frozen() -> Result<()> {
    let mask = Array2::from_shape_fn((4, 4), |(row, column)| f32::from(column <= row));
    let layer = graph(&["x: f32[4, 4]"], ["a = MatMul(x, layer.w)", "y = Mul(a, layer.mask)"].map(node), &["y"]);
    let file = load(layer.holding(tensor("layer.w", wave(4, 4, 0.))).holding(tensor("layer.mask", &mask)))?;
    let model = loss::model(&Lora::new(2, ["layer.*"]).adapt(file)?);
    let mut training = TrainingSession::new(model, Sgd::new(0.1).unfreeze("layer.*"), &Device::cpu())?;
    training.step((wave(4, 4, 1.), wave(4, 4, 2.)))?;
    let weights = training.read_weights()?;
    assert_ne!(weights["layer.w"], wave(4, 4, 0.).into());
    assert_eq!(weights["layer.mask"], mask.into());
    Ok(())
}

#[test]
fn a_files_quantised_weight_is_refused() -> Result<()> {
    let codes = graph(&["x: f32[1, 128]"], ["v = DequantizeLinear(w, s)", "y = MatMul(x, v)"].map(node), &["y"]);
    let file = load(codes.holding(tensor("w", Array2::<i8>::ones((128, 128)))).holding(tensor("s", arr0(0.5f32))))?;
    let mut session = InferenceSession::new(Lora::new(2, ["w"]).adapt(file)?, &Device::cpu())?;
    assert_fails(session.call::<TensorData>(wave(1, 128, 0.)), &["'w' can't be adapted", "quantised codes"]);
    Ok(())
}
