use fastrand::Rng;

use super::*;
use crate::DataType::{F32, I64};
use crate::testing::{Aligned, fractions};

fn by_definition(spec: &RecurrenceSpec, [x, weights, biases, first]: &[Vec<f64>; 4], lengths: &[f64]) -> Vec<f64> {
    let &RecurrenceSpec { layer, time, batch, directions, hidden } = spec;
    let (width, parts) = (layer.cell.gates() * hidden, layer.cell.parts());
    let mut result = vec![0.0; parts * time * batch * directions * hidden];
    for (direction, row) in (0..directions).flat_map(|direction| (0..batch).map(move |row| (direction, row))) {
        let [mut h, mut c] = [0, parts - 1]
            .map(|part| first[((part * directions + direction) * batch + row) * hidden..][..hidden].to_vec());
        for step in 0..time {
            let now = if layer.reverse || direction == 1 { time - 1 - step } else { step };
            let place = (now * batch + row) * directions + direction;
            let names = match (layer.cell.gates(), layer.onnx_order) {
                (1, _) => "h",
                (3, false) => "rzn",
                (3, true) => "zrn",
                (_, false) => "ifgo",
                (_, true) => "iofg",
            };
            let at = |gate: char, unit: usize| names.find(gate).unwrap() * hidden + unit;
            let input = |gate, unit| x[place * width + at(gate, unit)] + biases[2 * direction * width + at(gate, unit)];
            let feedback = |gate, unit, h: &[f64]| {
                let weights = &weights[(direction * width + at(gate, unit)) * hidden..][..hidden];
                let sum: f64 = weights.iter().zip(h).map(|(weight, h)| weight * h).sum();
                sum + biases[(2 * direction + 1) * width + at(gate, unit)]
            };
            let sum = |gate, unit| input(gate, unit) + feedback(gate, unit, &h);
            let sigmoid = |gate, unit| 1.0 / (1.0 + f64::exp(-sum(gate, unit)));
            let blend = |unit, new: f64| (1.0 - sigmoid('z', unit)) * new.tanh() + sigmoid('z', unit) * h[unit];
            let reset = Vec::from_iter((0..hidden).filter(|_| names.contains('r')).map(|u| sigmoid('r', u) * h[u]));
            let next = |u: usize| match layer.cell {
                _ if now as f64 >= lengths[row] => h[u],
                Cell::Tanh => sum('h', u).tanh(),
                Cell::Relu => sum('h', u).max(0.0),
                Cell::Gru => blend(u, input('n', u) + sigmoid('r', u) * feedback('n', u, &h)),
                Cell::GruResetFirst => blend(u, input('n', u) + feedback('n', u, &reset)),
                Cell::Lstm => {
                    c[u] = sigmoid('f', u) * c[u] + sigmoid('i', u) * sum('g', u).tanh();
                    sigmoid('o', u) * c[u].tanh()
                }
            };
            h = (0..hidden).map(next).collect();
            for (part, state) in [&h, &c][..parts].iter().enumerate() {
                result[(part * time * batch * directions + place) * hidden..][..hidden].copy_from_slice(state);
            }
        }
    }
    result
}

fn check(rng: &mut Rng, cell: Cell, [time, batch, hidden]: [usize; 3]) {
    let (layer, directions) =
        (Layer { cell, onnx_order: rng.bool(), reverse: rng.bool(), pass: Pass::Forward }, rng.usize(1..3));
    let spec = RecurrenceSpec { layer, time, batch, directions, hidden };
    let counts = [time * batch * cell.gates(), cell.gates() * hidden, 2 * cell.gates(), cell.parts() * batch];
    let mut values = counts.map(|count| fractions(rng, count * directions * hidden));
    values[1].iter_mut().for_each(|weight| *weight = f64::from((*weight / (hidden as f64).sqrt()) as f32));
    let has_lengths = rng.bool();
    let lengths = Vec::from_iter((0..batch).map(|_| if has_lengths { rng.usize(..=time) } else { time } as f64));
    let expected = by_definition(&spec, &values, &lengths);
    let ([x, weights, biases, first], lengths) = (values.map(|it| Aligned::of(F32, &it)), Aligned::of(I64, &lengths));
    for isa in Isa::available() {
        let mut packed = Aligned::dirty(spec.packing(isa).bytes());
        spec.packing(isa).run(&ThreadPool::new(1, isa), &weights, &mut packed);
        let lengths = has_lengths.then_some(&*lengths);
        let operands = RecurrenceOperands { x: &x, weights: &packed, biases: &biases, first: &first, lengths };
        // The last pool has fewer threads than were planned for.
        let [one, others @ ..] = [(1, 1), (2, 2), (7, 7), (4, 1)].map(|(planned, threads)| {
            let (plan, mut result) = (Recurrence::new(&spec, isa, planned), Aligned::dirty(4 * expected.len()));
            plan.run(&ThreadPool::new(threads, isa), operands, &mut result, &mut Aligned::dirty(plan.scratch_bytes()));
            result
        });
        assert!(others.iter().all(|other| **other == *one), "{spec:?} on {isa}");
        for (&value, expected) in one.floats().iter().zip(&expected) {
            assert!((f64::from(value) - expected).abs() < 1e-5, "{value} for {expected}: {spec:?} on {isa}");
        }
    }
}

#[test]
fn small_layers_match_the_definition() {
    let mut rng = Rng::with_seed(1);
    for cell in Cell::ALL.repeat(20) {
        let size = [rng.usize(..6), rng.usize(..9), rng.usize(..40)];
        check(&mut rng, cell, size);
    }
}

#[test]
fn layers_that_threads_share_match_the_definition() {
    let mut rng = Rng::with_seed(2);
    for cell in Cell::ALL {
        for size in [[9, 1, 256], [5, 2, 331], [6, 27, 70], [4, 13, 150]] {
            check(&mut rng, cell, size);
        }
    }
}

/// The gradient of a random projection of the states is checked against finite differences of the definition.
#[test]
fn the_backward_pass_matches_finite_differences() {
    let mut rng = Rng::with_seed(3);
    let sizes = [[1, 1, 1], [3, 2, 5], [4, 7, 19], [5, 25, 140]];
    for (cell, [time, batch, hidden]) in
        Cell::ALL.into_iter().filter(|it| it.is_trainable()).flat_map(|it| sizes.map(|size| (it, size)))
    {
        let layer = Layer { cell, onnx_order: rng.bool(), reverse: rng.bool(), pass: Pass::Training };
        let spec @ RecurrenceSpec { directions, .. } =
            RecurrenceSpec { layer, time, batch, directions: rng.usize(1..3), hidden };
        let mut values = spec.operand_shapes().map(|shape| fractions(&mut rng, shape.iter().product()));
        values[1].iter_mut().for_each(|weight| *weight = f64::from((*weight / (hidden as f64).sqrt()) as f32));
        let lengths = Vec::from_iter((0..batch).map(|_| rng.usize(..2 * time).min(time) as f64));
        let given = fractions(&mut rng, cell.parts() * time * batch * directions * hidden);
        let loss =
            |values: &_| by_definition(&spec, values, &lengths).iter().zip(&given).map(|(a, b)| a * b).sum::<f64>();

        // Some elements of `x` and of the first state, with their places in the result.
        let (width, slots) = (cell.gates() * hidden, cell.slots() * hidden);
        let probes = Vec::from_iter((0..8).map(|probe| {
            let (operand, at) = (probe % 2 * 3, rng.usize(..values[probe % 2 * 3].len()));
            let [part, direction, row] =
                [at / hidden / batch / directions, at / hidden / batch % directions, at / hidden % batch];
            let place = match operand {
                0 => at / width * slots + slots - width + at % width,
                _ => ((time * batch + row) * directions + direction) * slots + part * hidden + at % hidden,
            };
            let [above, below] = [1e-6, -1e-6].map(|change| {
                let mut values = values.clone();
                values[operand][at] += change;
                loss(&values)
            });
            (place, (above - below) / 2e-6)
        }));

        let [x, weights, biases, first] = values.map(|it| Aligned::of(F32, &it));
        let (given, lengths) = (Aligned::of(F32, &given), Aligned::of(I64, &lengths));
        for isa in Isa::available() {
            let [one, three] = [1, 3].map(|threads| {
                let run = |spec: RecurrenceSpec, x: &[u8], biases: &[u8]| {
                    let (pool, plan) = (ThreadPool::new(threads, isa), Recurrence::new(&spec, isa, threads));
                    let bytes = [
                        spec.packing(isa).bytes(),
                        4 * spec.result_shape().iter().product::<usize>(),
                        plan.scratch_bytes(),
                    ];
                    let [mut packed, mut result, mut scratch] = bytes.map(Aligned::dirty);
                    spec.packing(isa).run(&pool, &weights, &mut packed);
                    let operands =
                        RecurrenceOperands { x, weights: &packed, biases, first: &first, lengths: Some(&lengths) };
                    plan.run(&pool, operands, &mut result, &mut scratch);
                    result
                };
                run(spec.with_pass(Pass::Backward), &run(spec, &x, &biases), &given)
            });
            assert!(*one == *three, "{spec:?} on {isa}");
            for &(place, expected) in &probes {
                let found = f64::from(one.floats()[place]);
                assert!((found - expected).abs() < 1e-4, "{found} for {expected}: {spec:?} on {isa}");
            }
        }
    }
}
