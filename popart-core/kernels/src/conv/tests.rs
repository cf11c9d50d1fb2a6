use crate::DataType::*;
use fastrand::Rng;

use super::*;
use crate::function::Reduction;
use crate::testing::{Aligned, pools, whole};
use crate::{DataType, Window, WindowAxis};

/// Every `[tap, position, element]` at which a window reads the input, in order, and how many of each there are.
pub fn tap_reads(spec: &ConvSpec) -> (Vec<[usize; 3]>, [usize; 3]) {
    let (mut tap_reads, mut counts) = (vec![[0; 3]], [1; 3]);
    for (axis, &length) in spec.window.iter().zip(&spec.spatial) {
        let (positions, outer) = (axis.positions(length), std::mem::take(&mut tap_reads));
        for (tap, position) in (0..axis.size).flat_map(|tap| (0..positions).map(move |position| (tap, position))) {
            let element = (position * axis.stride + tap * axis.dilation) as isize - axis.before;
            if (0..length as isize).contains(&element) {
                tap_reads.extend(
                    outer.iter().map(|[t, p, e]| {
                        [t * axis.size + tap, p * positions + position, e * length + element as usize]
                    }),
                );
            }
        }
        counts = [counts[0] * axis.size, counts[1] * positions, counts[2] * length];
    }
    tap_reads.sort_unstable();
    (tap_reads, counts)
}

/// An input, weights and an output gradient, and what the definition gives for the arrays of the same three shapes.
pub fn by_definition(spec: &ConvSpec, mut values: impl FnMut(usize) -> Vec<f64>) -> [[Vec<f64>; 3]; 2] {
    let (tap_reads, [taps, positions, elements]) = tap_reads(spec);
    let (channels, filters) = (spec.channels / spec.groups, spec.filters / spec.groups);
    let sizes =
        [spec.batch * spec.channels * elements, spec.filters * channels * taps, spec.batch * spec.filters * positions];
    let ([x, w, y], [mut dx, mut dw, mut out]) = (sizes.map(&mut values), sizes.map(|size| vec![0.0; size]));
    for (image, filter) in (0..spec.batch).flat_map(|image| (0..spec.filters).map(move |filter| (image, filter))) {
        for channel in 0..channels {
            for [tap, position, element] in &tap_reads {
                let i = (image * spec.channels + filter / filters * channels + channel) * elements + element;
                let k = (filter * channels + channel) * taps + tap;
                let o = (image * spec.filters + filter) * positions + position;
                out[o] += x[i] * w[k];
                dx[i] += y[o] * w[k];
                dw[k] += x[i] * y[o];
            }
        }
    }
    [[x, w, y], [dx, dw, out]]
}

pub fn random_spec(rng: &mut Rng, data_type: DataType, rank: usize) -> ConvSpec {
    let axis = |rng: &mut Rng| WindowAxis {
        size: rng.usize(1..4),
        stride: [1, 1, 2, 3][rng.usize(0..4)],
        dilation: [1, 1, 2][rng.usize(0..3)],
        before: [0, 0, 1, 1, 3, -1][rng.usize(0..6)],
        after: [0, 0, 1, 1, 3, -1][rng.usize(0..6)],
    };
    let mut size = |most: usize| if rng.u8(0..30) == 0 { 0 } else { rng.usize(1..=most) };
    let groups = size(3).max(1);
    let (batch, channels, filters) = (size(3), groups * size(4), groups * size(8));
    let spatial = (0..rank).map(|_| size(24 / rank)).collect();
    ConvSpec { data_type, batch, channels, filters, groups, spatial, window: (0..rank).map(|_| axis(rng)).collect() }
}

/// Checks that `run(result, scratch)` gives `expected`.
fn expect(spec: &ConvSpec, expected: &[f64], scratch: usize, run: impl FnOnce(&mut [u8], &mut [u8])) {
    let expected = Aligned::of(spec.data_type, expected);
    let mut result = Aligned::dirty(expected.len());
    run(&mut result, &mut Aligned::dirty(scratch));
    assert!(*result == *expected, "{spec:?}");
}

const TYPES: [DataType; 8] = [F32, F32, F32, F16, BF16, F64, I32, I64];

#[test]
fn convolutions_and_their_gradients_match_the_definition() {
    let (mut rng, pools) = (Rng::with_seed(1), pools());
    for case in 0..400 {
        let spec = random_spec(&mut rng, TYPES[case / 4 % 8], case % 4);
        let [given, [dx, dw, out]] = by_definition(&spec, |count| whole(&mut rng, count));
        let [x, w, y] = given.map(|values| Aligned::of(spec.data_type, &values));
        for pool in &pools {
            let conv = Conv::new(&spec, pool.isa(), pool.threads());
            expect(&spec, &out, conv.scratch_bytes(), |result, scratch| conv.run(pool, &x, &w, result, scratch));
            let conv = ConvTranspose::new(&spec, pool.isa(), pool.threads());
            expect(&spec, &dx, conv.scratch_bytes(), |result, scratch| conv.run(pool, &y, &w, result, scratch));
            let conv = ConvWeights::new(&spec, pool.isa(), pool.threads());
            expect(&spec, &dw, conv.scratch_bytes(), |result, scratch| conv.run(pool, &x, &y, result, scratch));
        }
    }
}

#[test]
fn pooling_unfolding_and_folding_match_the_definition() {
    let (mut rng, pool) = (Rng::with_seed(2), &pools()[1]);
    for case in 0..400 {
        let spec = random_spec(&mut rng, TYPES[case / 4 % 8], case % 4);
        let (tap_reads, [taps, positions, elements]) = tap_reads(&spec);
        let (data_type, planes) = (spec.data_type, spec.batch * spec.channels * if case % 20 == 0 { 200 } else { 1 });
        let (x, columns) = (whole(&mut rng, planes * elements), whole(&mut rng, planes * taps * positions));
        let lowest = if data_type == I32 { f64::from(i32::MIN) } else { f64::NEG_INFINITY };
        let (mut sums, mut maxima) = (vec![0.0; planes * positions], vec![lowest; planes * positions]);
        let (mut unfolded, mut folded) = (vec![7.0; columns.len()], vec![0.0; x.len()]);
        for (plane, [tap, position, element]) in
            (0..planes).flat_map(|plane| tap_reads.iter().map(move |at| (plane, at)))
        {
            let (i, o, u) =
                (plane * elements + element, plane * positions + position, (plane * taps + tap) * positions + position);
            sums[o] += x[i];
            maxima[o] = maxima[o].max(x[i]);
            unfolded[u] = x[i];
            folded[i] += columns[u];
        }
        let (shares, mut unpooled) = (whole(&mut rng, sums.len()), vec![0.0; x.len()]);
        let mut unclaimed = shares.clone();
        for (plane, [_, position, element]) in (0..planes).flat_map(|plane| tap_reads.iter().map(move |at| (plane, at)))
        {
            let (i, o) = (plane * elements + element, plane * positions + position);
            unpooled[i] += if x[i] == maxima[o] { std::mem::take(&mut unclaimed[o]) } else { 0.0 };
        }
        let [x, columns, seven] = [x, columns, vec![7.0]].map(|values| Aligned::of(data_type, &values));
        for (reduction, expected) in [(Reduction::Sum, sums), (Reduction::Max, maxima)] {
            let pooling = Pooling::new(data_type, reduction, &spec.spatial, &spec.window, 3);
            expect(&spec, &expected, pooling.scratch_bytes(), |result, scratch| pooling.run(pool, &x, result, scratch));
        }
        expect(&spec, &unfolded, 0, |result, _| {
            Unfold::new(data_type, &spec.spatial, &spec.window).run(pool, &x, &seven, result)
        });
        if data_type.is_float() {
            let (unpool, shares) =
                (Unpool::new(data_type, &spec.spatial, &spec.window, 3), Aligned::of(data_type, &shares));
            expect(&spec, &unpooled, unpool.scratch_bytes(), |result, scratch| {
                unpool.run(pool, &x, &shares, result, scratch)
            });
        }
        let fold = Fold::new(data_type, &spec.spatial, &spec.window, 3);
        expect(&spec, &folded, fold.scratch_bytes(), |result, scratch| fold.run(pool, &columns, result, scratch));
    }
}

#[test]
fn a_maximum_keeps_nan() {
    let window = Window::from_elem(WindowAxis { size: 2, stride: 1, dilation: 1, before: 0, after: 0 }, 1);
    let (pooling, mut result) = (Pooling::new(F32, Reduction::Max, &[4], &window, 1), Aligned::dirty(12));
    pooling.run(&pools()[0], &Aligned::of(F32, &[1.0, f64::NAN, 2.0, 3.0]), &mut result, &mut Aligned::dirty(64));
    assert!(matches!(result.floats(), [a, b, 3.0] if a.is_nan() && b.is_nan()));
}

#[test]
fn planar_convolutions_and_poolings_match_the_definition() {
    let (mut rng, pools) = (Rng::with_seed(9), pools());
    for case in 0..300 {
        let mut spec = random_spec(&mut rng, F32, case % 3 + 1);
        if case % 10 < 2 {
            // Several rectangles, and the strides that have loops of their own.
            *spec.spatial.last_mut().unwrap() = rng.usize(300..[9000, 1300, 700][case % 3]);
            (spec.batch, spec.window.last_mut().unwrap().stride) = (1, rng.usize(1..6));
        }
        let (reads, [_, positions, elements]) = tap_reads(&spec);
        if [spec.batch, spec.channels, spec.filters, positions, elements].contains(&0) {
            continue;
        }
        let [[x, weights, _], [.., convolved]] = by_definition(&spec, |count| whole(&mut rng, count));
        let pooled = |start: f64, combine: fn(f64, f64) -> f64| {
            let mut result = vec![start; spec.batch * spec.channels * positions];
            for (pooled, plane) in result.chunks_mut(positions).zip(x.chunks(elements)) {
                reads
                    .iter()
                    .for_each(|&[_, position, element]| pooled[position] = combine(pooled[position], plane[element]));
            }
            result
        };
        let pooling = ConvSpec { groups: spec.channels, filters: spec.channels, ..spec.clone() };
        for (spec, reduction, weights, expected) in [
            (&spec, None, &weights[..], convolved),
            (&pooling, Some(Reduction::Sum), &[], pooled(0.0, |a, b| a + b)),
            (&pooling, Some(Reduction::Max), &[], pooled(f64::NEG_INFINITY, f64::max)),
        ] {
            let [x, weights] = [&x[..], weights].map(|values| Aligned::of(F32, values));
            let [bias, addend] = [spec.filters, expected.len()].map(|count| whole(&mut rng, count));
            let finished =
                |at: usize| (expected[at] + bias[at / positions % spec.filters] + addend[at]).clamp(-90.0, 50.0);
            let expected = Vec::from_iter((0..expected.len()).map(|at| finished(at) + (at % 7) as f64));
            let [bias, addend] = [bias, addend].map(|values| Aligned::of(F32, &values));
            let then = |block: crate::matmul::OutputBlock<'_>| {
                for (first, run) in block.segments() {
                    (first..)
                        .zip(crate::scratch::elements_mut::<f32>(run))
                        .for_each(|(at, value)| *value += (at % 7) as f32);
                }
            };
            let epilogue = crate::matmul::Epilogue {
                bias: Some(bias.floats()),
                addend: Some(addend.floats()),
                clamp: Some([-90.0, 50.0]),
                then: Some(&then),
            };
            for pool in &pools {
                let plan = Planar::new(spec, reduction, pool.threads());
                expect(spec, &expected, plan.scratch_bytes(), |to, scratch| {
                    plan.run(pool, [&x, &weights], to, scratch, &epilogue)
                });
            }
        }
    }
}
