//! Attention that is spelt out.

use super::*;

/// Attention over three heads, whose scores go through `mask`, and whose weights through `guard`.
fn attention(case: &mut Case, mask: impl Fn(&mut Case, Tensor) -> Tensor, guard: fn(Tensor) -> Tensor) -> Vec<Tensor> {
    let mut heads =
        |length, order: &[usize]| transpose(reshape(case.input(&[2, length, 24]), &[2, length, 3, 8]), order);
    let (query, key, value) = (heads(7, &[0, 2, 1, 3]), heads(9, &[0, 2, 3, 1]), heads(9, &[0, 2, 1, 3]));
    let scores = mask(case, map(Div, [matmul(query, key), number(3.0)]));
    let weights = guard(trace::primitive(Primitive::Softmax { axis: 3, log: false }, &[scores]));
    vec![reshape(transpose(matmul(weights, value), &[0, 2, 1, 3]), &[2, 7, 24])]
}

#[test]
fn attention_is_recognised_with_any_masks() {
    let causal = || trace::constant(ndarray::Array2::from_shape_fn((7, 9), |(query, key)| key <= query + 2));
    let flags = |case: &mut Case, shape: &[usize]| map(Less, [case.input(shape), number(0.0)]);
    let added = |case: &mut Case, scores| map(Add, [case.input(&[2, 1, 1, 9]), scores]);
    let nan_guard = |x| map(Select, [map(NotEqual, [x, x]), number(0.0), x]);
    assert_eq!(
        check(0, |case| attention(case, |_, scores| scores, |x| x)),
        ["Attention<scale 0.33333334>(x1, x2, x3)"]
    );
    assert_eq!(
        check(0, |case| attention(case, added, |x| x)),
        ["Attention<scale 0.33333334, add mask>(x1, x2, x3, x4)"]
    );
    let by_window = |case: &mut Case, scores| {
        let windows = reshape(map(Add, [scores, case.input(&[3, 7, 9])]), &[1, 2, 3, 7, 9]);
        reshape(map(Add, [windows, case.input(&[2, 1, 7, 9])]), &[2, 3, 7, 9])
    };
    assert_eq!(
        check(0, |case| attention(case, by_window, |x| x)),
        ["Attention<scale 0.33333334, add mask, add mask>(x1, x2, x3, x4, x5)"]
    );
    for fill in [f32::MIN, f32::NEG_INFINITY] {
        let hidden = |_: &mut Case, scores| map(Select, [causal(), scores, number(fill)]);
        assert_eq!(
            check(0, |case| attention(case, hidden, |x| x)),
            ["Attention<scale 0.33333334, causal from 2>(x1, x2, x3)"]
        );
        let rows = |case: &mut Case, scores| map(Select, [flags(case, &[7, 1]), number(fill), scores]);
        let expected =
            ["Less(x4, 0.0)", &format!("Attention<scale 0.33333334, {fill:?} where mask is true>(x1, x2, x3, _)")];
        assert_eq!(check(1, |case| attention(case, rows, |x| x)), expected);
        assert_eq!(check(1, |case| attention(case, rows, nan_guard)), expected);
        let all = |case: &mut Case, scores| {
            let scores = map(Select, [flags(case, &[2, 1, 1, 9]), hidden(case, scores), number(fill)]);
            added(case, scores)
        };
        let masks = format!("causal from 2, {fill:?} where mask is false, add mask");
        assert_eq!(
            check(2, |case| attention(case, all, |x| x)),
            ["Less(x4, 0.0)", &format!("Attention<scale 0.33333334, {masks}>(x1, x2, x3, _, x5)")]
        );
    }
}

#[test]
fn attention_under_generated_masks_matches_the_plain_kernels() {
    let mask = |case: &mut Case, scores| {
        let fill = [f32::MIN, f32::MIN, f32::NEG_INFINITY, -1e4][case.rng.usize(..4)];
        let shape = [&[2, 1, 1, 9][..], &[7, 1], &[3, 7, 9]][case.rng.usize(..3)];
        let is_shown = ndarray::Array2::from_shape_fn((7, 9), |(query, key)| key <= query);
        match case.rng.u8(..6) {
            0 => map(Add, [scores, case.input(shape)]),
            1 => map(Add, [scores, trace::constant(is_shown.mapv(|is_shown| if is_shown { 0.0 } else { fill }))]),
            2 => map(Select, [trace::constant(is_shown), scores, number(fill)]),
            3 => map(Select, [map(Less, [case.input(shape), number(0.0)]), number(fill), scores]),
            _ => map(Select, [map(Less, [case.input(shape), number(0.0)]), scores, number(fill)]),
        }
    };
    let masks = |case: &mut Case, scores| (0..case.rng.usize(1..4)).fold(scores, |scores, _| mask(case, scores));
    for seed in 0..400 {
        check(seed, |case| {
            case.is_awkward = seed % 2 == 1;
            attention(
                case,
                masks,
                if seed % 3 == 0 { |x| map(Select, [map(NotEqual, [x, x]), number(0.0), x]) } else { |x| x },
            )
        });
    }
}
