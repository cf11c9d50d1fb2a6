//! Fused maps and views: the values that they keep, and the supersteps and the memory that they save.

use fastrand::Rng;
use popart::DataType::{F16, F32};
use popart::half::f16;
use popart::ndarray::{Array1, Array3, ArrayD};
use popart::ops::{self, Concat, Slice, Sum, cast, gelu, matmul, reshape, swapaxes, transpose};
use popart::{
    Adam, Chip, Device, IpuModel, Model, Op, Patterns, Profile, SessionOptions, StepIo, Tensor, TensorData,
    TrainingSession, grad, graph, init, on_ipu,
};

use super::{chip, engine_options, model, profile, session};

fn unfused(mut options: SessionOptions) -> SessionOptions {
    options.patterns = Patterns::default().with("fuse_elementwise", false).with("strided_views", false);
    options
}

fn plain(model: &Model, tiles: usize) -> Profile {
    profile(model, &chip(tiles), SessionOptions::default())
}

/// The names of the steps that compute.
fn computed(profile: &Profile) -> Vec<&str> {
    profile.steps.iter().filter(|step| step.cycles.compute > 0).map(|step| &*step.name).collect()
}

/// The most bytes of temporaries on a chip of one tile.
fn temporaries(model: &Model, options: SessionOptions) -> usize {
    profile(model, &chip(1), options).memory.tiles[0].temporaries
}

fn rows(x: Tensor, start: i64, end: i64) -> Tensor {
    Slice::new().axis(0).start(start).stop(end).apply(x)
}

/// Random work on tensors of `f16[12, 8]`.
fn random_graph(random: &mut Rng, x: &[Tensor], chips: usize) -> Vec<Tensor> {
    let mut all = x.to_vec();
    for _ in 0..random.usize(1..40) {
        let [a, b] = [3, all.len()].map(|back| all[all.len() - 1 - random.usize(..back.min(all.len()))]);
        let shape = random.choice([[12, 8], [8, 12], [6, 16], [2, 48]]).unwrap();
        let (back, case, other) = (|x| reshape(x, [12, 8]), random.usize(..18), random.usize(..chips));
        all.push(on_ipu(other, || match case {
            0 => a + b,
            1 => a * b * 40.0,
            2 => gelu(a),
            3 => ops::select(ops::greater(a, b), a, -b),
            4 => cast(ops::tanh(cast(a, F32)) * cast(b, F32), F16),
            5 => back(reshape(a, shape) - rows(reshape(b, shape), 1, 2)),
            6 => back(transpose(reshape(a, shape))) + b,
            7 => back(swapaxes(reshape(a, [3, 4, 8]), 0, 1)) * b,
            8 => a - Sum::new().axis(1).keepdims(true).apply(b * b),
            9 => a * cast(ops::sqrt(ops::sum(cast(b, F32) * cast(b, F32))), F16),
            10 => Concat::new().axis(0).apply(vec![rows(a, 5, 12) * 0.5, rows(b, 2, 7)]),
            11 => matmul(ops::pad(rows(a, 1, 11), vec![[1, 1], [0, 0]]), transpose(rows(b, 3, 11))) * 0.1,
            12 => a + Slice::new().axis(1).start(3).stop(4).apply(b),
            13 => ops::softmax(a) + ops::flip(b),
            14 => a * cast(ops::random_uniform([12, 8]), F16),
            15 => back(Slice::new().axis(0).step(2).apply(Concat::new().axis(0).apply(vec![a, b]))),
            16 => a - Sum::new().axis(0).keepdims(true).apply(ops::relu(reshape(reshape(b, shape) * 0.5, [12, 8]))),
            _ => ops::tanh(a),
        }));
    }
    vec![all[all.len() - 1], all[random.usize(..all.len())], transpose(all[random.usize(..all.len())])]
}

#[test]
fn fusing_changes_no_bit() {
    let random = &mut Rng::with_seed(1);
    for case in 0..90 {
        let chips = 1 + case % 2;
        let model = model(F16, &[&[12, 8], &[12, 8]], |x| random_graph(random, x, chips));
        let inputs =
            [(); 2].map(|()| ArrayD::from_shape_simple_fn(vec![12, 8], || f16::from_f32(random.f32() * 60. - 30.)));
        let device =
            Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(random.choice([1, 5, 64]).unwrap()).with_ipus(chips));
        let key = ["debug.allowOutOfMemory", "target.saturateHalfOverflow", "debug.nanOverflowMode"][case % 3];
        let [fused, separate] =
            [engine_options(&[(key, "true")]), unfused(engine_options(&[(key, "true")]))].map(|options| {
                let results: Vec<TensorData> =
                    session(&model, &device, options).call((&inputs[0], &inputs[1])).unwrap();
                let bits = |x: &f16| if x.is_nan() { u16::MAX } else { x.to_bits() };
                Vec::from_iter(results.iter().map(|result| result.view::<f16>().unwrap().map(bits)))
            });
        assert_eq!(fused, separate, "case {case}");
    }
}

#[test]
fn each_fused_function_is_rounded_stochastically() {
    // At 2048 an `f16` steps by 2, so each sum goes up one time in four, and the two are independent.
    let sums = model(F16, &[&[20_000]], |x| vec![x[0] + 0.5 + 0.5]);
    let mut session = session(&sums, &chip(4), engine_options(&[("prng.enableStochasticRounding", "true")]));
    let outputs = session.run(StepIo::new().input("x0", &Array1::from_elem(20_000, f16::from_f32(2048.)))).unwrap();
    assert!(computed(&session.profile().unwrap()).contains(&"AddAdd<f16>"));
    for (sum, share) in [(2048., 9. / 16.), (2050., 6. / 16.), (2052., 1. / 16.)] {
        let count = outputs["y0"].view::<f16>().unwrap().iter().filter(|it| it.to_f32() == sum).count();
        assert!((count as f64 / 20_000. - share).abs() < 0.015, "{count} of {sum}");
    }
}

#[test]
fn connected_maps_are_one_superstep_unless_that_is_switched_off() {
    let maps = model(F32, &[&[64, 64], &[64]], |x| vec![ops::exp(reshape(x[0] + x[1], [4096]) * 2.0)]);
    let found = plain(&maps, 4);
    assert_eq!(computed(&found), ["AddMulExp<f32>"]);
    let (mut checked, mut without) = (SessionOptions::default(), SessionOptions::default());
    (checked.enable_floating_point_checks, without.patterns) = (true, Patterns::none());
    for options in [checked, without] {
        assert_eq!(computed(&profile(&maps, &chip(4), options)), ["Add<f32>", "Mul<f32>", "Exp<f32>"]);
    }
}

#[test]
fn gelu_and_its_gradient_hold_no_singles() {
    const HALVES: usize = 2 * 128 * 128;
    let forward = model(F16, &[&[128, 128]], |x| vec![gelu(x[0])]);
    assert_eq!(temporaries(&forward, SessionOptions::default()), 2 * HALVES);
    let both = model(F16, &[&[128, 128], &[128, 128]], |x| vec![grad(ops::sum(ops::softmax(gelu(x[0])) * x[1]), x[0])]);
    // The two inputs, the softmax, and one more that becomes the result.
    assert!(temporaries(&both, SessionOptions::default()) < 5 * HALVES);
    assert!(temporaries(&both, unfused(SessionOptions::default())) >= 7 * HALVES);
    let found = plain(&both, 1);
    let ops = found.steps.iter().filter(|step| step.name.contains("Erf")).map(|step| &found.ops[step.op]);
    assert_eq!(Vec::from_iter(ops.map(|op| (&*op.name, op.backward))), [("gelu", false), ("gelu", true)]);
}

#[test]
fn random_bits_and_the_operand_of_a_norm_get_no_memory() {
    let dropped = model(F16, &[&[8192]], |x| vec![ops::select(ops::less(ops::random_uniform([8192]), 0.9), x[0], 0.0)]);
    assert!(temporaries(&dropped, SessionOptions::default()) < 2 * 16_384 + 200);
    let norm = model(F16, &[&[8192]], |x| vec![ops::sum(cast(x[0], F32) * cast(x[0], F32))]);
    assert!(temporaries(&norm, SessionOptions::default()) < 16_384 + 200);
    assert_eq!(computed(&plain(&norm, 1)), ["ReduceSum<f16>"]);
    let finite = model(F32, &[&[8192]], |x| vec![ops::sum(ops::select(ops::isfinite(x[0]), x[0], 0.0))]);
    assert!(temporaries(&finite, SessionOptions::default()) < 32_768 + 200);
    assert!(computed(&plain(&finite, 1))[0].contains("Select"));
}

graph! {
    fn scaled(x: f16[]) -> f16[] {
        var weight: f16[16384] = init::ones();
        ops::sum(weight) * x
    }
}

#[test]
fn an_update_holds_no_singles_but_its_state() -> popart::Result<()> {
    let singles = 4 * 16384;
    let adam = TrainingSession::new(scaled::model(), Adam::new(0.1), &chip(1))?.profile()?;
    assert!(adam.memory.tiles[0].temporaries < singles, "{adam}");
    // LAMB needs the norm of its direction before it can apply that.
    let lamb = TrainingSession::new(scaled::model(), popart::Lamb::new(0.1), &chip(1))?.profile()?;
    assert!(lamb.memory.tiles[0].temporaries < 2 * singles, "{lamb}");
    Ok(())
}

#[test]
fn nothing_large_is_kept_for_a_later_map_or_slice() {
    let later = |first: fn(Tensor) -> Tensor| {
        model(F32, &[&[128, 128], &[128, 1]], |x| {
            let small = first(ops::softmax(x[0]));
            let large = ops::softmax(ops::softmax(ops::softmax(x[1] * transpose(x[1]))));
            vec![ops::select(ops::greater(large, 0.0), cast(small, F32), large)]
        })
    };
    for model in [later(|x| ops::greater(x, 0.01)), later(|x| rows(x, 0, 1))] {
        assert!(
            temporaries(&model, SessionOptions::default()) <= temporaries(&model, unfused(SessionOptions::default()))
        );
    }
}

#[test]
fn a_map_reads_views_where_they_lie() {
    let heads = model(F32, &[&[16, 8, 32]], |x| vec![ops::exp(swapaxes(ops::softmax(x[0]), 0, 1))]);
    let found = plain(&heads, 8);
    let last = found.steps.iter().rfind(|step| step.cycles.compute > 0).unwrap();
    assert_eq!((&*last.name, last.cycles.exchange), ("Exp<f32>", 0));
    assert!(!computed(&found).contains(&"Transpose<f32>"));
    let halves = model(F32, &[&[64, 64]], |x| vec![rows(x[0], 0, 32) * rows(x[0], 32, 64)]);
    assert_eq!(computed(&plain(&halves, 8)), ["Mul<f32>"]);
    // A vertex can't read across rows.
    let across = model(F32, &[&[64, 64]], |x| vec![x[0] + transpose(x[0])]);
    assert_eq!(computed(&plain(&across, 8)), ["Transpose<f32>", "Add<f32>"]);
}

#[test]
fn a_slice_is_broadcast_between_rows_that_are_not_its_sources() {
    let sums = model(F32, &[&[11], &[2, 2, 3]], |x| vec![reshape(rows(x[0], 1, 7), [2, 1, 3]) + x[1]]);
    let flat = Array1::range(0_f32, 11., 1.);
    let other = Array3::from_shape_fn([2, 2, 3], |(_, middle, _)| 100. * middle as f32);
    let expected = Array3::from_shape_fn([2, 2, 3], |(outer, middle, at)| (1 + 3 * outer + at + 100 * middle) as f32);
    let mut session = session(&sums, &chip(4), SessionOptions::default());
    assert_eq!(session.call::<Array3<f32>>((&flat, &other)).unwrap(), expected);
}

#[test]
fn a_product_rearranges_a_view_once() {
    let views: [fn(Tensor) -> Tensor; 3] = [
        |x| swapaxes(reshape(Slice::new().axis(1).stop(64).apply(x), [128, 2, 32]), 0, 1),
        |x| Concat::new().axis(0).apply(vec![x, x]),
        |x| ops::pad(x, vec![[0, 64], [0, 0]]),
    ];
    for view in views {
        let product = model(F32, &[&[128, 128], &[128, 64]], |x| {
            let left = view(ops::exp(x[0]));
            vec![matmul(left, rows(x[1], 0, left.dim(-1) as i64))]
        });
        let found = plain(&product, 16);
        assert!(!computed(&found).iter().any(|name| name.starts_with("Rearrange")), "{:?}", computed(&found));
    }
}
