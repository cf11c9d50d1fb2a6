//! Ops that call the host.

use std::sync::mpsc;

use popart::prelude::*;
use popart::{Attributes, Error, Infer, InputShapeInfo, Model, OperatorIdentifier, Result};

use super::f32s;
use crate::common::{assert_fails, devices};

/// It needs every bit: no `f64` or 32-bit integer holds it.
const FUNCTION: u64 = 0xFEDC_BA98_7654_3211;

#[custom_op(domain = "test.custom_ops", version = 1, signature = (inputs: Vec<_>) -> _, inputs = 1..=64, side_effect)]
struct HostOp {
    function: u64,
    data_type: DataType,
    shape: Vec<usize>,
    #[default("")]
    handle: String,
}

impl Infer for HostOp {
    fn infer(&self, _: Vec<TensorInfo>) -> Result<TensorInfo> {
        assert_eq!(self.function, FUNCTION);
        Ok(TensorInfo::new(self.data_type, &self.shape))
    }
}

impl Grow for HostOp {
    fn grow(&self, graph: &mut TileGraph, inputs: Vec<View>, output: View) -> Result<()> {
        assert_eq!(self.function, FUNCTION);
        graph.call_host(&self.handle, &inputs, [&output]);
        Ok(())
    }
}

fn model(inputs: usize) -> Result<Model> {
    let mut builder = Builder::new();
    let [a, b] = ["a", "b"].map(|name| builder.input(name, f32s([10])));
    let attributes = Attributes::new().with("function", &FUNCTION.cast_signed());
    let attributes = attributes.with("data_type", &DataType::F32).with("shape", &[10]);
    let id = OperatorIdentifier::new("test.custom_ops", "HostOp", 2);
    let c = builder.custom_op(&id, [a, b].into_iter().cycle().take(inputs), attributes)?[0];
    builder.output("c", c);
    popart::onnx::from_bytes(&builder.model_proto()?)
}

fn add(inputs: &[Operand<'_>], outputs: &mut [OperandMut<'_>]) -> Result<()> {
    let mut sum = outputs[0].view_mut::<f32>()?;
    for input in inputs {
        sum += &input.view::<f32>()?;
    }
    Ok(())
}

fn call(session: &mut InferenceSession) -> Result<Vec<f32>> {
    let (a, b) = (Array1::from_elem(10, 1f32), Array1::from_elem(10, 2f32));
    Ok(session.run(StepIo::new().input("a", &a).input("b", &b))?.get("c")?.as_slice()?.to_vec())
}

#[test]
fn a_function_is_connected_before_or_after_preparing_the_device() -> Result<()> {
    for (device, is_early) in devices().into_iter().flat_map(|device| [(device.clone(), true), (device, false)]) {
        let builder = InferenceSession::builder(model(2)?, &device);
        let flow = DataFlow::new(1).anchor("c", AnchorReturnType::All);
        let mut session = builder.data_flow(flow).input_shape_info(InputShapeInfo::new()).build()?;
        if !is_early {
            session.prepare_device()?;
        }
        session.connect_host_function("", |inputs, outputs| {
            let (a, b) = (inputs[0].as_slice::<f32>()?, inputs[1].as_slice::<f32>()?);
            outputs[0].as_slice_mut()?.iter_mut().enumerate().for_each(|(i, c)| *c = a[i] + b[i]);
            Ok(())
        })?;
        session.prepare_device()?;
        assert_eq!(call(&mut session)?, [3.; 10]);
        assert_eq!(call(&mut session.fork()?)?, [3.; 10]);
    }
    Ok(())
}

#[test]
fn it_takes_1_to_64_inputs() -> Result<()> {
    for (device, (inputs, expected)) in devices().iter().zip([(1, 1.), (64, 96.)]) {
        let mut session = InferenceSession::new(model(inputs)?, device)?;
        session.connect_host_function("", add)?;
        assert_eq!(call(&mut session)?, [expected; 10]);
    }
    assert_fails(model(0), &["takes 1 to 64 inputs, but was given 0"]);
    assert_fails(model(65), &["but was given 65"]);
    Ok(())
}

#[test]
fn failures_name_the_handle_and_leave_the_session_usable() -> Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(model(2)?, &device)?;
        session.connect_host_function("early", add)?;
        assert_fails(session.prepare_device(), &["host function 'early' is unknown"]);
        assert_fails(session.connect_host_function("late", add), &["host function 'late' is unknown"]);
        assert_fails(call(&mut session), &["host function '' isn't connected", "the node of 'c'"]);

        session.connect_host_function("", |_, _| Err(Error::new("no luck")))?;
        assert_fails(call(&mut session), &["host function '': no luck"]);
        session.connect_host_function("", |inputs, _| inputs[0].as_slice::<i32>().map(drop))?;
        assert_fails(call(&mut session), &["f32[10] is asked for as i32"]);
        let mut calls = 0;
        session.connect_host_function("", move |inputs, outputs| {
            calls += 1;
            assert!(calls > 1, "not yet");
            add(inputs, outputs)
        })?;
        assert_fails(call(&mut session), &["host function '': panicked: not yet"]);
        assert_eq!(call(&mut session)?, [3.; 10]);
    }
    Ok(())
}

/// The same call, with no side effect declared.
#[custom_op(signature = (x: f32[]) -> f32[])]
struct Pure;

impl Grow for Pure {
    fn grow(&self, graph: &mut TileGraph, x: View, y: View) -> Result<()> {
        graph.call_host("log", [&x], [&y]);
        Ok(())
    }
}

#[test]
fn side_effects_are_neither_pruned_nor_merged_nor_reordered() -> Result<()> {
    graph! {
        fn note(x: f32[]) -> f32[2, 0] {
            host_op([x], FUNCTION, DataType::F32, [2, 0], handle = "log")
        }

        fn logged(x: f32[]) -> f32[] {
            pure(x * 100.0);
            note(x);
            note(x);
            repeat(2, x, |x| {
                note(x + 10.0);
                x + 1.0
            });
            x
        }
    }
    for device in devices() {
        let (mut session, (log, seen)) = (InferenceSession::new(logged::model(), &device)?, mpsc::channel());
        session.connect_host_function("log", move |inputs, outputs| {
            assert_eq!((inputs[0].shape(), outputs[0].shape()), (&[][..], &[2, 0][..]));
            log.send(inputs[0].as_slice::<f32>()?[0]).map_err(Error::new)
        })?;
        session.call::<Array0<f32>>(arr0(1f32))?;
        assert_eq!(Vec::from_iter(seen.try_iter()), [1., 1., 11., 12.]);
    }
    Ok(())
}

#[test]
fn a_handle_that_only_evaluation_calls_is_known_to_a_training_session() -> Result<()> {
    graph! {
        fn loss(x: f32[]) -> f32[] {
            var w: f32[] = init::ones();
            w * cond(popart::training(), || x, || pure(x))
        }
    }
    let mut session = TrainingSession::new(loss::model(), Sgd::new(0.5), &Device::cpu())?;
    session.connect_host_function("log", add)?;
    assert_eq!((session.step(arr0(1f32))?, session.evaluate(arr0(4f32))?), (1., 2.));
    Ok(())
}
