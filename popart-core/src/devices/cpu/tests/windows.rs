//! Convolution and pooling.

use super::*;
use crate::primitives::{Window, WindowAxis};

fn square(size: usize, stride: usize) -> Window {
    let padding = size as isize / 2;
    Window::from_elem(WindowAxis { size, stride, dilation: 1, before: padding, after: padding }, 2)
}

fn conv(case: &mut Case, x: Tensor, filters: usize, size: usize) -> Tensor {
    let weights = case.weight(&[filters, x.info().shape()[1], size, size]);
    trace::primitive(Primitive::Conv { window: square(size, 1), groups: 1 }, &[x, weights])
}

/// Every primitive that slides one random window.
fn any_windows(case: &mut Case) -> Vec<Tensor> {
    let rng = &mut case.rng;
    let rank = [1, 2, 2, 2, 3][rng.usize(..5)];
    let axis = |_| WindowAxis {
        size: rng.usize(1..4),
        stride: [1, 1, 2, 3][rng.usize(..4)],
        dilation: [1, 1, 2][rng.usize(..3)],
        before: [0, 1, 1, 3, -1][rng.usize(..5)],
        after: [0, 1, 1, 3, -1][rng.usize(..5)],
    };
    let window: Window = (0..rank).map(axis).collect();
    let spatial: Dims = window.iter().map(|_| rng.usize(..24 / window.len())).collect();
    let [groups, channels, filters] = [[1, 3, 20], [1, 17, 18], [2, 5, 3], [9, 1, 1], [3, 1, 2]][rng.usize(..5)];
    let with =
        |leading: [usize; 2], rest: &mut dyn Iterator<Item = usize>| leading.into_iter().chain(rest).collect::<Dims>();
    let batch = rng.usize(1..3);
    let x = case.input(&with([batch, groups * channels], &mut spatial.iter().copied()));
    let weights = case.leaf(&with([groups * filters, channels], &mut window.iter().map(|axis| axis.size)));
    let window = || window.clone();

    let y = trace::primitive(Primitive::Conv { window: window(), groups }, &[x, weights]);
    let [sums, maxima] = [Reduction::Sum, Reduction::Max]
        .map(|reduction| trace::primitive(Primitive::Pool { window: window(), reduction }, &[x]));
    let unfolded = trace::primitive(Primitive::Unfold { window: window() }, &[x, number(0.5)]);
    vec![
        y,
        maxima,
        trace::primitive(
            Primitive::ConvTranspose { window: window(), groups, spatial: spatial.clone() },
            &[y, weights],
        ),
        trace::primitive(Primitive::ConvWeights { window: window(), groups }, &[x, y]),
        trace::primitive(Primitive::Unpool { window: window() }, &[x, sums]),
        trace::primitive(Primitive::Fold { window: window(), spatial }, &[unfolded]),
    ]
}

#[test]
fn generated_windows_match_the_plain_kernels() {
    (0..300).for_each(|seed| _ = check(seed, any_windows));
}

#[test]
fn windows_over_masks_outliers_and_nan_match_the_plain_kernels() {
    for seed in 0..40 {
        check(seed, |case| {
            case.is_awkward = true;
            let image = case.input(&[1, 32, 24, 24]);
            let mask = map(Cast(DataType::F32), [map(Less, [number(0.99), image])]);
            let ones = trace::constant(ndarray::Array4::<f32>::ones((32, 32, 3, 3)));
            let counts = trace::primitive(Primitive::Conv { window: square(3, 1), groups: 1 }, &[mask, ones]);
            let pool = |reduction| trace::primitive(Primitive::Pool { window: square(3, 2), reduction }, &[image]);
            let [is_whole, y] = [map(Equal, [counts, map(Floor, [counts])]), conv(case, image, 32, 3)];
            vec![
                is_whole,
                map(Max, [y, number(0.0)]),
                conv(case, image, 8, 1),
                pool(Reduction::Max),
                pool(Reduction::Sum),
            ]
        });
    }
}

#[test]
fn signals_are_upsampled_and_filtered_as_by_the_plain_kernels() {
    for seed in 0..60 {
        let tasks = check(seed, |case| {
            case.is_awkward = seed % 2 == 0;
            let [batch, length, stride, taps, dilation] = [1..3, 20..70, 2..6, 1..4, 1..4].map(|it| case.rng.usize(it));
            let (size, before, after) = (stride * taps, case.rng.isize(0..4), case.rng.isize(0..4));
            let window = Window::from_elem(WindowAxis { size, stride, dilation: 1, before, after }, 1);
            let spatial = [(length - 1) * stride + size - (before + after) as usize][..].into();
            let operands = [case.input(&[batch, 20, length]), case.weight(&[20, 16, size])];
            let long = trace::primitive(Primitive::ConvTranspose { window, groups: 1, spatial }, &operands);
            let window = Window::from_elem(WindowAxis { size: 7, stride: 1, dilation, before, after }, 1);
            vec![trace::primitive(Primitive::Conv { window, groups: 1 }, &[long, case.weight(&[9, 16, 7])])]
        });
        assert!(!tasks.concat().contains("Fold") && tasks.concat().contains("Winograd"), "{tasks:?}");
    }
}

#[test]
fn images_stay_channels_last_and_each_layer_is_one_kernel() {
    let network = |case: &mut Case| {
        let image = case.input(&[2, 3, 20, 20]);
        let first = map(Max, [map(Add, [conv(case, image, 32, 3), case.weight(&[32, 1, 1])]), number(0.0)]);
        let pooled = trace::primitive(Primitive::Pool { window: square(3, 2), reduction: Reduction::Max }, &[first]);
        let second = map(Tanh, [map(Add, [conv(case, pooled, 32, 3), pooled])]);
        let joined = conv(case, second, 8, 1);
        vec![trace::primitive(Primitive::Reduce { reduction: Reduction::Sum, axes: [2, 3][..].into() }, &[joined])]
    };
    // Whether Winograd pays depends on the instruction set.
    assert_eq!(
        check_under(Patterns::default().with("winograd", false), 0, network),
        [
            "Contiguous(x1)",
            "Clamp(Conv<NHWC, Direct, 3x3, stride 1x1, dilation 1x1, padding 1:1x1:1, groups 1>(_, _) + _, 0.0, inf)",
            "Pool(Max)<NHWC, 3x3, stride 2x2, dilation 1x1, padding 1:1x1:1, groups 32>(_)",
            "Tanh(Conv<NHWC, Direct, 3x3, stride 1x1, dilation 1x1, padding 1:1x1:1, groups 1>(_, _) + _)",
            "Conv<NHWC, Direct, 1x1, stride 1x1, dilation 1x1, padding 0:0x0:0, groups 1>(_, _)",
            "Reduce<Sum, axes [1, 2]>(_)"
        ]
    );
}

#[test]
fn weights_for_each_filter_fold_into_the_filters_and_the_bias() {
    for seed in 0..60 {
        check(seed, |case| {
            let image = case.input(&[1, 5, 6, 6]);
            let mut steps = vec![conv(case, image, 6, 3)];
            for _ in 0..case.rng.usize(1..6) {
                let shape = [&[6, 1, 1][..], &[6, 1, 1], &[1, 6, 1, 1], &[], &[6]][case.rng.usize(..5)];
                let (x, weight) = (steps[steps.len() - 1], map(Exp, [case.weight(shape)]));
                let function = [Add, Sub, Mul, Div][case.rng.usize(..4)];
                steps.push(map(function, if function != Div && case.rng.bool() { [weight, x] } else { [x, weight] }));
            }
            vec![steps[steps.len() - 1], steps[case.rng.usize(..steps.len())]]
        });
    }
}

#[test]
fn windows_and_other_graphs_match_the_plain_kernels_under_any_choice_of_rewrites() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let patterns = Patterns::names().into_iter().fold(Patterns::none(), |it, name| it.with(name, rng.u8(..4) > 0));
        check_under(patterns, seed, if seed % 4 == 0 { any_windows } else { any_graph });
    }
}

#[test]
fn planar_images_are_transposed_only_for_a_later_window() {
    let tasks = |layers: usize| {
        check(0, |case| {
            let image = case.input(&[1, 12, 20, 20]);
            vec![map(Tanh, [(0..layers).fold(image, |x, _| conv(case, x, 12, 3))])]
        })
    };
    assert_eq!(tasks(1), ["Tanh(Conv<NCHW, 3x3, stride 1x1, dilation 1x1, padding 1:1x1:1, groups 1>(x1, _))"]);
    assert_eq!(tasks(2).concat().matches("NHWC").count(), 2);
}

#[test]
fn windows_in_simpler_forms_match_the_plain_kernels() {
    for seed in 0..120 {
        check(seed, |case| {
            case.is_awkward = seed % 2 == 0;
            let (rng, rank) = (&mut case.rng, seed as usize % 3 + 1);
            let axis = |_| {
                let (stride, [before, after]) = (rng.usize(1..4), [(); 2].map(|()| rng.isize(-2..3)));
                WindowAxis {
                    size: stride * rng.usize(1..4),
                    stride,
                    dilation: if stride == 1 { 2 } else { 1 },
                    before,
                    after,
                }
            };
            let window: Window = (0..rank).map(axis).collect();
            let spatial: Dims = window.iter().map(|_| rng.usize(13..13 + 30 / rank / rank)).collect();
            let [groups, depth, channels] = [[1, 9, 3], [2, 3, 5], [3, 1, 1]][rng.usize(..3)];
            let positions = window.iter().zip(&spatial).map(|(axis, &length)| axis.positions(length));
            let x = case.input(&[2, groups * depth].into_iter().chain(positions).collect::<Dims>());
            let weights = case.weight(
                &[groups * depth, channels].into_iter().chain(window.iter().map(|it| it.size)).collect::<Dims>(),
            );
            let still = WindowAxis { size: 7, stride: 1, dilation: 1, before: 0, after: 0 };
            let [whole, large] = [
                spatial.iter().map(|&size| WindowAxis { size, ..still }).collect(),
                Window::from_elem(WindowAxis { before: 3, after: 1, ..still }, rank),
            ];
            let image = case.input(&[&[1, 5], &spatial[..]].concat());
            let reduction = [Reduction::Sum, Reduction::Max][case.rng.usize(..2)];
            let mut results = Vec::from(
                [whole, large].map(|window| trace::primitive(Primitive::Pool { window, reduction }, &[image])),
            );
            results.push(trace::primitive(Primitive::ConvTranspose { window, groups, spatial }, &[x, weights]));
            results
        });
    }
}
