use DataType::*;
use fastrand::Rng;

use super::*;
use crate::testing::{Aligned, fractions, pools, whole};

/// An operand that is transposed, padded, spread out or broadcast at random, and how many elements it spans.
pub fn operand(rng: &mut Rng, data_type: DataType, batch: &[usize], rows: usize, columns: usize) -> (Operand, usize) {
    let pad = rng.usize(0..2) * 3;
    let (row_stride, column_stride) = match rng.u8(0..8) {
        0..4 => (columns + pad, 1),
        4..7 => (1, rows + pad),
        _ => (rng.usize(0..2) * 2 * columns, 2),
    };
    let mut size = (rows * row_stride).max(columns * column_stride);
    let mut batch_strides = vec![0; batch.len()];
    for (stride, length) in batch_strides.iter_mut().zip(batch).rev().filter(|_| rng.bool()) {
        *stride = size;
        size *= length;
    }
    (Operand { data_type, batch_strides, row_stride, column_stride }, size)
}

fn naive(spec: &MatMulSpec, left: &[f64], right: &[f64]) -> Vec<f64> {
    let mut result = Vec::new();
    let [outer, inner] = spec.batch[..] else { panic!("the tests use two batch dimensions") };
    for (a, b) in (0..outer).flat_map(|a| (0..inner).map(move |b| (a, b))) {
        let at = |operand: &Operand, row, column| {
            a * operand.batch_strides[0]
                + b * operand.batch_strides[1]
                + row * operand.row_stride
                + column * operand.column_stride
        };
        for (i, j) in (0..spec.rows).flat_map(|i| (0..spec.columns).map(move |j| (i, j))) {
            result.push(
                (0..spec.depth).fold(0.0, |sum, k| sum + left[at(&spec.left, i, k)] * right[at(&spec.right, k, j)]),
            );
        }
    }
    result
}

fn product(
    spec: &MatMulSpec,
    pool: &ThreadPool,
    prepack: bool,
    left: &[f64],
    right: &[f64],
    epilogue: &Epilogue<'_>,
) -> Aligned {
    let (left, mut right) = (Aligned::of(spec.left.data_type, left), Aligned::of(spec.right.data_type, right));
    let plan = if prepack { MatMul::prepacked } else { MatMul::new }(spec, pool.isa(), pool.threads());
    if prepack {
        let pack = PackRight::new(spec, pool.isa());
        let mut packed = Aligned::dirty(pack.bytes());
        pack.run(pool, &right, &mut packed);
        right = packed;
    }
    let mut result = Aligned::dirty(spec.batches() * spec.rows * spec.columns * spec.result.size());
    plan.run_with(pool, &left, &right, &mut result, &mut Aligned::dirty(plan.scratch_bytes()), epilogue);
    result
}

fn check(
    rng: &mut Rng,
    pools: &[ThreadPool],
    batch: [usize; 2],
    [rows, depth, columns]: [usize; 3],
    types: [DataType; 3],
) {
    let (left, left_size) = operand(rng, types[0], &batch, rows, depth);
    let (right, right_size) = operand(rng, types[1], &batch, depth, columns);
    let bf16_products = rng.u8(0..4) == 0;
    let spec = MatMulSpec { batch: batch.to_vec(), rows, depth, columns, left, right, result: types[2], bf16_products };
    let (left, right) = (whole(rng, left_size), whole(rng, right_size));
    let expected = Aligned::of(spec.result, &naive(&spec, &left, &right));
    for pool in pools {
        for prepack in [false, spec.has_f32_sums()] {
            let result = product(&spec, pool, prepack, &left, &right, &Epilogue::default());
            assert!(*result == *expected, "{spec:?} on {pool:?}, prepacked: {prepack}");
        }
    }
}

#[test]
fn small_products_of_every_type_and_layout_match_the_definition() {
    let (mut rng, pools) = (Rng::with_seed(1), pools());
    for case in 0..600 {
        let size =
            [rng.usize(0..15), rng.usize(0..40), if rng.bool() { rng.usize(0..150) } else { 16 * rng.usize(0..7) }];
        let batch = [rng.usize(1..3), if case % 50 == 0 { 0 } else { rng.usize(1..4) }];
        let types = match case % 4 {
            0 => [F32; 3],
            1 => [[F64, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16][rng.usize(0..11)]; 3],
            _ => [(); 3].map(|()| [F32, F16, BF16][rng.usize(0..3)]),
        };
        check(&mut rng, &pools, batch, size, types);
    }
}

#[test]
fn products_of_many_blocks_match_the_definition() {
    let (mut rng, pools) = (Rng::with_seed(2), pools());
    for size in [
        [151, 531, 70],
        [1, 700, 1040],
        [3, 4200, 48],
        [1300, 9, 33],
        [20, 70, 1701],
        [333, 600, 1],
        [1, 9000, 1],
        [2, 4101, 531],
        [9001, 5, 7],
    ] {
        for types in [[F32; 3], [F32; 3], [F16; 3], [BF16; 3], [F32, F16, F32], [F64; 3], [I32; 3]] {
            check(&mut rng, &pools, [1, 1], size, types);
        }
    }
}

#[test]
fn the_epilogue_sees_each_finished_element_once() {
    let mut rng = Rng::with_seed(3);
    for [rows, depth, columns] in
        [[7, 0, 5], [160, 600, 75], [200, 4200, 1], [13, 20, 1500], [40, 30, 1], [3001, 7, 3], [2, 513, 600]]
    {
        let spec = MatMulSpec::contiguous(F32, &[2, 1, rows, depth], &[2, 1, depth, columns]);
        let [left, right, bias, addend] =
            [2 * rows * depth, 2 * depth * columns, columns, 2 * rows * columns].map(|n| whole(&mut rng, n));
        let sums = naive(&spec, &left, &right).into_iter().enumerate();
        let expected: Vec<_> =
            sums.map(|(at, sum)| (sum + bias[at % columns] + addend[at]).clamp(-9.0, 50.0) + at as f64).collect();
        let (bias, addend) = (Aligned::of(F32, &bias), Aligned::of(F32, &addend));
        let then = |block: OutputBlock<'_>| {
            for (first, run) in block.segments() {
                (first..).zip(bytemuck::cast_slice_mut::<_, f32>(run)).for_each(|(at, value)| *value += at as f32);
            }
        };
        let epilogue = Epilogue {
            bias: Some(bias.floats()),
            addend: Some(addend.floats()),
            clamp: Some([-9.0, 50.0]),
            then: Some(&then),
        };
        for (pool, prepack) in pools().iter().flat_map(|pool| [(pool, false), (pool, true)]) {
            assert!(
                *product(&spec, pool, prepack, &left, &right, &epilogue) == *Aligned::of(F32, &expected),
                "{spec:?} on {pool:?}"
            );
        }
    }
}

#[test]
fn a_clamp_keeps_nan() {
    let spec = MatMulSpec::contiguous(F32, &[1, 1], &[1, 1]);
    for pool in pools() {
        let epilogue = Epilogue { clamp: Some([0.0, 6.0]), ..Epilogue::default() };
        assert!(product(&spec, &pool, false, &[f64::NAN], &[1.0], &epilogue).floats()[0].is_nan());
    }
}

#[test]
fn bf16_products_round_both_operands() {
    let spec = MatMulSpec { bf16_products: true, ..MatMulSpec::contiguous(F32, &[1, 1], &[1, 16]) };
    for (pool, prepack) in pools().iter().flat_map(|pool| [(pool, false), (pool, true)]) {
        assert_eq!(
            product(&spec, pool, prepack, &[257.0], &[259.0; 16], &Epilogue::default()).floats(),
            [256.0 * 260.0; 16]
        );
    }
}

#[test]
fn bits_are_the_same_for_any_number_of_threads() {
    let mut rng = Rng::with_seed(4);
    for [rows, depth, columns] in [[101, 700, 203], [75, 2100, 40], [2, 900, 1024], [500, 64, 32]] {
        let spec = MatMulSpec::contiguous(F32, &[rows, depth], &[depth, columns]);
        let (left, right) = (fractions(&mut rng, rows * depth), fractions(&mut rng, depth * columns));
        for (isa, prepack) in Isa::available().flat_map(|isa| [(isa, false), (isa, true)]) {
            let [one, two, five] = [1, 2, 5]
                .map(|n| product(&spec, &ThreadPool::new(n, isa), prepack, &left, &right, &Epilogue::default()));
            assert!(*one == *two && *one == *five);
        }
    }
}

#[test]
fn a_lossless_packing_is_undone_bit_for_bit() {
    let (mut rng, mut undone) = (Rng::with_seed(5), 0);
    for pool in pools().iter().cycle().take(200) {
        let (batch, depth, columns) = ([2, rng.usize(1..3)], rng.usize(1..20), rng.usize(1..150));
        let data_type = [F32, DataType::F16, DataType::BF16][rng.usize(..3)];
        let (right, size) = operand(&mut rng, data_type, &batch, depth, columns);
        let spec = MatMulSpec::contiguous(
            [F32, data_type][rng.usize(..2)],
            &[2, batch[1], 1, depth],
            &[2, batch[1], depth, columns],
        );
        let (pack, mut original) = (
            PackRight::new(&MatMulSpec { right, ..spec }, pool.isa()),
            Aligned::of(data_type, &fractions(&mut rng, size)),
        );
        if pack.is_lossless(original.len()) {
            if data_type == F32 {
                rng.fill(&mut original);
            }
            let (mut packed, mut restored) = (Aligned::dirty(pack.bytes()), Aligned::dirty(original.len()));
            pack.run(pool, &original, &mut packed);
            pack.unpack(&packed, &mut restored);
            assert!(*restored == *original, "{pack:?}");
            undone += 1;
        }
    }
    assert!(undone > 50);
}
