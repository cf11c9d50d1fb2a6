//! The values that plans compute.

use fastrand::Rng;
use popart::half::f16;
use popart::ndarray::{Array1, Array2, ArrayD, array};
use popart::ops::{self, Conv2d, MaxPool2d, Sum, matmul, swapaxes};
use popart::{DataType, Device, Model, Op, SessionOptions, StepIo, Tensor, grad, repeat};

use super::{chip, engine_options, model, product_options, session};

/// Small whole numbers, whose sums are exact in any order.
fn whole_numbers(random: &mut Rng, shape: &[usize]) -> ArrayD<f32> {
    ArrayD::from_shape_simple_fn(shape, || f32::from(random.i8(-3..=3)))
}

/// Runs a graph on the CPU and under a random plan on a random chip, and compares.
fn agrees(random: &mut Rng, shapes: &[&[usize]], body: impl FnOnce(&[Tensor]) -> Vec<Tensor>) {
    let model = model(DataType::F32, shapes, body);
    let inputs: Vec<_> = shapes.iter().map(|shape| whole_numbers(random, shape)).collect();
    let run = |device: &Device, options| {
        let io = inputs.iter().enumerate().fold(StepIo::new(), |io, (index, x)| io.input(&format!("x{index}"), x));
        session(&model, device, options).run(io).unwrap()
    };
    let tiles = random.choice([1, 2, 7, 64, 1472]).unwrap();
    let proportion = random.choice(["0.6", "0.002", "0"]).unwrap();
    let mut options = product_options(&[("availableMemoryProportion", proportion)]);
    options.engine_options.insert("debug.allowOutOfMemory".into(), "true".into());
    let found = run(&chip(tiles), options);
    for (name, expected) in run(&Device::cpu(), SessionOptions::default()).iter() {
        let [found, expected] = [&found[name.as_str()], expected].map(|data| data.view::<f32>().unwrap());
        let is_close = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= 1e-4 || (a.is_nan() && b.is_nan());
        assert!(found.iter().zip(&expected).all(is_close), "{name} of {shapes:?} on {tiles} tiles within {proportion}");
    }
}

/// A result, and the gradients of the sum of its squares.
fn with_gradients(y: Tensor, x: &[Tensor]) -> Vec<Tensor> {
    [vec![y], grad(Sum::new().apply(y * y), x.to_vec())].concat()
}

fn size(random: &mut Rng) -> usize {
    random.choice([0, 1, 1, 2, 3, 5, 8, 17, 33, 70]).unwrap()
}

#[test]
fn every_plan_of_a_matrix_product_gives_its_values() {
    let random = &mut Rng::with_seed(1);
    for case in 0..80 {
        let (rows, columns, depth) = (size(random), size(random), if case % 4 == 0 { 600 } else { size(random) });
        let batches = random.choice([[&[][..], &[]], [&[3], &[]], [&[], &[2]], [&[2, 1], &[3]], [&[4], &[4]]]).unwrap();
        let swaps = [random.bool(), random.bool()];
        let shapes = [(0, [rows, depth]), (1, [depth, columns])]
            .map(|(side, [a, b])| [batches[side], &if swaps[side] { [b, a] } else { [a, b] }].concat());
        agrees(random, &[&shapes[0], &shapes[1]], |x| {
            let [left, right] = [0, 1].map(|side| if swaps[side] { swapaxes(x[side], -1, -2) } else { x[side] });
            with_gradients(matmul(left, right), x)
        });
    }
}

#[test]
fn every_plan_of_a_convolution_and_of_its_gradients_gives_its_values() {
    let random = &mut Rng::with_seed(2);
    for _ in 0..60 {
        let [batch, groups, window, stride, dilation] = [3, 3, 3, 3, 2].map(|most| random.usize(1..=most));
        let [channels, filters] = [(); 2].map(|()| random.choice([1, 3, 20]).unwrap());
        let [height, width, padding] = [5..12, 5..9, 0..3].map(|range| random.usize(range));
        let shapes = [[batch, groups * channels, height, width], [groups * filters, channels, window, window]];
        let conv = Conv2d::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
        agrees(random, &[&shapes[0], &shapes[1]], |x| with_gradients(conv.apply((x[0], x[1], None)), x));
    }
}

#[test]
fn every_other_primitive_is_scheduled_for_any_shape() {
    let cases: [fn(Tensor) -> Tensor; 14] = [
        |x| x * Sum::new().axis(1).keepdims(true).apply(x),
        |x| x + Sum::new().axis([0, 2]).keepdims(true).apply(x),
        |x| ops::reshape(ops::transpose(x), x.shape()) - x,
        |x| ops::softmax(x) + ops::LogSoftmax::new().axis(0).apply(x),
        |x| ops::Cumsum::new().axis(1).apply(x),
        |x| ops::Sort::new().axis(1).apply(x),
        |x| ops::Concat::new().axis(1).apply(vec![x, ops::flip(x), x]),
        |x| ops::pad(x, vec![[1, 0], [0, 2], [3, 3]]),
        |x| ops::Slice::new().step(-3).apply(x),
        |x| ops::Take::new().axis(1).apply((x, ops::cast(ops::abs(x), DataType::I32) % 2)),
        |x| ops::take_along_axis(x, ops::argsort(x)),
        |x| ops::cast(ops::Argmax::new().axis(1).apply(x), DataType::F32) * ops::sum(x),
        |x| MaxPool2d::new(2).padding(1).apply(ops::expand_dims(x, 0)),
        |x| {
            let start = ops::cast(ops::sum(x * 0.0), DataType::I32);
            let row = ops::DynamicSlice::new(1).axis(1).apply((x, start));
            ops::DynamicUpdate::new().axis(1).apply((x, row * 2.0, start + 1))
        },
    ];
    let random = &mut Rng::with_seed(3);
    for case in cases.iter().cycle().take(8 * cases.len()) {
        let shape = [size(random).clamp(1, 5), size(random).max(2), size(random).clamp(1, 17)];
        agrees(random, &[&shape], |x| with_gradients(case(x[0]), x));
    }
}

fn halves(model: &Model, device: &Device, options: SessionOptions, inputs: [&Array2<f32>; 2]) -> Array2<f32> {
    let [a, b] = inputs.map(|input| input.mapv(f16::from_f32));
    session(model, device, options).call::<Array2<f16>>((&a, &b)).unwrap().mapv(f16::to_f32)
}

#[test]
fn half_partials_lose_what_float_partials_keep() {
    // At 2048, `f16` steps by 2, so a sum of sixteen more terms of 1/32 is lost each time.
    let mut left = Array2::from_elem([32, 1040], 1.0 / 32.0);
    left.column_mut(0).fill(2048.0 - 15.0 / 32.0);
    let left = left.mapv(|value| f16::from_f32(value).to_f32());
    let (right, product) =
        (Array2::ones([1040, 16]), model(DataType::F16, &[&[32, 1040], &[1040, 16]], |x| vec![matmul(x[0], x[1])]));
    for (partials, sum) in [("float", 2080.0), ("half", 2048.0)] {
        let found = halves(&product, &chip(1), product_options(&[("partialsType", partials)]), [&left, &right]);
        assert_eq!(found, Array2::from_elem([32, 16], sum), "{partials}");
    }
    // Tiles that share the depth start sums of their own.
    let found = halves(&product, &chip(64), product_options(&[("partialsType", "half")]), [&left, &right]);
    assert!(found[[0, 0]] > 2070.0, "{found}");
}

#[test]
fn half_overflow_is_an_option() {
    let (x, y) = (array![[300., -300.], [2., 0.]], array![[300., 0.], [0., 1.]]);
    let cases = model(DataType::F16, &[&[2, 2], &[2, 2]], |x| vec![ops::concat([x[0] * 300.0, matmul(x[0], x[1])])]);
    for (key, large) in
        [("", f32::INFINITY), ("target.saturateHalfOverflow", 65504.), ("debug.nanOverflowMode", f32::NAN)]
    {
        let options = if key.is_empty() { SessionOptions::default() } else { engine_options(&[(key, "true")]) };
        let expected = array![[large, -large], [600., 0.], [large, -300.], [600., 0.]];
        assert_eq!(halves(&cases, &Device::ipu_model(), options, [&x, &y]).to_string(), expected.to_string());
    }
}

#[test]
fn stochastic_rounding_keeps_small_updates_and_follows_the_seed() {
    let updates = model(DataType::F16, &[&[500]], |x| vec![repeat(200, x[0], |x| x + 0.25)]);
    let start = Array1::from_elem(500, f16::from_f32(2048.));
    let runs = |is_on: &str, seed| {
        let mut options = engine_options(&[("prng.enableStochasticRounding", is_on)]);
        options.seed = seed;
        let mut session = session(&updates, &chip(4), options);
        [(); 2].map(|()| session.call::<Array1<f16>>(&start).unwrap().mapv(f16::to_f32))
    };
    assert_eq!(runs("false", 0)[0], Array1::from_elem(500, 2048.));
    let [first, second] = runs("true", 0);
    assert!(
        (first.mean().unwrap() - 2098.).abs() < 2. && first.iter().all(|sum| (2056. ..2150.).contains(sum)),
        "{first}"
    );
    assert_ne!(first, second);
    assert_eq!(runs("true", 0), [first.clone(), second]);
    assert_ne!(runs("true", 1)[0], first);
}
