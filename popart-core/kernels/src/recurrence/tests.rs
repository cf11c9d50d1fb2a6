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
    let (layer, directions) = (Layer { cell, onnx_order: rng.bool(), reverse: rng.bool() }, rng.usize(1..3));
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
