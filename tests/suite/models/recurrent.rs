//! Recurrent layers. A `clip` that nothing reaches makes one a plain loop over ONNX's formulas, whose gradient is autodiff's.

use popart::ndarray::ArrayD;
use popart::{Builder, GradientCheck, Model, TensorInfo};

use super::message::{graph, model, node};
use super::*;
use crate::common::devices;

pub const NAMES: [&str; 7] = ["x", "w", "r", "b", "lengths", "h", "c"];
pub const LAYERS: [(&str, usize); 5] = [("RNN", 1), ("Relu", 1), ("GRU", 3), ("linear", 3), ("LSTM", 4)];

/// A layer's inputs, of which `lengths` start with the longest and then have the shortest.
fn inputs(gates: usize, ways: usize, [time, batch, hidden]: [usize; 3]) -> Vec<TensorData> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut floats =
        |shape: &[usize]| ArrayD::from_shape_simple_fn(shape, || (rng.f32() - 0.5) / (hidden as f32).sqrt());
    let (rows, state) = (gates * hidden, [ways, batch, hidden]);
    let shapes: [&[_]; _] =
        [&[time, batch, 3], &[ways, rows, 3], &[ways, rows, hidden], &[ways, 2 * rows], &state, &state];
    let mut inputs = Vec::from(shapes.map(|shape| TensorData::from(floats(shape) * 3.)));
    inputs.insert(4, Array1::from_shape_fn(batch, |row| ((time + row) % (time + 1)) as i32).into());
    inputs.truncate(if gates == 4 { 7 } else { 6 });
    inputs
}

pub fn layer(name: &str, direction: &str, is_clipped: bool) -> Result<Model> {
    let (op, inputs, outputs) = match name {
        "LSTM" => (name, &NAMES[..], &["y", "last", "cell"][..]),
        "GRU" | "linear" => ("GRU", &NAMES[..6], &["y", "last"][..]),
        _ => ("RNN", &NAMES[..6], &["y", "last"][..]),
    };
    let node = node(&format!("{} = {op}({})", outputs.join(", "), inputs.join(", "))).with("direction", direction);
    let node = match name {
        "linear" => node.with("linear_before_reset", 1),
        "Relu" => node.bytes(5, Message::default().bytes(1, "activations").each(9, [name; 2]).int(20, 8)),
        _ => node,
    };
    onnx::from_bytes(model(graph(inputs, [if is_clipped { node.with("clip", 1e30) } else { node }], outputs)).as_ref())
}

/// A model's outputs, and then the gradients of a number that they all bear on.
fn with_gradients(model: &Model, inputs: &[TensorData]) -> Result<Model> {
    let mut builder = Builder::new();
    let named: Vec<_> =
        NAMES.into_iter().zip(inputs).map(|(name, it)| (name, builder.input(name, it.info().clone()))).collect();
    let outputs = model.call(&named);
    let total = outputs.iter().map(|&y| sum(y * (y + 1))).reduce(|a, b| a + b).unwrap();
    let floats: Vec<_> = named.iter().map(|it| it.1).filter(|it| it.data_type().is_float()).collect();
    for (number, output) in outputs.into_iter().chain(grad(total, floats)).enumerate() {
        builder.output(&format!("y{number}"), output);
    }
    builder.finish()
}

#[test]
fn the_kernel_and_its_gradient_agree_with_the_formulas() -> Result<()> {
    for (name, gates) in LAYERS {
        for (direction, ways, size) in
            [("bidirectional", 2, [4, 3, 5]), ("reverse", 1, [3, 2, 70]), ("forward", 1, [1, 1, 2])]
        {
            let inputs = inputs(gates, ways, size);
            let run = |is_clipped, device: &Device| {
                let model = with_gradients(&layer(name, direction, is_clipped)?, &inputs)?;
                InferenceSession::new(model, device)?.call::<Vec<TensorData>>(&inputs[..])
            };
            let expected = run(true, &Device::cpu())?;
            for device in devices() {
                assert_close(&format!("{name}, {direction}"), &run(false, &device)?, &expected, 1e-4)?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_gated_layer_in_both_directions_passes_the_gradient_check() -> Result<()> {
    for (name, gates) in &LAYERS[2..] {
        GradientCheck::new(layer(name, "bidirectional", false)?).run(&inputs(*gates, 2, [3, 3, 2])[..])?;
    }
    Ok(())
}

#[test]
fn peepholes_and_other_activations_pass_the_gradient_check_in_memory_linear_in_the_length() -> Result<()> {
    let functions = ["Softsign", "ScaledTanh", "Elu", "Sigmoid", "Tanh", "Softplus"];
    let names = [&NAMES[..], &["p"]].concat();
    let node = node(&format!("y, last, cell = LSTM({})", names.join(", "))).with("direction", "bidirectional");
    let node = node.bytes(5, Message::default().bytes(1, "activations").each(9, functions).int(20, 8));
    let custom = onnx::from_bytes(
        model(graph(&names, [node.with("activation_beta", [0.5f32])], &["y", "last", "cell"])).as_ref(),
    )?;
    let peepholes = Array2::from_shape_fn((2, 6), |(way, unit)| (way * 6 + unit) as f32 / 9. - 0.5);
    GradientCheck::new(custom).run(&[inputs(4, 2, [3, 3, 2]), vec![peepholes.into()]].concat()[..])?;

    // The gates of all steps take 1 MiB.
    let (inputs, mut options) = (inputs(4, 1, [1024, 4, 16]), SessionOptions::default());
    options.memory_budget = Some(8 << 20);
    let model = with_gradients(&layer("LSTM", "forward", true)?, &inputs)?;
    InferenceSession::builder(model, &Device::cpu())
        .options(options)
        .build()?
        .call::<Vec<TensorData>>(&inputs[..])
        .map(drop)
}

#[test]
fn no_steps_leave_the_first_state() -> Result<()> {
    let inputs = inputs(4, 2, [0, 2, 3]);
    let model = with_gradients(&layer("LSTM", "bidirectional", false)?, &inputs)?;
    let outputs: Vec<TensorData> = InferenceSession::new(model, &Device::cpu())?.call(&inputs[..])?;
    assert_eq!(*outputs[0].info(), TensorInfo::new(popart::DataType::F32, [0, 2, 2, 3]));
    assert_eq!(outputs[1..3], inputs[5..]);
    Ok(())
}

#[test]
fn a_program_does_not_grow_with_the_length() -> Result<()> {
    for ((name, gates), is_clipped) in LAYERS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut session = InferenceSession::new(layer(name, "bidirectional", is_clipped)?, &Device::cpu())?;
        let mut program = |time| {
            session.call::<Vec<TensorData>>(&inputs(gates, 2, [time, 2, 4])[..])?;
            session.program()
        };
        let (short, long) = (program(5)?, program(90)?);
        // Only small constants are folded, which makes a few lines' difference.
        assert!(long.lines().count() < short.lines().count() + 10, "{long}");
        assert_eq!(long.matches("= Recurrence<").count(), usize::from(!is_clipped), "{long}");
    }
    Ok(())
}
