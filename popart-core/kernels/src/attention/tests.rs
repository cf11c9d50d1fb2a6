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

fn by_definition(spec: &AttentionSpec, [query, key, value, mask]: &[Vec<f64>; 4]) -> Vec<f64> {
    let mut result = vec![0.0; spec.heads() * spec.queries * spec.value_depth];
    for (head, i) in (0..spec.heads()).flat_map(|head| (0..spec.queries).map(move |i| (head, i))) {
        let head = [head / spec.batch[1], head % spec.batch[1]];
        let score = |j: usize| {
            let products = (0..spec.depth).map(|k| query[at(&spec.query, head, i, k)] * key[at(&spec.key, head, k, j)]);
            let score = products.sum::<f64>() * f64::from(spec.scale);
            match spec.mask.as_ref().map(|operand| (operand.data_type, mask[at(operand, head, i, j)])) {
                _ if spec.causal.is_some_and(|ahead| j as isize > i as isize + ahead) => f64::NEG_INFINITY,
                Some((Bool, 0.0)) => f64::NEG_INFINITY,
                Some((F32, addend)) => score + addend,
                _ => score,
            }
        };
        let weights: Vec<_> = (0..spec.keys).map(|j| score(j).exp()).collect();
        let total: f64 = weights.iter().sum();
        for k in 0..spec.value_depth {
            let terms =
                weights.iter().enumerate().map(|(j, weight)| weight / total * value[at(&spec.value, head, j, k)]);
            result[at(&spec.result, head, i, k)] = if spec.zeroes_nan && total == 0.0 { 0.0 } else { terms.sum() };
        }
    }
    result
}

fn check(rng: &mut Rng, [queries, keys, depth, value_depth]: [usize; 4]) {
    let batch = [rng.usize(1..3), rng.usize(1..4)];
    let mut float = || [F32, F32, F32, F16, BF16][rng.usize(0..5)];
    let types: [DataType; 4] = [float(), float(), float(), [F32, Bool][rng.usize(0..2)]];
    let sizes = [[queries, depth], [depth, keys], [keys, value_depth], [queries, keys]];
    let operands = [0, 1, 2, 3].map(|index| operand(rng, types[index], &batch, sizes[index][0], sizes[index][1]));
    let mut values = operands.each_ref().map(|(_, size)| whole(rng, *size));
    if types[3] == Bool {
        values[3].iter_mut().for_each(|value| *value = f64::from(*value > -3.0));
    }
    let [query, key, value, mask] = operands.map(|(operand, _)| operand);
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
        mask: rng.bool().then_some(mask),
        causal: rng.bool().then(|| [0, -2, keys as isize - queries as isize][rng.usize(0..3)]),
        zeroes_nan: rng.bool(),
        bf16_products: rng.u8(0..4) == 0,
    };
    let (expected, bound) = (by_definition(&spec, &values), if spec.bf16_products { 2e-2 } else { 1e-5 });
    let [query, key, value, mask] = [0, 1, 2, 3].map(|index| Aligned::of(types[index], &values[index]));
    for isa in Isa::available() {
        let [one, five] = [1, 5].map(|threads| {
            let (plan, mut result) = (Attention::new(&spec, isa, threads), Aligned::dirty(4 * expected.len()));
            let scratch = &mut Aligned::dirty(plan.scratch_bytes());
            plan.run(&Pool::new(threads, isa), [&query, &key, &value], &mask, &mut result, scratch);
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
fn attention_over_many_blocks_matches_the_definition() {
    let mut rng = Rng::with_seed(2);
    for size in [[1, 1000, 64, 64], [2, 528, 32, 17], [130, 301, 9, 16], [601, 70, 3, 5], [300, 300, 8, 2]] {
        (0..5).for_each(|_| check(&mut rng, size));
    }
}
