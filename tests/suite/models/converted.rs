//! `--f16`, which converts a file from `f32`.

use popart::prelude::*;
use popart::{Profile, Result, TensorData};
use popart_core::onnx::load_in_f16;

use super::command::{Folder, npy};
use super::message::{Message, graph, model, node, tensor};
use crate::common::assert_fails;

fn wave(rows: usize, columns: usize, size: f32) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| size * ((3 * row * row + 7 * column + 1) as f32).sin())
}

/// Checks that the converted file takes and gives `f16`, and comes near what the file itself gives.
#[track_caller]
fn assert_converts(file: Message, x: Array2<f32>) -> Result<()> {
    let folder = Folder::new()?;
    folder.write("m.onnx", &file)?;
    let x = x.mapv(f16::from_f32);
    let original = popart::onnx::from_bytes(file.as_ref())?;
    let expected: Vec<TensorData> = InferenceSession::new(original, &Device::cpu())?.call(x.mapv(f32::from))?;
    // Unlike the CPU, the IPU model rounds after every op.
    let (converted, _) = load_in_f16(&folder.0.path().join("m.onnx"))?;
    let found: Vec<TensorData> = InferenceSession::new(converted, &Device::ipu_model())?.call(&x)?;
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        let Ok(floats) = expected.as_slice::<f32>() else {
            assert_eq!(found, expected);
            continue;
        };
        assert_eq!(found.info(), &expected.info().with_data_type(DataType::F16));
        let largest = floats.iter().fold(0f32, |largest, x| largest.max(x.abs()));
        for (&found, expected) in found.as_slice::<f16>()?.iter().zip(floats) {
            assert!((f32::from(found) - expected).abs() <= largest / 200., "{found} isn't {expected}");
        }
    }
    Ok(())
}

fn file(nodes: impl IntoIterator<Item = Message>, outputs: &[&str], constants: &[(&str, f32)]) -> Message {
    let constants = constants.iter().map(|&(name, value)| tensor(name, arr0(value)));
    model(constants.fold(graph(&["x: f32[rows, columns]"], nodes, outputs), Message::holding))
}

#[test]
fn the_flag_halves_weights_and_inputs_and_rounds_the_arrays_that_are_given() -> Result<()> {
    let (folder, w) = (Folder::new()?, wave(64, 64, 0.1));
    let main = graph(&["x: f32[1, 64]"], [node("y = MatMul(x, w)")], &["y: f32[1, 64]"]);
    folder.write("m.onnx", model(main.clone().holding(tensor("w", &w))))?;
    let profile = Profile::from_json(&folder.popart("profile m.onnx --f16 --json")?)?;
    assert_eq!((&*profile.inputs[0].data_type, &*profile.memory.variables[0].name), ("f16", "w: f16[64, 64]"));
    assert!(profile.codelets.iter().all(|codelet| !codelet.name.contains("<f32, f32>")), "{profile}");

    folder.write("x.npy", npy("<f4", false, "(1, 64)", &0.1f32.to_le_bytes().repeat(64)))?;
    assert!(folder.popart("run m.onnx --f16 --input x.npy")?.contains("y f16[1, 64]"));
    let written = folder.read("output_0.npy")?;
    let first = f16::from_le_bytes([written[written.len() - 128], written[written.len() - 127]]);
    assert!((f32::from(first) - 0.1 * w.column(0).sum()).abs() < 1e-3);

    folder.write("huge.onnx", model(main.holding(tensor("w", wave(64, 64, 1e5)))))?;
    assert_fails(folder.popart("profile huge.onnx --f16"), &["huge.onnx", "the weight 'w'", "65504"]);
    folder.write("q.onnx", file([node("y, s, z = DynamicQuantizeLinear(x)")], &["y"], &[]))?;
    assert_fails(folder.popart("profile q.onnx --f16"), &["quantised", "DynamicQuantizeLinear"]);
    Ok(())
}

#[test]
fn a_norm_that_is_spelt_out_neither_overflows_nor_loses_its_epsilon() -> Result<()> {
    let nodes = ["s = Pow(x, two)", "m = ReduceMean(s)", "v = Add(m, epsilon)", "r = Sqrt(v)", "y = Div(x, r)"];
    for size in [1000., 0.] {
        assert_converts(file(nodes.map(node), &["y"], &[("two", 2.), ("epsilon", 1e-12)]), wave(2, 8, size))?;
    }
    assert_converts(file([node("y = Div(x, million)")], &["y"], &[("million", 1e6)]), wave(2, 8, 6e4))
}

#[test]
fn masks_stay_finite() -> Result<()> {
    let nodes = [
        node("hidden = Less(x, zero)"),
        node("ones = Cast(hidden)").with("to", 1),
        node("mask = Mul(ones, least)"),
        node("sum = Add(x, mask)"),
        node("y = Softmax(sum)"),
        node("filled = Where(hidden, least, x)"),
        node("z = Softmax(filled)"),
    ];
    // Infinities would make NaNs of the row that is all hidden.
    let x = array![[1., -1., 2.], [-0.5, -0.5, -0.5]];
    assert_converts(
        file(nodes, &["y", "z", "ones: f32[rows, columns]", "hidden"], &[("zero", 0.), ("least", f32::MIN)]),
        x,
    )
}

#[test]
fn arithmetic_on_shapes_stays_exact() -> Result<()> {
    // f16 has no 2,051.
    let nodes = [
        node("shape = Shape(x)"),
        node("floats = Cast(shape)").with("to", 1),
        node("scaled = Mul(floats, one)"),
        node("lengths = Cast(scaled)").with("to", 7),
        node("zeros = ConstantOfShape(lengths)"),
        node("y = Add(x, zeros)"),
        node("scales = Constant()").with("value_floats", [1., 1.0004]),
        node("z = Resize(x, , scales)"),
    ];
    assert_converts(file(nodes.clone().into_iter().take(6), &["y", "lengths"], &[("one", 1.)]), wave(1, 2051, 1.))?;
    assert_converts(file(nodes.into_iter().skip(6), &["z"], &[]), wave(1, 2600, 1.))
}

#[test]
fn subgraphs_functions_and_unsorted_nodes_are_converted() -> Result<()> {
    let step = [node("c = Constant()").with("value_float", 0.5), node("next = Mul(h, c)")];
    let body = graph(&["i", "more", "h: f32[2, 3]"], step, &["more", "next: f32[2, 3]"]);
    let ones = [node("s = Shape(x)"), node("o = ConstantOfShape(s)"), node("then = Add(o, three)")];
    let nodes = [
        node("y = local.Scale(looped)"),
        node("count = Constant()").with("value_int", 3),
        node("looped = Loop(count, , x)").with("body", body),
        node("total = ReduceSum(x)").with("keepdims", 0),
        node("positive = Greater(total, three)"),
        node("z = If(positive)")
            .with("then_branch", graph(&[], ones, &["then"]))
            .with("else_branch", graph(&[], [node("else = Sub(x, three)")], &["else"])),
    ];
    let scale = [node("k = Constant()").with("value_float", 1.5), node("b = Mul(a, k)")];
    let file = file(nodes, &["y", "z"], &[("three", 3.)]).importing("local", 1).defining("b = local.Scale(a)", scale);
    assert_converts(file.clone(), wave(2, 3, 0.1))?;
    assert_converts(file, wave(2, 3, 0.1) + 2.)
}
