use super::*;
use crate::function::{Reduction, Scan};
use crate::layout::tests::{any_shape, places};
use crate::testing::{Aligned, fractions, pools, whole};

fn run(
    pool: &ThreadPool,
    function: LineFunction,
    data_type: DataType,
    shape: &[usize],
    axis: usize,
    values: &[f64],
) -> Vec<f64> {
    let lines = Lines::new(function, data_type, shape, axis, pool.isa());
    let gives_positions = matches!(function, LineFunction::ArgReduce { .. } | LineFunction::Sort { .. });
    let result_type = if gives_positions { DataType::I64 } else { data_type };
    let mut result = Aligned::dirty(lines.lines * lines.to.length * result_type.size());
    lines.run(pool, &Aligned::of(data_type, values), &mut result, &mut Aligned::dirty(lines.scratch_bytes()), None);
    result.values(result_type)
}

/// The function of one line of numbers, by its definition.
fn define(function: LineFunction, line: &[f64]) -> Vec<f64> {
    let count = line.len() as f64;
    let mut positions: Vec<_> = (0..line.len()).collect();
    let by_value = |reversed: bool| {
        move |&a: &usize, &b: &usize| line[if reversed { b } else { a }].total_cmp(&line[if reversed { a } else { b }])
    };
    match function {
        LineFunction::Softmax { log } => {
            let sum: f64 = line.iter().map(|x| x.exp()).sum();
            line.iter().map(|x| if log { x - sum.ln() } else { x.exp() / sum }).collect()
        }
        LineFunction::Normalize { epsilon, centre } => {
            let mean = if centre { line.iter().sum::<f64>() / count } else { 0.0 };
            let variance = line.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
            line.iter().map(|x| (x - mean) / (variance + epsilon).sqrt()).collect()
        }
        LineFunction::Scan(Scan { reverse, exclusive, .. }) => {
            let earlier = |own: usize| if reverse { &line[own + 1..] } else { &line[..own] };
            positions
                .iter()
                .map(|&own| earlier(own).iter().sum::<f64>() + if exclusive { 0.0 } else { line[own] })
                .collect()
        }
        LineFunction::ArgReduce { largest, last } => {
            let best = if last {
                positions.into_iter().max_by(by_value(!largest))
            } else {
                positions.into_iter().min_by(by_value(largest))
            };
            vec![best.unwrap_or(0) as f64]
        }
        LineFunction::Sort { descending, count } => {
            positions.sort_by(by_value(descending));
            positions.into_iter().take(count).map(|position| position as f64).collect()
        }
    }
}

#[test]
fn line_functions_match_their_definitions() {
    let (mut rng, pools) = (fastrand::Rng::with_seed(6), pools());
    for _ in 0..600 {
        let shape = any_shape(&mut rng);
        if shape.is_empty() {
            continue;
        }
        let axis = if rng.bool() { shape.len() - 1 } else { rng.usize(..shape.len()) };
        let (function, other_type) = match rng.u8(..5) {
            0 => (LineFunction::Softmax { log: rng.bool() }, DataType::F16),
            1 => (LineFunction::Normalize { epsilon: 0.01, centre: rng.bool() }, DataType::F16),
            2 => (
                LineFunction::Scan(Scan { reduction: Reduction::Sum, reverse: rng.bool(), exclusive: rng.bool() }),
                DataType::I16,
            ),
            3 => (LineFunction::ArgReduce { largest: rng.bool(), last: rng.bool() }, DataType::I8),
            _ => {
                let count = [1, 5, rng.usize(..=shape[axis]), usize::MAX][rng.usize(..4)].min(shape[axis]);
                (LineFunction::Sort { descending: rng.bool(), count }, DataType::I16)
            }
        };
        let (data_type, tolerance) =
            [(DataType::F32, 1e-6), (DataType::F64, 1e-13), (other_type, 5e-4)][rng.usize(..3)];
        let values = whole(&mut rng, shape.iter().product());
        let (outer, inner) = (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
        let by_lines = |values: &[f64], length| -> Vec<f64> {
            places(&Layout::contiguous(&[outer, length, inner]).transposed(&[0, 2, 1]))
                .iter()
                .map(|&i| values[i])
                .collect()
        };
        let (length, lines) = (shape[axis], by_lines(&values, shape[axis]));
        let expected: Vec<_> =
            (0..outer * inner).flat_map(|i| define(function, &lines[i * length..][..length])).collect();
        for pool in &pools {
            let result = run(pool, function, data_type, &shape, axis, &values);
            assert_eq!(result.len(), expected.len());
            for (found, expected) in by_lines(&result, result.len() / (outer * inner).max(1)).iter().zip(&expected) {
                let is_close = (found - expected).abs() <= tolerance * expected.abs().max(1.0);
                assert!(
                    is_close,
                    "{function:?} of {data_type}{shape:?} along {axis} on {pool:?}: {found} for {expected}"
                );
            }
        }
    }
}

#[test]
fn special_values_have_their_places() {
    let (nan, inf) = (f64::NAN, f64::INFINITY);
    for (pool, data_type) in pools().iter().flat_map(|pool| [(pool, DataType::F32), (pool, DataType::F64)]) {
        let of = |function, line: &[f64]| run(pool, function, data_type, &[line.len()], 0, line);
        let (softmax, line) = (LineFunction::Softmax { log: false }, [0.0, -inf, nan, inf, -0.0, nan]);
        assert_eq!(of(softmax, &[1e30, -inf, 1e30, -1e30]), [0.5, 0.0, 0.5, 0.0]);
        assert!(of(softmax, &[1.0, nan, 2.0]).iter().all(|x| x.is_nan()));
        assert_eq!(of(LineFunction::Sort { descending: false, count: 6 }, &line), [1.0, 0.0, 4.0, 3.0, 2.0, 5.0]);
        assert_eq!(of(LineFunction::Sort { descending: true, count: 6 }, &line), [2.0, 5.0, 3.0, 0.0, 4.0, 1.0]);
        assert_eq!(of(LineFunction::ArgReduce { largest: false, last: false }, &line), [2.0]);
        assert_eq!(of(LineFunction::ArgReduce { largest: true, last: true }, &line), [5.0]);
    }
}

#[test]
fn columns_with_special_values_give_what_rows_do() {
    let (mut rng, choices) =
        (fastrand::Rng::with_seed(7), [0.0, -0.0, 1.0, 1.0, -3.5, 1e30, f64::NEG_INFINITY, f64::NAN]);
    let (shape, turned) = ([2, 4, 300], places(&Layout::contiguous(&[2, 4, 300]).transposed(&[0, 2, 1])));
    let values = Vec::from_iter(turned.iter().map(|_| choices[rng.usize(..choices.len())]));
    let as_rows = |values: &[f64]| Vec::from_iter(turned.iter().map(|&place| values[place]));
    for (pool, case) in pools().iter().flat_map(|pool| (0..6).map(move |case| (pool, case))) {
        let function = match case {
            0 | 1 => LineFunction::Softmax { log: case == 1 },
            _ => LineFunction::ArgReduce { largest: case < 4, last: case % 2 == 1 },
        };
        let found = run(pool, function, DataType::F32, &shape, 1, &values);
        let found = if case < 2 { as_rows(&found) } else { found };
        let transposed = run(pool, function, DataType::F32, &[600, 4], 1, &as_rows(&values));
        // A few rows are not transposed.
        let of_few = |rows| run(pool, function, DataType::F64, &[20, 4], 1, rows);
        let expected = Vec::from_iter(as_rows(&values).chunks(80).flat_map(of_few));
        let agree =
            |(a, b): (&f64, &f64)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-6 * b.abs().max(1.0);
        for found in [found, transposed] {
            assert!(found.iter().zip(&expected).all(agree), "{function:?} on {pool:?}");
        }
    }
}

#[test]
fn a_large_mean_does_not_spoil_the_variance() {
    let values: Vec<_> =
        fractions(&mut fastrand::Rng::with_seed(7), 100).iter().map(|x| (x * 8.0).round() + 1e4).collect();
    let function = LineFunction::Normalize { epsilon: 0.0, centre: true };
    for pool in pools() {
        let result = run(&pool, function, DataType::F32, &[100], 0, &values);
        assert!(result.iter().zip(define(function, &values)).all(|(found, expected)| (found - expected).abs() < 1e-3));
    }
}
