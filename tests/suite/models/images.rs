//! Ops on images and signals that have kernels of their own: their gradients, their memory, and what they refuse.

use popart::ndarray::{ArrayD, arr0};
use popart::prelude::*;
use popart::{GradientCheck, Model, Result, TensorData, onnx};

use super::meanings::file;
use super::message::{Message, node};
use crate::common::{assert_fails, devices};

fn noise(shape: &[usize]) -> ArrayD<f32> {
    let mut random = fastrand::Rng::with_seed(shape.len() as u64);
    ArrayD::from_shape_simple_fn(shape, || random.f32() * 2.0 - 1.0)
}

fn constant(name: &str, data: impl Into<TensorData>) -> Message {
    node(&format!("{name} = Constant()")).valued(data)
}

fn model(nodes: &[Message], inputs: &[TensorData]) -> Result<Model> {
    onnx::from_bytes(file(21, nodes, inputs, false).as_ref())
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let boxes = || constant("boxes", array![[0.43f64, 1.21, 5.17, 4.32], [-2.11, 2.57, 3.05, 8.19]]);
    let align = |mode| node("y = RoiAlign(a, boxes, images)").with("output_height", 2).with("mode", mode);
    let [mean, max] = ["avg", "max"].map(|mode| vec![boxes(), constant("images", array![1i64, 0]), align(mode)]);
    let regions = constant("regions", array![[1.2f64, 0., 1., 4., 4.], [0.2, 3., 2., 9., 9.]]);
    let pool = vec![regions, node("y = MaxRoiPool(a, regions)").with("pooled_shape", [2, 3])];
    let with_places = vec![node("y, places = MaxPool(a)").with("kernel_shape", [2, 3])];
    let image = || TensorData::from(noise(&[2, 7, 5, 6]).mapv(f64::from));
    let mut cases = Vec::from([mean, max, pool, with_places].map(|nodes| (nodes, vec![image()])));
    // Finite differences mustn't straddle the corner at a whole offset.
    let [w, offsets, mask] =
        [[2, 7, 2, 2], [2, 8, 4, 5], [2, 4, 4, 5]].map(|it| noise(&it).mapv(f64::from) * 0.3 + 0.5);
    cases.push((vec![node("y = DeformConv(a, b, c, , d)")], vec![image(), w.into(), offsets.into(), mask.into()]));
    for ((nodes, inputs), device) in cases.iter().flat_map(|case| devices().map(|device| (case, device))) {
        GradientCheck::new(model(nodes, inputs)?).device(&device).run(&inputs[..])?;
    }
    Ok(())
}

#[test]
fn a_step_allocates_nothing_and_needs_about_as_much_memory_as_its_operands() -> Result<()> {
    let boxes = Array2::from_shape_fn((1000, 4), |(n, at)| (n % 40 + at / 2 * 150) as f32);
    let align = node("y = RoiAlign(a, b, c)").with("output_height", 7).with("output_width", 7);
    let resize = node("y = Resize(a, , scales)").with("mode", "cubic");
    let places = node("maxima, y = MaxPool(a)").with("kernel_shape", [5, 5]).with("strides", [2, 2]);
    let cases: [(_, Vec<TensorData>); 4] = [
        (vec![align], vec![noise(&[1, 16, 200, 200]).into(), boxes.into(), Array1::<i64>::zeros(1000).into()]),
        (vec![constant("scales", array![1f32, 1., 2., 2.]), resize], vec![noise(&[1, 3, 400, 500]).into()]),
        (vec![places], vec![noise(&[1, 8, 300, 300]).into()]),
        (vec![constant("axis", arr0(1i64)), node("y = DFT(a, , axis)")], vec![noise(&[16, 44_101, 1]).into()]),
    ];
    for (nodes, inputs) in cases {
        let mut options = SessionOptions::default();
        options.memory_budget = Some(24 << 20);
        let device = Device::cpu().with_threads(2);
        let mut session = InferenceSession::builder(model(&nodes, &inputs)?, &device).options(options).build()?;
        session.call::<TensorData>(&inputs[..])?;
        let mut copy = InferenceSession::new(model(&[node("y = Identity(a)")], &inputs)?, &device)?;
        copy.call::<TensorData>(&inputs[..])?;
        let [own, least] = [session, copy].map(|mut session| {
            allocation_counter::measure(|| _ = session.call::<TensorData>(&inputs[..]).unwrap()).count_total
        });
        assert_eq!(own, least);
    }
    Ok(())
}

#[test]
fn regions_that_name_no_image_or_dwarf_it_are_errors() -> Result<()> {
    for (side, image, message) in
        [(2f32, 1i64, "out of range"), (1e9, 0, "far larger"), (f32::INFINITY, 0, "far larger")]
    {
        let inputs = [noise(&[1, 2, 4, 4]).into(), array![[0., 0., side, side]].into(), array![image].into()];
        for device in devices() {
            let mut session = InferenceSession::new(model(&[node("y = RoiAlign(a, b, c)")], &inputs)?, &device)?;
            assert_fails(session.call::<TensorData>(&inputs[..]), &[message]);
        }
    }
    Ok(())
}
