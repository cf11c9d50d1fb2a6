use fastrand::Rng;

use super::*;
use crate::DataType::F32;
use crate::WindowAxis;
use crate::conv::tests::{by_definition, random_spec, tap_reads};
use crate::function::Reduction;
use crate::matmul::OutputBlock;
use crate::testing::{Aligned, fractions, pools, whole};

/// `[batch, rows, columns]` with its last two axes swapped.
fn swapped(values: &[f64], batch: usize, rows: usize) -> Vec<f64> {
    let columns = values.len() / batch / rows;
    let place = |at: usize| (at / (rows * columns) * rows + at % rows) * columns + at / rows % columns;
    (0..values.len()).map(|at| values[place(at)]).collect()
}

/// An input, filters and an output, moved to the layouts of this module.
fn moved(spec: &ConvSpec, [input, filters, output]: &[Vec<f64>; 3]) -> [Vec<f64>; 3] {
    let by_tap = swapped(filters, spec.filters, spec.channels / spec.groups);
    [
        swapped(input, spec.batch, spec.channels),
        swapped(&by_tap, 1, spec.filters),
        swapped(output, spec.batch, spec.filters),
    ]
}

/// A convolution that isn't empty: depthwise, grouped or neither.
fn any_spec(rng: &mut Rng) -> ConvSpec {
    loop {
        let (rank, groups, many) = ([1, 2, 2, 2, 3][rng.usize(..5)], rng.usize(1..=3), rng.usize(1..90));
        let [groups, channels, filters] = match rng.u8(0..4) {
            0 => [many; 3],
            1 => [groups, groups * rng.usize(1..20), groups * rng.usize(1..20)],
            2 => [1, many, rng.usize(1..9)],
            _ => [1, rng.usize(1..9), many],
        };
        let spec = ConvSpec { groups, channels, filters, ..random_spec(rng, F32, rank) };
        if spec.batch > 0 && !tap_reads(&spec).1.contains(&0) {
            return spec;
        }
    }
}

/// A depthwise convolution of the sizes whose windows share their elements, and of some that nearly do.
fn wide_spec(rng: &mut Rng) -> ConvSpec {
    let (size, stride, channels) = ([3, 3, 5, 7][rng.usize(..4)], rng.usize(1..3), rng.usize(1..40));
    let [down, across] = [rng.usize(1..3), 1].map(|dilation| {
        let [before, after] = [(); 2].map(|()| size as isize / 2 + [0, 0, 0, -1, -2, 1][rng.usize(..6)]);
        WindowAxis { size, stride, dilation, before, after }
    });
    let spatial = [rng.usize(11..14), rng.usize(7..35)];
    ConvSpec { groups: channels, window: [down, across][..].into(), ..square_spec(2, [channels; 2], spatial, 0) }
}

/// A convolution whose windows lie mostly in the padding.
fn dilated_spec(rng: &mut Rng) -> ConvSpec {
    let (rank, groups) = (rng.usize(1..=3), rng.usize(1..3));
    let axis = |_| {
        let (dilation, stride) = ([7, 13, 40][rng.usize(..3)], [1, 1, 2][rng.usize(..3)]);
        WindowAxis { size: 3, stride, dilation, before: dilation as isize, after: dilation as isize }
    };
    let window = (0..rank).map(axis).collect();
    let spatial = (0..rank).map(|_| rng.usize(1..[900, 26, 9][rank - 1])).collect();
    let [channels, filters] = [rng.usize(1..40), rng.usize(1..80)].map(|count| count * groups);
    ConvSpec { data_type: F32, batch: rng.usize(1..3), channels, filters, groups, spatial, window }
}

fn square_spec(batch: usize, [channels, filters]: [usize; 2], spatial: [usize; 2], padding: isize) -> ConvSpec {
    let axis = WindowAxis { size: 3, stride: 1, dilation: 1, before: padding, after: 1 };
    ConvSpec {
        data_type: F32,
        batch,
        channels,
        filters,
        groups: 1,
        spatial: spatial.into(),
        window: [axis; 2][..].into(),
    }
}

/// A convolution along one axis that suits Winograd's algorithm.
fn signal_spec(rng: &mut Rng, taps: usize) -> ConvSpec {
    let ([channels, filters], dilation) = ([rng.usize(16..50), rng.usize(1..80)], [1, 1, 2, 3, 12][rng.usize(..5)]);
    let [before, after] = [(); 2].map(|()| [0, -3, (taps / 2 * dilation) as isize, 70][rng.usize(..4)]);
    let window = [WindowAxis { size: taps, stride: 1, dilation, before, after }][..].into();
    let spatial = vec![taps * dilation + [rng.usize(6..60), rng.usize(60..700)][rng.usize(..2)]];
    ConvSpec { data_type: F32, batch: rng.usize(1..3), channels, filters, groups: 1, spatial, window }
}

/// The filters as `conv` takes them. Where it claims to, it must restore them.
fn packed(conv: &Conv, pool: &ThreadPool, filters: Aligned) -> Aligned {
    let count = filters.floats().len();
    // The last of these is the one that is kept.
    let mut packed = None;
    for data_type in [crate::DataType::F16, crate::DataType::BF16, F32] {
        let Some(packing) = conv.packing(data_type, &Layout::contiguous(&[count]), count) else { return filters };
        let (filters, packed) =
            (Aligned::of(data_type, &filters.values(F32)), packed.insert(Aligned::dirty(packing.bytes())));
        let [mut scratch, mut restored] = [packing.scratch_bytes(), filters.len()].map(Aligned::dirty);
        packing.run(pool, &filters, packed, &mut scratch);
        assert!(packing.is_lossless() || data_type != crate::DataType::BF16);
        if packing.is_lossless() {
            packing.unpack(packed, &mut restored);
            assert!(
                restored.values(data_type).iter().zip(filters.values(data_type)).all(|(a, b)| a.total_cmp(&b).is_eq()),
                "{packing:?}"
            );
        }
    }
    packed.unwrap()
}

/// A convolution by a given size of tile.
fn tiled(spec: &ConvSpec, plan: WinogradFilters, threads: usize) -> Conv {
    let images = Images::of(spec);
    let method = Method::Winograd(Winograd::new(images, plan, threads));
    Conv { images, filters: spec.filters, method, layout: Some(FilterLayout::Winograd(plan)) }
}

/// Runs `conv` with an epilogue that has every part, and gives the largest error.
fn worst_error(
    conv: &Conv,
    pool: &ThreadPool,
    [input, filters, addend]: &[Vec<f64>; 3],
    sums: &[f64],
) -> (f64, Aligned) {
    let bias = &addend[..conv.filters];
    let finished = |at: usize| (sums[at] + bias[at % bias.len()] + addend[at]).clamp(-9.0, 50.0) + (at % 7) as f64;
    let [input, mut filters, addend, bias] = [input, filters, addend, bias].map(|values| Aligned::of(F32, values));
    filters = packed(conv, pool, filters);
    let then = |block: OutputBlock<'_>| {
        for (first, run) in block.segments() {
            (first..).zip(elements_mut::<f32>(run)).for_each(|(at, value)| *value += (at % 7) as f32);
        }
    };
    let epilogue = Epilogue {
        bias: Some(bias.floats()),
        addend: Some(addend.floats()),
        clamp: Some([-9.0, 50.0]),
        then: Some(&then),
    };
    let mut output = Aligned::dirty(addend.len());
    conv.run(pool, &input, &filters, &mut output, &mut Aligned::dirty(conv.scratch_bytes()), &epilogue);
    let errors = output.floats().iter().enumerate().map(|(at, &value)| (f64::from(value) - finished(at)).abs());
    (errors.max_by(f64::total_cmp).unwrap(), output)
}

#[test]
fn convolutions_and_their_gradients_match_the_definition() {
    let (mut rng, pools) = (Rng::with_seed(1), pools());
    let mut specs: Vec<_> = (0..200).map(|_| any_spec(&mut rng)).collect();
    specs.extend((0..40).map(|_| wide_spec(&mut rng)));
    specs.extend((0..24).map(|_| dilated_spec(&mut rng)));
    specs.extend((3..12).map(|taps| signal_spec(&mut rng, taps)));
    specs.extend([
        square_spec(2, [3, 5], [40, 33], 1),
        square_spec(1, [7, 300], [5, 9], 0),
        square_spec(1, [2, 3], [3, 600], 1),
        square_spec(1, [201, 7], [4, 4], 1),
    ]);
    for (case, spec) in specs.iter().enumerate() {
        let [given, [spread, gradient, sums]] =
            by_definition(spec, |count| whole(&mut rng, count)).map(|all| moved(spec, &all));
        let [input, filters, output] = given.each_ref().map(|values| Aligned::of(F32, values));
        for pool in &pools {
            let conv = Conv::new(
                spec,
                Algorithm::best(spec, case % 3 == 0, pool.isa()),
                case % 3 == 0,
                pool.isa(),
                pool.threads(),
            );
            assert_eq!(worst_error(&conv, pool, &given, &sums).0, 0.0, "{spec:?} on {pool:?}");
            let (conv, mut result) =
                (ConvWeights::new(spec, pool.isa(), pool.threads()), Aligned::dirty(4 * gradient.len()));
            conv.run(pool, &input, &output, &mut result, &mut Aligned::dirty(conv.scratch_bytes()));
            assert!(*result == *Aligned::of(F32, &gradient), "{spec:?} on {pool:?}");
            if spec.is_depthwise() {
                let mut result = Aligned::dirty(input.len());
                Fold::new(&spec.input_shape(), &spec.window).run_weighted(pool, &output, &filters, &mut result);
                assert!(*result == *Aligned::of(F32, &spread), "{spec:?} on {pool:?}");
            }
        }
    }
}

#[test]
fn padding_that_dwarfs_the_image_takes_no_memory() {
    let axis = WindowAxis { size: 3, stride: 1, dilation: 1000, before: 1000, after: 1000 };
    let spec = ConvSpec { window: [axis; 2][..].into(), ..square_spec(1, [2, 2], [9, 9], 0) };
    assert_eq!(Conv::new(&spec, Algorithm::Direct, false, Isa::best(), 2).scratch_bytes(), 0);
}

#[test]
fn winograd_is_close_to_the_definition_with_the_same_bits_on_any_threads() {
    let mut rng = Rng::with_seed(2);
    for spec in [
        square_spec(2, [17, 21], [23, 18], 1),
        square_spec(1, [33, 150], [7, 5], 3),
        square_spec(3, [64, 64], [3, 9], -1),
        square_spec(1, [16, 16], [1, 1], 1),
    ] {
        let [given, [.., sums]] =
            by_definition(&spec, |count| fractions(&mut rng, count)).map(|all| moved(&spec, &all));
        for isa in Isa::available() {
            for (m, bf16, bound) in [(2, false, 2e-5), (4, false, 1e-4), (2, true, 0.2)] {
                let format = crate::matmul::panels::Format::for_floats(isa, bf16);
                let plan = WinogradFilters { isa, format, m, channels: spec.channels, filters: spec.filters };
                let [(error, one), (_, three)] = [1, 3].map(|threads| {
                    worst_error(&tiled(&spec, plan, threads), &ThreadPool::new(threads, isa), &given, &sums)
                });
                assert!(error < bound && *one == *three, "{plan:?}: {error}");
            }
        }
    }
}

#[test]
fn winograd_along_one_axis_is_close_to_the_definition_with_the_same_bits_on_any_threads() {
    let mut rng = Rng::with_seed(6);
    for taps in (3..15).cycle().take(48) {
        let spec = signal_spec(&mut rng, taps);
        let [given, [.., sums]] =
            by_definition(&spec, |count| fractions(&mut rng, count)).map(|all| moved(&spec, &all));
        for isa in Isa::available() {
            assert_eq!(Algorithm::best(&spec, false, isa), Algorithm::Winograd);
            let [(error, one), (_, three)] = [1, 3].map(|threads| {
                let conv = Conv::new(&spec, Algorithm::Winograd, false, isa, threads);
                worst_error(&conv, &ThreadPool::new(threads, isa), &given, &sums)
            });
            assert!(error < 2e-4 && *one == *three, "{spec:?} on {isa}: {error}");
        }
    }
}

#[test]
fn a_signals_filters_are_packed_alike_for_every_length() {
    let (spec, filters) = (signal_spec(&mut Rng::with_seed(7), 5), Layout::contiguous(&[1]));
    let [short, long] = [(1, 70), (9, 70_000)].map(|(batch, length)| {
        let (spec, isa) = (ConvSpec { batch, spatial: vec![length], ..spec.clone() }, Isa::best());
        Conv::new(&spec, Algorithm::best(&spec, false, isa), false, isa, 2).packing(F32, &filters, 1)
    });
    assert!(short.is_some() && short == long);
}

#[test]
fn pooling_and_folding_match_the_definition() {
    let (mut rng, pools) = (Rng::with_seed(3), pools());
    for case in 0..180 {
        let spec @ ConvSpec { batch, channels, .. } =
            &if case < 150 { any_spec(&mut rng) } else { wide_spec(&mut rng) };
        let (tap_reads, [taps, positions, pixels]) = tap_reads(spec);
        let (shape, planes) = (spec.input_shape(), batch * channels);
        let (x, columns) = (whole(&mut rng, planes * pixels), whole(&mut rng, planes * taps * positions));
        let (mut sums, mut maxima) = (vec![0.0; planes * positions], vec![f64::NEG_INFINITY; planes * positions]);
        let mut folded = vec![0.0; x.len()];
        for (plane, [tap, position, pixel]) in (0..planes).flat_map(|plane| tap_reads.iter().map(move |at| (plane, at)))
        {
            let at = |count: usize, place: usize| (plane / channels * count + place) * channels + plane % channels;
            let (i, o, u) = (at(pixels, *pixel), at(positions, *position), at(positions * taps, position * taps + tap));
            sums[o] += x[i];
            maxima[o] = maxima[o].max(x[i]);
            folded[i] += columns[u];
        }
        let [x, columns] = [x, columns].map(|values| Aligned::of(F32, &values));
        let expect = |expected: &[f64], run: &dyn Fn(&mut [u8])| {
            let mut result = Aligned::dirty(4 * expected.len());
            run(&mut result);
            assert!(*result == *Aligned::of(F32, expected), "{spec:?}");
        };
        for pool in &pools {
            expect(&sums, &|result| Pooling::new(Reduction::Sum, &shape, &spec.window).run(pool, &x, result));
            expect(&maxima, &|result| Pooling::new(Reduction::Max, &shape, &spec.window).run(pool, &x, result));
            expect(&folded, &|result| Fold::new(&shape, &spec.window).run(pool, &columns, result));
        }
    }
}

#[test]
fn unpooling_matches_the_plain_kernel() {
    let (mut rng, pools) = (Rng::with_seed(4), pools());
    for _ in 0..100 {
        let spec @ ConvSpec { batch, channels, spatial, window, .. } = &any_spec(&mut rng);
        let [_, positions, pixels] = tap_reads(spec).1;
        let [mut x, shares] = [pixels, positions].map(|count| whole(&mut rng, batch * channels * count));
        x.iter_mut().filter(|x| x.abs() == 4.0).for_each(|x| *x = if *x > 0.0 { f64::NAN } else { f64::NEG_INFINITY });
        let (plain, mut expected) = (crate::conv::Unpool::new(F32, spatial, window, 1), Aligned::dirty(4 * x.len()));
        let scratch = &mut Aligned::dirty(plain.scratch_bytes());
        plain.run(&pools[0], &Aligned::of(F32, &x), &Aligned::of(F32, &shares), &mut expected, scratch);

        let expected = expected.floats().iter().map(|&value| f64::from(value)).collect();
        let [x, shares, expected] =
            [x, shares, expected].map(|values| Aligned::of(F32, &swapped(&values, *batch, *channels)));
        for pool in &pools {
            let mut result = Aligned::dirty(x.len());
            Unpool::new(&spec.input_shape(), window).run(pool, &x, &shares, &mut result);
            assert!(*result == *expected, "{spec:?} on {pool:?}");
        }
    }
}

/// Images that Winograd's method gets wrong unless it watches for them.
fn awkward_images(rng: &mut Rng, spec: &ConvSpec) -> Vec<f64> {
    let pixels = spec.spatial.iter().product::<usize>();
    let (mut values, scale) = (fractions(rng, spec.channels * pixels), [1.0, 1.0, 1e-25, 1e20][rng.usize(..4)]);
    let hole = [rng.usize(..8), rng.usize(..8)];
    for (at, value) in values.iter_mut().enumerate() {
        // A signal is taken for rows of five, so that its hole is wider than a window.
        let width = spec.spatial.get(1).unwrap_or(&5);
        let [y, x] = [at % pixels / width, if spec.spatial.len() == 2 { at % width } else { hole[1] }];
        *value *= if (hole[0]..hole[0] + 5).contains(&y) && (hole[1]..hole[1] + 4).contains(&x) { 0.0 } else { scale };
    }
    for _ in 0..rng.usize(..4) {
        let (pixel, factor) = (rng.usize(..pixels), [5.0, 12.0, 30.0, 1e6, f64::INFINITY, f64::NAN][rng.usize(..6)]);
        let channels = if rng.bool() { spec.channels } else { 1 };
        (0..channels).for_each(|channel| values[channel * pixels + pixel] *= factor);
    }
    values.iter().map(|&value| f64::from(value as f32)).collect()
}

/// The bound is the one that the manual gives.
#[test]
fn winograd_errs_by_the_size_of_each_window_whatever_lies_beside_it() {
    let mut rng = Rng::with_seed(5);
    for case in 0..96 {
        let spec = match case {
            ..24 => square_spec(1, [[16, 17, 40][case % 3], 19], [14, 13], 1),
            _ => ConvSpec { batch: 1, ..signal_spec(&mut rng, 3 + case % 11) },
        };
        let (is_whole, count) = (case % 6 == 5, spec.filters_shape().iter().product());
        let elements = spec.input_shape().iter().product();
        let images = if is_whole { whole(&mut rng, elements) } else { awkward_images(&mut rng, &spec) };
        let filters = if is_whole { whole(&mut rng, count) } else { fractions(&mut rng, count) };
        let convolve = |images: Vec<f64>, filters: Vec<f64>| {
            let mut operands = [images, filters].into_iter();
            by_definition(&spec, |count| operands.next().unwrap_or_else(|| vec![0.0; count]))
                .map(|all| moved(&spec, &all))
        };
        let squares = |values: &[f64]| Vec::from_iter(values.iter().map(|value| value * value));
        let [_, [.., window_energies]] = convolve(squares(&images), vec![1.0; count]);
        let filter_energies: Vec<f64> =
            squares(&filters).chunks(count / spec.filters).map(|it| it.iter().sum()).collect();
        let [[images, filters, _], [.., sums]] = convolve(images, filters);
        for (isa, m) in Isa::available().flat_map(|isa| [(isa, 2), (isa, 4)]) {
            let format = crate::matmul::panels::Format::F32;
            let plan = WinogradFilters { isa, format, m, channels: spec.channels, filters: spec.filters };
            let [one, three] = [1, 3].map(|threads| {
                let conv = match spec.spatial.len() {
                    1 => Conv::new(&spec, Algorithm::Winograd, false, isa, threads),
                    _ => tiled(&spec, plan, threads),
                };
                let pool = ThreadPool::new(threads, isa);
                let packed = packed(&conv, &pool, Aligned::of(F32, &filters));
                let [mut output, mut scratch] = [4 * sums.len(), conv.scratch_bytes()].map(Aligned::dirty);
                conv.run(&pool, &Aligned::of(F32, &images), &packed, &mut output, &mut scratch, &Epilogue::default());
                output
            });
            assert!(*one == *three, "case {case}, {plan:?}");
            for (at, (&found, &expected)) in one.floats().iter().zip(&sums).enumerate() {
                let (found, size) =
                    (f64::from(found), (window_energies[at] * filter_energies[at % spec.filters]).sqrt());
                let is_close = expected.is_finite() && !is_whole && (found - expected).abs() <= 1e-5 * size;
                let is_right = found == expected || (found.is_nan() && expected.is_nan()) || is_close;
                assert!(is_right, "case {case}, {plan:?}: {found} for {expected}, in a window of {size}");
            }
        }
    }
}
