use fastrand::Rng;

use super::*;
use crate::DataType::{self, *};
use crate::matmul::Operand;
use crate::matmul::tests::operand;
use crate::testing::{Aligned, whole};

fn at(operand: &Operand, head: [usize; 2], row: usize, column: usize) -> usize {
    let batch = head[0] * operand.batch_strides[0] + head[1] * operand.batch_strides[1];
    batch + row * operand.row_stride + column * operand.column_stride
}

/// One for each head of the largest batch.
const OFFSETS: [f64; 6] = [3.0, -1.0, 0.0, 40.0, -40.0, 1.0];

fn by_definition(spec: &AttentionSpec, [query, key, value, addends, flags]: &[Vec<f64>; 5]) -> Vec<f64> {
    let mut result = vec![0.0; spec.heads() * spec.queries * spec.value_depth];
    for (head, i) in (0..spec.heads()).flat_map(|head| (0..spec.queries).map(move |i| (head, i))) {
        let head = [head / spec.batch[1], head % spec.batch[1]];
        let offset = |offsets: &Option<Operand>| offsets.as_ref().map_or(0, |it| OFFSETS[at(it, head, 0, 0)] as isize);
        let shows = |mask: &Mask, i: usize, j: usize| match *mask {
            Mask::Causal { ahead, ref offsets, window, .. } => (0..window.map_or(isize::MAX, |it| it as isize))
                .contains(&(i as isize + ahead + offset(offsets) - j as isize)),
            _ => true,
        };
        let score = |j: usize| {
            let products = (0..spec.depth).map(|k| query[at(&spec.query, head, i, k)] * key[at(&spec.key, head, k, j)]);
            let score = products.sum::<f64>() * f64::from(spec.scale);
            // A huge fill swallows a score, as it does in `f32`.
            let add = |score: f64, addend: f64| {
                if addend.abs() < 1e9 { score + addend } else { f64::from((score + addend) as f32) }
            };
            spec.masks.iter().fold(score, |score, mask| match *mask {
                Mask::Add(ref operand) => add(score, addends[at(operand, head, i, j)]),
                Mask::Select { flags: ref operand, keeps, fill }
                    if (flags[at(operand, head, i, j)] != 0.0) != keeps =>
                {
                    fill.into()
                }
                Mask::Causal { fill, is_added, .. } if !shows(mask, i, j) => {
                    if is_added {
                        add(score, fill.into())
                    } else {
                        fill.into()
                    }
                }
                _ => score,
            })
        };
        let is_hidden = |j: usize| {
            spec.masks.iter().any(|mask| match *mask {
                Mask::Add(ref operand) => addends[at(operand, head, i, j)] == f64::NEG_INFINITY,
                Mask::Select { flags: ref operand, keeps, .. } => (flags[at(operand, head, i, j)] != 0.0) != keeps,
                Mask::Causal { .. } => !shows(mask, i, j),
            })
        };
        if spec.zeroed == Zeroed::MaskedRows && (0..spec.keys).all(is_hidden) {
            continue;
        }
        let causal =
            spec.masks.iter().find(|it| matches!(it, Mask::Causal { .. }) && spec.zeroed == Zeroed::MaskedRows);
        let takes_part =
            |j: &usize| causal.is_none_or(|mask| [i].into_iter().chain(0..spec.queries).any(|i| shows(mask, i, *j)));
        let keys: Vec<_> = (0..spec.keys).filter(takes_part).collect();
        let scores: Vec<_> = keys.iter().copied().map(score).collect();
        let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
        let weight = |score: &f64| {
            if spec.zeroed == Zeroed::NanRows && total.is_nan() { 0.0 } else { (score - max).exp() / total }
        };
        let weights: Vec<_> = scores.iter().map(weight).collect();
        for k in 0..spec.value_depth {
            let terms = keys.iter().zip(&weights).map(|(&j, weight)| weight * value[at(&spec.value, head, j, k)]);
            result[at(&spec.result, head, i, k)] = terms.sum();
        }
    }
    result
}

fn check(rng: &mut Rng, [queries, keys, depth, value_depth]: [usize; 4]) {
    let batch = [rng.usize(1..3), rng.usize(1..4)];
    let mut float = || [F32, F32, F32, F16, BF16][rng.usize(0..5)];
    let types: [DataType; 5] = [float(), float(), float(), F32, Bool];
    let sizes = [[queries, depth], [depth, keys], [keys, value_depth], [queries, keys], [queries, keys]];
    let operands = [0, 1, 2, 3, 4].map(|index| operand(rng, types[index], &batch, sizes[index][0], sizes[index][1]));
    let mut values = operands.each_ref().map(|(_, size)| whole(rng, *size));
    let least_kept = [-3.0, 2.0][rng.usize(..2)];
    values[4].iter_mut().for_each(|value| *value = f64::from(*value > least_kept));
    for values in values[..4].iter_mut().filter(|values| !values.is_empty()) {
        let place = rng.usize(..values.len());
        values[place] = if rng.u8(..8) == 0 { f64::NAN } else { values[place] };
    }
    let [query, mut key, mut value, addends, flags] = operands.map(|(operand, _)| operand);
    if rng.bool() {
        (key.batch_strides[1], value.batch_strides[1]) = (0, 0);
    }
    let zeroed = [Zeroed::Never, Zeroed::NanRows, Zeroed::MaskedRows][rng.usize(..3)];
    let offsets = Operand::contiguous(I64, &[batch[0], [1, batch[1]][rng.usize(..2)], 1, 1], 2);
    let mask = |rng: &mut Rng| {
        let fills = if zeroed == Zeroed::MaskedRows { 1 } else { 4 };
        let fill = [f32::NEG_INFINITY, f32::MIN, f32::MIN, -1e4][rng.usize(..fills)];
        let ahead = [0, -2, keys as isize - queries as isize][rng.usize(0..3)];
        match rng.u8(..4) {
            0 => Mask::Add(addends.clone()),
            1 => Mask::Select { flags: flags.clone(), keeps: rng.bool(), fill },
            _ => {
                let (offsets, window) =
                    (rng.bool().then(|| offsets.clone()), rng.bool().then(|| rng.usize(1..keys / 2 + 2)));
                Mask::Causal { ahead, offsets, window, fill, is_added: rng.bool() }
            }
        }
    };
    // The heads are interleaved, as in a transformer.
    let row_stride = batch[1] * value_depth;
    let result = Operand {
        data_type: F32,
        batch_strides: vec![queries * row_stride, value_depth],
        row_stride,
        column_stride: 1,
    };
    let spec = AttentionSpec {
        batch: batch.into(),
        queries,
        keys,
        depth,
        value_depth,
        query,
        key,
        value,
        result,
        scale: [0.125, -0.03125][rng.usize(0..2)],
        masks: (0..rng.usize(..4)).map(|_| mask(rng)).collect(),
        zeroed,
        bf16_products: rng.u8(0..4) == 0,
    };
    let (expected, bound) = (by_definition(&spec, &values), if spec.bf16_products { 2e-2 } else { 1e-5 });
    let [query, key, value, addends, flags] = [0, 1, 2, 3, 4].map(|index| Aligned::of(types[index], &values[index]));
    let offsets = Aligned::of(I64, &OFFSETS);
    let masks = std::array::from_fn(|at| match spec.masks.get(at) {
        Some(Mask::Add(_)) => &*addends,
        Some(Mask::Select { .. }) => &*flags,
        _ => &*offsets,
    });
    for isa in Isa::available() {
        let [one, five] = [1, 5].map(|threads| {
            let (plan, mut result) = (Attention::new(&spec, isa, threads), Aligned::dirty(4 * expected.len()));
            let scratch = &mut Aligned::dirty(plan.scratch_bytes());
            plan.run(&ThreadPool::new(threads, isa), [&query, &key, &value], &masks, &mut result, scratch);
            result
        });
        assert!(*one == *five, "{spec:?} on {isa}");
        for (&value, expected) in one.floats().iter().zip(&expected) {
            let is_close = (f64::from(value) - expected).abs() < bound || (value.is_nan() && expected.is_nan());
            assert!(is_close, "{value} for {expected}: {spec:?} on {isa}");
        }
    }
}

#[test]
fn small_attention_of_every_layout_and_mask_matches_the_definition() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let size = [rng.usize(0..4), rng.usize(0..30)][rng.usize(0..2)];
        let mut length = || if rng.bool() { rng.usize(0..40) } else { 16 * rng.usize(1..6) };
        let size = [size, length(), length(), length()];
        check(&mut rng, size);
    }
}

#[test]
fn one_query_over_segments_of_keys_matches_the_definition() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..100 {
        let size = [1, rng.usize(257..1500), rng.usize(..20), rng.usize(..20)];
        check(&mut rng, size);
    }
}

#[test]
fn attention_over_many_blocks_matches_the_definition() {
    let mut rng = Rng::with_seed(2);
    for size in
        [[1, 1000, 64, 64], [2, 528, 32, 17], [130, 301, 9, 16], [601, 70, 3, 5], [300, 300, 8, 2], [40, 900, 4, 3]]
    {
        (0..10).for_each(|_| check(&mut rng, size));
    }
}
