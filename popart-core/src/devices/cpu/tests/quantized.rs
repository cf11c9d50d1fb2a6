//! Scales here are powers of two and sums are short, so the plain kernels are exact in `f32`, and no code may differ.

use popart_kernels::WindowAxis;

use super::*;
use crate::ops::basis::{concatenate, converted, permuted, reshaped, sliced, swapped, take_axis};
use crate::ops::quantization::{BlockWeights, centred, dequantized, mul_add, rounded};
use crate::types::DataType::*;

impl Case {
    fn byte_type(&mut self) -> DataType {
        if self.rng.bool() { U8 } else { I8 }
    }

    fn code_data(&mut self, data_type: DataType, shape: &[usize]) -> TensorData {
        let bytes = Vec::from_iter((0..shape.iter().product()).map(|_: usize| self.rng.u8(..)));
        TensorData::from_bytes(TensorInfo::new(data_type, shape), &bytes).unwrap()
    }

    fn codes(&mut self, data_type: DataType, shape: &[usize]) -> Tensor {
        trace::constant(self.code_data(data_type, shape))
    }

    fn code_input(&mut self, data_type: DataType, shape: &[usize]) -> Tensor {
        let data = self.code_data(data_type, shape);
        self.feed(data)
    }

    fn scales(&mut self, shape: &[usize]) -> Tensor {
        trace::constant(TensorData::from_fn(TensorInfo::new(F32, shape), |_| 0.5f64.powi(self.rng.i32(6..9))).unwrap())
    }

    /// Weights whose scale and zero point have this shape.
    fn dequantized(&mut self, shape: &[usize], per_column: &[usize]) -> Tensor {
        let data_type = self.byte_type();
        dequantized(self.codes(data_type, shape), self.scales(per_column), Some(self.codes(data_type, per_column)))
    }

    fn blocks(&mut self, [columns, blocks, size]: [usize; 3], bits: usize) -> BlockWeights {
        let (codes, scales) = (self.codes(U8, &[columns, blocks, size * bits / 8]), self.scales(&[columns, blocks]));
        let zeros = self.rng.bool().then(|| self.codes(U8, &[columns, blocks]));
        BlockWeights { codes, scales, zeros, bits, allows_int8: false }
    }
}

fn floats(codes: Tensor, [scale, zero]: [f32; 2]) -> Tensor {
    dequantized(codes, number(scale), Some(number(zero)))
}

fn bytes(x: Tensor, [scale, zero]: [f32; 2], to: DataType) -> Tensor {
    rounded(x / number(scale), Some(number(zero)), to)
}

fn window(rank: usize, size: usize, stride: usize) -> popart_kernels::Window {
    vec![WindowAxis { size, stride, dilation: 1, before: size as isize / 2, after: size as isize / 2 }; rank].into()
}

fn convolution(x: Tensor, w: Tensor, stride: usize, groups: usize) -> Tensor {
    trace::primitive(Primitive::Conv { window: window(x.rank() - 2, w.dim(-1), stride), groups }, &[x, w])
}

/// The name of each task's operation, but for copies.
fn operations(tasks: &[String]) -> Vec<&str> {
    tasks.iter().filter_map(|task| task.split(['<', '(', ' ']).next()).filter(|name| *name != "Contiguous").collect()
}

#[test]
fn products_of_bytes_broadcast_and_are_exact() {
    let shapes: [(&[usize], &[usize]); 6] = [
        (&[5, 9], &[9, 70]),
        (&[2, 3, 1, 8], &[8, 1]),
        (&[2, 3, 5, 7], &[2, 3, 7, 4]),
        (&[2, 3, 5, 8], &[3, 8, 17]),
        (&[2, 1, 5, 1], &[1, 3, 1, 6]),
        (&[4, 12], &[2, 1, 12, 5]),
    ];
    for (seed, (left, right)) in (0..).zip(shapes.repeat(4)) {
        let tasks = check(seed, |case| {
            let (types, last) = ([case.byte_type(), case.byte_type()], right.len() - 1);
            let x = centred(case.code_input(types[0], left), Some(case.code_input(types[0], &[])), I32);
            let transposed = [&right[..last - 1], &[right[last], right[last - 1]]].concat();
            let w = match case.rng.bool() {
                true => swapped(case.code_input(types[1], &transposed), last - 1, last),
                false => case.codes(types[1], right),
            };
            vec![matmul(x, centred(w, Some(case.codes(types[1], &right[last..])), I32))]
        });
        assert!(operations(&tasks).contains(&"IntegerConv") && !operations(&tasks).contains(&"MatMul"), "{tasks:?}");
    }
}

#[test]
fn a_convolution_its_bias_and_its_clamp_are_one_task_on_bytes() {
    // The rank, the channels, the filters and the groups.
    let kinds = [
        [2, 3, 20, 1],
        [1, 8, 5, 1],
        [2, 6, 9, 3],
        [2, 20, 20, 20],
        [1, 4, 8, 4],
        [3, 2, 6, 2],
        [3, 5, 5, 5],
        [4, 2, 2, 1],
    ];
    for (seed, [rank, channels, filters, groups]) in (0..).zip(kinds.repeat(3)) {
        let tasks = check(seed, |case| {
            let (types, ones) = ([case.byte_type(), case.byte_type()], vec![1; rank]);
            let x = floats(case.code_input(types[0], &[&[2, channels], &vec![9; rank][..]].concat()), [0.25, 7.0]);
            let shape = [&[filters, channels / groups], &vec![3; rank][..]].concat();
            let w = case.dequantized(&shape, &[&[filters, 1], &ones[..]].concat());
            let bias =
                TensorData::from_fn(TensorInfo::new(F32, [&[filters], &ones[..]].concat()), |at| at as f64 / 4096.0);
            let y = convolution(x, w, case.rng.usize(1..3), groups) + trace::constant(bias.unwrap());
            vec![bytes(map(Min, [map(Max, [y, number(-30.0)]), number(41.0)]), [0.5, 33.0], types[1])]
        });
        assert_eq!(operations(&tasks), &["Unfold", "IntegerConv"][usize::from(rank < 4)..], "{tasks:?}");
    }
}

#[test]
fn bytes_stay_bytes_through_residuals_pooling_and_joins() {
    for seed in 0..8 {
        let tasks = check(seed, |case| {
            let (to, grids) = (case.byte_type(), [[0.25, 7.0], [1.0, 20.0], [2.0, 4.0]]);
            let x = permuted(case.code_input(to, &[1, 9, 9, 8]), &[0, 3, 1, 2]);
            let y = convolution(floats(x, grids[0]), case.dequantized(&[8, 8, 3, 3], &[]), 1, 1);
            let (y, is_swapped) = (bytes(y, grids[1], to), case.rng.bool());
            let [(a, first), (b, second)] = if is_swapped { [(x, 0), (y, 1)] } else { [(y, 1), (x, 0)] };
            let sum = match seed % 2 {
                0 => bytes(map(Max, [floats(a, grids[first]) + floats(b, grids[second]), number(0.0)]), grids[2], to),
                _ => rounded(mul_add(a, number(0.7), mul_add(b, number(0.3), number(1.1))), None, to),
            };
            let pool = Primitive::Pool { window: window(2, 3, 2), reduction: Reduction::Max };
            let pooled = floats(bytes(trace::primitive(pool, &[floats(sum, grids[2])]), grids[2], to), grids[2]);
            vec![bytes(concatenate(&[pooled, sliced(pooled, 1, 2, 3)], 1), grids[2], to)]
        });
        assert_eq!(operations(&tasks), ["IntegerConv", "Pool", "Concat"], "{tasks:?}");
    }
}

#[test]
fn what_a_product_of_bytes_cannot_stand_for_is_left_to_floats() {
    let product = |zero: f32, per_row: &[usize], per_depth: &[usize]| {
        let tasks = check(0, |case| {
            let x = dequantized(case.code_input(U8, &[5, 8]), case.scales(per_row), Some(number(zero)));
            vec![matmul(x, case.dequantized(&[8, 6], per_depth))]
        });
        tasks.concat().contains("IntegerConv")
    };
    assert!(product(3.0, &[], &[6]));
    assert!(
        !product(127.5, &[], &[6])
            && !product(-1.0, &[], &[6])
            && !product(3.0, &[8], &[])
            && !product(3.0, &[], &[8, 1])
    );
}

#[test]
fn weights_in_blocks_are_multiplied_and_looked_up_as_they_are() {
    for seed in 0..24 {
        let tasks = check(seed, |case| {
            let (bits, size, blocks) =
                ([2, 4, 8][seed as usize % 3], [8, 32][case.rng.usize(..2)], case.rng.usize(1..4));
            let depth = blocks * size - case.rng.usize(..2) * 3;
            let table = case.blocks([70, blocks, size], bits).dequantized(depth);
            let ids = case.feed(ndarray::array![[69i64, 0], [-2, 33]].into());
            let (x, rows) = (case.input(&[2, 3, depth]), take_axis(table, ids, 0, true));
            vec![matmul(x, swapped(table, 0, 1)), matmul(table, swapped(x, 1, 2)), rows]
        });
        let all = tasks.concat();
        assert!(all.matches("BlockMatMul<f32").count() == 2 && !all.contains(" MatMul<"), "{tasks:?}");
        assert!(all.find("Gather") < all.find("Mul(Sub("), "{tasks:?}");
    }
}

#[test]
fn blocks_along_the_first_axis_and_whole_columns_are_found_too() {
    for (seed, [blocks, size]) in (0..).zip([[3, 16], [1, 13], [1, 24]].repeat(3)) {
        let tasks = check(seed, |case| {
            let narrow = [U4, I4, I8][seed as usize / 3];
            let (codes, scales) =
                (converted(case.codes(I8, &[blocks, size, 19]), narrow), case.scales(&[blocks, 1, 19]));
            let w = reshaped(dequantized(codes, converted(scales, F16), None), &[blocks * size, 19]);
            vec![matmul(case.input(&[7, blocks * size]), w)]
        });
        assert_eq!(operations(&tasks), ["BlockMatMul"]);
    }
}

#[test]
fn a_product_across_the_blocks_keeps_no_floats() {
    let tasks = check(0, |case| vec![matmul(case.input(&[5, 20]), case.blocks([20, 2, 8], 8).dequantized(16))]);
    assert_eq!(operations(&tasks), ["Mul", "MatMul"]);
}
