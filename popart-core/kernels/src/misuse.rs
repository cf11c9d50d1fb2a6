//! Safe calls that must be refused, because they would stray from their buffers or race.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::DataType::{F32, F64, U8};
use crate::attention::{Attention, AttentionSpec, Zeroed};
use crate::conv::ConvSpec;
use crate::conv::nhwc::{Conv, ConvWeights, IntegerConv, Pooling};
use crate::function::{Function, Reduction};
use crate::lines::{LineFunction, Lines};
use crate::map::{Formula, Map};
use crate::matmul::quantized::{
    BlockMatMul, BlockOperands, BlockSpec, CodeType, IntegerParameters, PackCodes, Residual, Sums, Zeros,
};
use crate::matmul::{Epilogue, MatMul, MatMulSpec, Operand, PackRight};
use crate::recurrence::{Cell, Layer, Recurrence, RecurrenceOperands, RecurrenceSpec};
use crate::reduce::Reduce;
use crate::testing::Aligned;
use crate::{Isa, Layout, ThreadPool, WindowAxis};

const ISA: Isa = Isa::PORTABLE;
const POINTWISE: WindowAxis = WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

#[track_caller]
fn assert_refused<T>(reason: &str, call: impl FnOnce(&ThreadPool) -> T) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(|| call(&ThreadPool::new(1, ISA)))) else {
        panic!("it was accepted")
    };
    let said = panic.downcast_ref::<String>().map_or_else(|| *panic.downcast_ref().unwrap(), String::as_str);
    // A build with overflow checks may stop sooner.
    assert!(said.contains(reason) || said.ends_with("with overflow"), "{said}");
}

fn floats(count: usize) -> Aligned {
    Aligned::dirty(count * size_of::<f32>())
}

/// One element that stands for all of a matrix.
fn repeated() -> Operand {
    Operand { data_type: F32, batch_strides: Vec::new(), row_stride: 0, column_stride: 0 }
}

fn product_of_repeats([rows, depth, columns]: [usize; 3]) -> MatMulSpec {
    let spec = MatMulSpec::contiguous(F32, &[1, 1], &[1, 1]);
    MatMulSpec { rows, depth, columns, left: repeated(), right: repeated(), ..spec }
}

fn attention_of_repeats(depth: usize) -> AttentionSpec {
    AttentionSpec {
        batch: Vec::new(),
        queries: 1,
        keys: 1,
        depth,
        value_depth: 1,
        query: repeated(),
        key: repeated(),
        value: repeated(),
        result: repeated(),
        scale: 1.0,
        masks: Vec::new(),
        zeroed: Zeroed::Never,
        bf16_products: false,
    }
}

fn attend(pool: &ThreadPool, spec: &AttentionSpec) {
    let (attention, one) = (Attention::new(spec, ISA, 1), floats(1));
    let mut scratch = Aligned::dirty(attention.scratch_bytes().min(1 << 20));
    attention.run(pool, [&one, &one, &one], &Default::default(), &mut floats(1), &mut scratch);
}

/// A convolution of one pixel.
fn convolution([channels, filters, groups]: [usize; 3], axes: [WindowAxis; 2]) -> ConvSpec {
    ConvSpec { data_type: F32, batch: 1, channels, filters, groups, spatial: vec![1, 1], window: axes[..].into() }
}

#[test]
fn a_value_from_another_formula() {
    let uses: [fn(&mut Formula, _); 4] = [
        |formula, value| _ = formula.apply(Function::Neg, &[value]),
        |formula, value| _ = formula.apply(Function::Cast(F64), &[value]),
        Formula::output,
        Formula::output_to_root,
    ];
    for use_in in uses {
        let [(mut bytes, _), (_, double)] = [U8, F64].map(|data_type| {
            let mut formula = Formula::new(64, ISA);
            let value = formula.input(data_type, &Layout::contiguous(&[64]));
            (formula, value)
        });
        assert_refused("another formula", |_| use_in(&mut bytes, double));
    }
}

#[test]
fn a_view_of_more_elements_than_can_be_counted() {
    let view = Layout::contiguous(&[]).broadcast(&[1 << 32, 1 << 32]);
    assert_refused("too large", |_| Formula::new(view.count(), ISA).input(F32, &view));
}

#[test]
fn a_hook_on_a_second_kernel_or_on_elements_of_another_size() {
    let lines = Lines::new(LineFunction::Scan(Reduction::Sum.into()), F32, &[1, 4], 1, ISA);
    for (data_type, kernels, reason) in [(F32, 2, "one kernel"), (U8, 1, "another size")] {
        let mut formula = Formula::new(16, ISA);
        let block = formula.root(data_type);
        formula.output(block);
        let (map, mut results) = (Map::new(formula), [floats(4), floats(4)]);
        assert_refused(reason, |pool| {
            map.bind([], [&mut *floats(16)]).after(|then| {
                results[..kernels].iter_mut().for_each(|to| lines.run(pool, &floats(4), to, &mut [], Some(then)));
            });
        });
    }
}

#[test]
fn lines_whose_result_is_not_whole_rows() {
    let lines = Lines::new(LineFunction::Scan(Reduction::Sum.into()), F32, &[2, 3], 1, ISA);
    assert_refused("wrong size", |pool| lines.run(pool, &floats(6), &mut floats(4), &mut [], Some(&|_| {})));
}

#[test]
fn a_reduction_over_a_shape_that_its_formula_lacks() {
    let mut formula = Formula::new(4, ISA);
    let value = formula.input(F32, &Layout::contiguous(&[4]));
    assert_refused("wrong number", |_| Reduce::new(Reduction::Sum, formula, value, &[(1 << 62) + 1, 4], &[1]));
}

#[test]
fn a_reduction_whose_results_wrap() {
    let mut formula = Formula::new(0, ISA);
    let value = formula.input(F32, &Layout::contiguous(&[0]));
    let reduce = Reduce::new(Reduction::Sum, formula, value, &[(1 << 62) + 1, 0], &[1]);
    assert_refused("too short", |pool| reduce.run(pool, [&[][..]], &mut floats(1), &mut []));
}

#[test]
fn a_product_whose_result_wraps() {
    assert_refused("wrong size", |pool| {
        let product = MatMul::new(&product_of_repeats([(1 << 62) + 1, 1, 1]), ISA, 1);
        product.run(pool, &floats(1), &floats(1), &mut floats(1), &mut Aligned::dirty(product.scratch_bytes()));
    });
}

#[test]
fn a_batch_that_wraps_as_it_becomes_rows() {
    assert_refused("wrong size", |pool| {
        let operand = Operand { batch_strides: vec![0], ..repeated() };
        let (left, right) = (operand.clone(), operand);
        let spec = MatMulSpec { batch: vec![(1 << 62) + 1], left, right, ..product_of_repeats([4, 1, 1]) };
        let product = MatMul::new(&spec, ISA, 1);
        product.run(pool, &floats(1), &floats(1), &mut floats(4), &mut Aligned::dirty(product.scratch_bytes()));
    });
}

#[test]
fn a_packed_operand_that_wraps() {
    let spec = product_of_repeats([1, 1 << 62, 1]);
    assert_refused("too short", |pool| PackRight::new(&spec, ISA).run(pool, &floats(1), &mut floats(16)));
    assert_refused("too short", |pool| {
        let product = MatMul::prepacked(&spec, ISA, 1);
        product.run(pool, &floats(1), &floats(16), &mut floats(1), &mut Aligned::dirty(product.scratch_bytes()));
    });
}

#[test]
fn heads_that_share_a_result_for_want_of_a_stride() {
    assert_refused("a stride for each", |pool| {
        attend(pool, &AttentionSpec { batch: vec![2], ..attention_of_repeats(1) });
    });
}

#[test]
fn attention_whose_scratch_space_wraps() {
    for depth in [1 << 62, usize::MAX] {
        assert_refused("too small", |pool| attend(pool, &attention_of_repeats(depth)));
    }
}

#[test]
fn a_recurrence_whose_steps_wrap() {
    let layer = Layer { cell: Cell::Tanh, onnx_order: false, reverse: false, pass: crate::recurrence::Pass::Forward };
    let spec = RecurrenceSpec { layer, time: (1 << 62) + 1, batch: 1, directions: 1, hidden: 1 };
    let (one, weights) = (floats(1), Aligned::dirty(spec.packing(ISA).bytes()));
    let operands = RecurrenceOperands { x: &one, weights: &weights, biases: &floats(2), first: &one, lengths: None };
    assert_refused("wrong size", |pool| {
        Recurrence::new(&spec, ISA, 1).run(pool, operands, &mut floats(1), &mut floats(16))
    });
}

#[test]
fn images_that_wrap() {
    assert_refused("wrong size", |pool| {
        let pooling = Pooling::new(Reduction::Sum, &[(1 << 62) + 1, 1, 4], &[POINTWISE][..].into());
        pooling.run(pool, &floats(4), &mut floats(4));
    });
}

#[test]
fn a_window_whose_reach_wraps() {
    let axis = WindowAxis { stride: 1 << 63, before: isize::MAX, after: isize::MAX, ..POINTWISE };
    assert_refused("too large", |_| Pooling::new(Reduction::Sum, &[1, 4, 4], &[axis][..].into()));
}

#[test]
fn filters_that_wrap() {
    let axis = WindowAxis { size: 1 << 31, before: (1 << 31) - 1, ..POINTWISE };
    assert_refused("too large", |pool| {
        let conv = Conv::new(&convolution([4; 3], [axis; 2]), crate::conv::nhwc::Algorithm::Direct, false, ISA, 1);
        conv.run(pool, &floats(4), &[], &mut floats(4), &mut [], &Epilogue::default());
    });
}

#[test]
fn padding_that_wraps() {
    // The padded image has 2^32 rows of 2^36 elements, and a window at each corner.
    let axes = [(1 << 32) - 1, (1 << 32) - 2].map(|before| WindowAxis { stride: before as usize, before, ..POINTWISE });
    assert_refused("too small", |pool| {
        let gradient = ConvWeights::new(&convolution([16, 1, 1], axes), ISA, 1);
        gradient.run(pool, &floats(16), &floats(4), &mut floats(16), &mut floats(1 << 16));
    });
}

#[test]
fn vertices_keep_to_their_own_pieces() {
    use crate::memory::{Operands, Region};
    use crate::vertices::Direction::{InOut, Input, Output};
    use crate::vertices::{Batches, Direction, Fields, Planner};

    let plan = |fields: &[(Direction, usize, usize, usize)]| {
        let mut planner = Planner::new(1);
        for &(direction, block, start, length) in fields {
            planner.start_batch(false);
            planner.vector(direction, U8, &[Region { block, start, length }]);
        }
        Batches::new(planner)
    };
    let run = |batches: Batches, pool: &ThreadPool, compute: fn(Fields<'_>)| {
        let scratch = &mut Aligned::dirty(batches.scratch_bytes(1));
        let operands = Operands { reads: &[&[0; 8]], shared: &[None], writes: &mut [&mut [0; 8]], scratch };
        batches.run(operands, pool, |_, fields| {
            compute(fields);
            Ok::<_, ()>(())
        })
    };
    assert_refused("fields overlap", |_| plan(&[(Output, 1, 0, 4), (InOut, 1, 3, 2)]));
    assert_refused("fields overlap", |_| plan(&[(Input, 1, 0, 8), (Input, 1, 1, 1), (Output, 1, 7, 1)]));
    assert_refused("fields overlap", |_| plan(&[(Output, 1, 0, 8), (Input, 1, 7, 1)]));
    assert_refused("with overflow", |_| plan(&[(Input, 0, usize::MAX, 2)]));
    assert_refused("leaves its operand", |pool| run(plan(&[(Input, 0, 4, 5)]), pool, |_| {}));
    assert_refused("has no operand", |pool| run(plan(&[(Input, 2, 0, 1)]), pool, |_| {}));
    assert_refused("only read", |pool| run(plan(&[(InOut, 0, 0, 1)]), pool, |_| {}));
    assert_refused("as planned", |pool| run(plan(&[(Input, 0, 0, 1)]), pool, |mut it| _ = it.vector_mut::<u8>()));
    assert_refused("as planned", |pool| run(plan(&[(InOut, 1, 0, 8)]), pool, |mut it| _ = it.rows::<u8>()));
    assert_refused("make up the field", |_| {
        Planner::new(1).ragged(Output, U8, &[Region { block: 1, start: 0, length: 4 }], [3, 2].into_iter())
    });
}

#[test]
fn quantised_operands_that_are_too_short() {
    let code = CodeType { bits: 8, is_signed: true, shares_bytes: false };
    let packing = PackCodes::new(code, &Layout::contiguous(&[1, 1, 8, 5]), ISA);
    assert_refused("too short", |pool| packing.run(pool, &[0; 39], &mut Aligned::dirty(packing.bytes())));

    let spec = ConvSpec { data_type: U8, ..convolution([8, 5, 1], [POINTWISE; 2]) };
    assert_refused("don't fit", |_| {
        IntegerConv::new(&ConvSpec { channels: 12, ..spec.clone() }, packing.clone(), true, Sums::Exact, 1)
    });
    let residual = Some(Residual { is_first: true, numbers: [0; 3], least: 0, most: 0 });
    let conv = IntegerConv::new(
        &spec,
        packing.clone(),
        true,
        Sums::Requantized { data_type: U8, zero: 0, least: 0, most: 0, residual },
        1,
    );
    let whole = IntegerParameters {
        left_zero: 0,
        right_zeros: &[0],
        bias: &[0],
        scales: &[1.0],
        shifts: &[0.0],
        residual: &[0; 5],
    };
    for (reason, parameters) in [
        ("wrong length", IntegerParameters { scales: &[1.0; 4], ..whole }),
        ("residual has the wrong size", IntegerParameters { residual: &[0; 4], ..whole }),
    ] {
        let mut scratch = Aligned::dirty(conv.scratch_bytes());
        assert_refused(reason, |pool| {
            conv.run(pool, ([&floats(2), &[0; 40]], parameters), &mut [0; 5], &mut scratch, &Epilogue::default())
        });
    }

    let zeros = Zeros::Shared(0);
    let spec =
        BlockSpec { rows: 1, depth: 8, columns: 5, block_size: 8, code, scale_type: F32, zeros, quantizes_left: true };
    let (product, (left, codes)) = (BlockMatMul::new(&spec, ISA, 1), (floats(8), floats(16)));
    let (operands, mut scratch) = (
        BlockOperands { left: &left, codes: &codes, scales: &left, zeros: None },
        Aligned::dirty(product.scratch_bytes()),
    );
    assert_refused("too short", |pool| product.run(pool, operands, &mut floats(5), &mut scratch, &Epilogue::default()));
}
