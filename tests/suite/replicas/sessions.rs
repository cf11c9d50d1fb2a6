//! What goes into replicas, what comes out, and what each has for itself.

use popart::ops::{host_load, host_store, random_uniform, remote_load, remote_store};
use popart::prelude::*;
use popart::{Arrays, ErrorKind, RemoteBuffer, Result};

use super::{inference, options};
use crate::common::{assert_fails, devices};

#[custom_op(domain = "test.replicas", signature = (x: f32[n]) -> f32[n], side_effect)]
struct AskHost {}

impl Grow for AskHost {
    fn grow(&self, graph: &mut TileGraph, x: View, y: View) -> Result<()> {
        graph.call_host("ask", [&x], [&y]);
        Ok(())
    }
}

graph! {
    fn affine(x: f32[n], shift: f32[1]) -> (f32[n], f32[]) {
        var w: f32[] = init::ones();
        (x * w + shift, sum(x))
    }

    fn streamed() -> f32[] {
        let load = |name| host_load(name, scalar());
        repeat(2, Tensor::from(0.0), |total| {
            let x = load("x") * load("factor");
            host_store("products", x);
            total + x
        })
    }

    fn running_total(x: f32[1]) -> f32[1] {
        state total: f32[1] = init::zeros();
        total += x;
        total
    }

    fn counting(at: i32[1]) -> f32[1] {
        buffer counts: f32[2] = init::zeros();
        counts += 1.0;
        counts[at]
    }

    fn noise() -> f32[1, 8] {
        random_uniform([1, 8])
    }

    fn swap(x: f32[1], store: &RemoteBuffer) -> f32[1] {
        let before = remote_load(store, 0);
        remote_store(store, 0, x);
        before
    }

    fn asking(x: f32[n]) -> f32[n] {
        ask_host(x)
    }
}

fn scalar() -> TensorInfo {
    TensorInfo::new(DataType::F32, [])
}

fn broadcasting(name: &str) -> SessionOptions {
    let mut options = options(2);
    options.broadcast_inputs.insert(name.into());
    options
}

#[test]
fn a_call_splits_or_broadcasts_and_joins() -> Result<()> {
    for device in devices() {
        let mut session = InferenceSession::builder(affine::model(), &device).options(broadcasting("shift")).build()?;
        let inputs = (&array![1f32, 2., 3., 4.], &array![0.5f32]);
        assert_eq!(session.call::<Vec<Array1<f32>>>(inputs)?, [array![1.5, 2.5, 3.5, 4.5], array![3., 7.]]);
        let mut fork = session.fork()?;
        session.write_weights(&Arrays::from_iter([("w", arr0(2f32))]))?;
        assert_eq!(session.call::<Vec<Array1<f32>>>(inputs)?[0], array![2.5, 4.5, 6.5, 8.5]);
        assert_eq!(fork.call::<Vec<Array1<f32>>>(inputs)?[0], array![1.5, 2.5, 3.5, 4.5]);
    }
    Ok(())
}

#[test]
fn anchors_come_back_for_each_replica() -> Result<()> {
    let flow = DataFlow::new(3).anchor("output_0", AnchorReturnType::All).anchor("output_1", AnchorReturnType::Sum);
    let builder = InferenceSession::builder(affine::model(), &Device::cpu()).options(broadcasting("shift"));
    let shapes = popart::InputShapeInfo::new().with("x", TensorInfo::new(DataType::F32, [1]));
    let mut session = builder.data_flow(flow).input_shape_info(shapes).build()?;
    let (x, shift) = (array![[[1f32], [2.]], [[3.], [4.]], [[5.], [6.]]], array![[10f32], [20.], [30.]]);
    let mut anchors = session.init_anchor_arrays()?;
    session.run(StepIo::new().input("x", &x).input("shift", &shift).outputs(&mut anchors))?;
    assert_eq!(anchors["output_0"], array![[[11f32], [12.]], [[23.], [24.]], [[35.], [36.]]].into());
    assert_eq!(anchors["output_1"], array![9f32, 12.].into());
    assert_fails(session.run(StepIo::new().input("x", &shift).input("shift", &shift)), &["'x'", "2 replicas"]);
    Ok(())
}

#[test]
fn streams_have_an_axis_for_the_replicas() -> Result<()> {
    for device in devices() {
        let mut session =
            InferenceSession::builder(streamed::model(), &device).options(broadcasting("factor")).build()?;
        let (x, factor) = (array![[1f32, 2.], [3., 4.]], array![10f32, 100.]);
        let results = session.run(StepIo::new().input("x", &x).input("factor", &factor))?;
        assert_eq!(results["products"], array![[10f32, 20.], [300., 400.]].into());
        assert_eq!(results["output_0"], array![310f32, 420.].into());
        assert_fails(session.run(StepIo::new().input("x", &x).input("factor", &1f32)), &["'factor'", "run out"]);
    }
    Ok(())
}

#[test]
fn each_replica_has_its_own_state_and_random_numbers() -> Result<()> {
    for device in devices() {
        let mut totals = inference(running_total::model(), 2, &device)?;
        totals.call::<Array1<f32>>(array![1f32, 2.])?;
        assert_eq!(totals.call::<Array1<f32>>(array![10f32, 20.])?, array![11., 22.]);
        totals.reset_state()?;
        assert_eq!(totals.call::<Array1<f32>>(array![3f32, 4.])?, array![3., 4.]);

        let mut session = inference(noise::model(), 3, &device)?;
        let draws: [Array2<f32>; 2] = [session.call(())?, session.call(())?];
        let distinct: std::collections::BTreeSet<_> = draws.iter().flatten().map(|it| it.to_bits()).collect();
        assert_eq!(distinct.len(), 2 * 3 * 8);
        assert_eq!(inference(noise::model(), 3, &device)?.call::<Array2<f32>>(())?, draws[0]);
    }
    Ok(())
}

#[test]
fn each_replica_has_its_own_remote_buffers_and_host_functions() -> Result<()> {
    for device in devices() {
        let store = RemoteBuffer::new("store", TensorInfo::new(DataType::F32, [1]), 1)?;
        let mut session = inference(swap::model(&store), 3, &device)?;
        session.write_remote(&store, 0, array![7f32])?;
        session.replica(0)?.write_remote(&store, 0, array![8f32])?;
        assert_eq!(session.call::<Array1<f32>>(array![1f32, 2., 3.])?, array![8., 7., 7.]);
        assert_eq!(session.replica(2)?.read_remote(&store, 0)?, array![3f32].into());

        let answer = |value: f32| {
            move |_: &[Operand<'_>], outputs: &mut [OperandMut<'_>]| outputs[0].view_mut().map(|mut y| y.fill(value))
        };
        let mut session = inference(asking::model(), 3, &device)?;
        session.replica(0)?.connect_host_function("ask", answer(1.))?;
        assert_fails(session.call::<Array1<f32>>(Array1::<f32>::zeros(3)), &["isn't connected", "in replica"]);
        session.connect_host_function("ask", answer(2.))?;
        session.replica(1)?.connect_host_function("ask", answer(3.))?;
        assert_eq!(session.call::<Array1<f32>>(Array1::<f32>::zeros(3))?, array![2., 3., 2.]);
    }
    Ok(())
}

#[test]
fn a_failure_on_one_replica_writes_no_buffer() -> Result<()> {
    let mut session = inference(counting::model(), 2, &Device::cpu())?;
    assert_fails(session.call::<Array1<f32>>(array![0, 2]), &["out of range", "in replica 1"]);
    assert_eq!(session.call::<Array1<f32>>(array![0, 1])?, array![1., 1.]);
    Ok(())
}

#[test]
fn mistakes_are_errors() -> Result<()> {
    let cpu = Device::cpu();
    assert_fails(inference(affine::model(), 0, &cpu), &["1 to 256 replicas, not 0"]);
    let (mut session, two) = (inference(affine::model(), 2, &cpu)?, array![1f32, 2.]);
    assert_fails(session.replica(2), &["no replica 2"]);
    assert_fails(session.call::<Vec<Array1<f32>>>((array![1f32, 2., 3.], &two)), &["'x'", "f32[3]", "2 replicas"]);
    session.canceller().cancel();
    assert_eq!(session.call::<Vec<Array1<f32>>>((&two, &two)).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(session.call::<Vec<Array1<f32>>>((&two, &two))?[0], array![2., 4.]);

    let mut misspelt = InferenceSession::builder(affine::model(), &cpu).options(broadcasting("shfit")).build()?;
    assert_fails(misspelt.call::<Vec<Array1<f32>>>((&two, &two)), &["broadcast_inputs", "did you mean 'shift'"]);
    Ok(())
}
