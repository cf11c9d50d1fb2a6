//! The gradient of each primitive, as graph code. The rules use only what has rules, so they apply to their own results.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::basis::*;
use super::rules::is_8_bit_float;
use super::{
    abs, cos, cosh, detach, equal, exp, greater_equal, isnan, less, log, maximum, round, select, sign, sin, sinh, sqrt,
};
use crate::ir::Tensor;
use crate::primitives::{Function, PadAxis, Primitive, Reduction, Scan, SliceAxis, Window};
use crate::trace;
use crate::types::{DataType, Dims, TensorInfo};

/// Whether gradients pass through a type. They go straight through the rounding to an 8-bit float, as in PyTorch.
pub fn has_gradient(data_type: DataType) -> bool {
    data_type.is_float() || is_8_bit_float(data_type)
}

/// The type and shape of a tensor's gradient. An 8-bit float has no arithmetic, so its gradient is `f32`.
pub fn gradient_info(x: Tensor) -> TensorInfo {
    if is_8_bit_float(x.data_type()) { x.info().with_data_type(DataType::F32) } else { x.info() }
}

/// The gradient of each of a primitive's inputs, given that of its output, which is a float. `None` is zero.
///
/// Where an input was broadcast, its gradient may still have the broadcast shape.
pub fn primitive_gradient(
    primitive: &Primitive,
    inputs: &[Tensor],
    output: Tensor,
    gradient: Tensor,
) -> Vec<Option<Tensor>> {
    let (x, y, dy) = (inputs[0], output, gradient);
    let record = |primitive, operands: &[Tensor]| Some(trace::primitive(primitive, operands));
    let zeros = |like: Tensor| filled(&gradient_info(like), 0.0);
    let mut gradients = match primitive.clone() {
        Primitive::Map(function) => match *inputs {
            [x] => vec![unary(function, x, y, dy)],
            [a, b] => binary(function, a, b, y, dy).into_iter().flatten().map(Some).collect(),
            _ => vec![None, Some(select(x, dy, 0.0)), Some(select(x, 0.0, dy))],
        },
        Primitive::Attention { .. } | Primitive::Recurrence(_) => unreachable!("it is recorded after differentiation"),
        Primitive::Reshape(_) => vec![Some(reshaped(dy, &x.dims()))],
        Primitive::Transpose(order) => vec![Some(permuted(dy, &invert_order(&order)))],
        Primitive::Slice(axes) => vec![Some(slice(&axes, x, dy))],
        Primitive::Broadcast(_) => vec![Some(dy)],
        Primitive::Concat { axis } => concat(axis, inputs, dy),
        Primitive::Pad(axes) => vec![Some(pad(&axes, x, dy)), Some(filler(primitive, inputs, dy))],
        Primitive::DynamicSlice { axis, .. } => {
            vec![record(Primitive::DynamicUpdate { axis }, &[zeros(x), dy, inputs[1]])]
        }
        Primitive::DynamicUpdate { axis } => vec![
            record(Primitive::DynamicUpdate { axis }, &[dy, zeros(inputs[1]), inputs[2]]),
            record(Primitive::DynamicSlice { axis, size: inputs[1].dims()[axis] }, &[dy, inputs[2]]),
        ],
        Primitive::Gather { wrap } => vec![Some(Rows { indices: inputs[1], wrap }.add(zeros(x), dy))],
        Primitive::Scatter { wrap, reduction } => {
            let [table, updates] = scatter(Rows { indices: inputs[1], wrap }, reduction, x, inputs[2], y, dy);
            vec![Some(table), None, Some(updates)]
        }
        Primitive::Reduce { reduction, axes } => vec![Some(reduce(reduction, &axes, x, y, dy))],
        Primitive::Scan { scan: own, axis } => vec![Some(scan(own, axis, x, y, dy))],
        Primitive::Softmax { axis, log: false } => vec![Some(y * (dy - summed(dy * y, &[axis])))],
        Primitive::Softmax { axis, log: true } => vec![Some(dy - exp(y) * summed(dy, &[axis]))],
        Primitive::Normalize { epsilon, centre } => vec![Some(normalize(epsilon.get(), centre, x, y, dy))],
        Primitive::MatMul => matmul(x, inputs[1], dy).map(Some).into(),
        Primitive::Conv { window, groups } => vec![
            record(Primitive::ConvTranspose { window: window.clone(), groups, spatial: spatial(x) }, &[dy, inputs[1]]),
            record(Primitive::ConvWeights { window, groups }, &[x, dy]),
        ],
        Primitive::ConvTranspose { window, groups, .. } => vec![
            record(Primitive::Conv { window: window.clone(), groups }, &[dy, inputs[1]]),
            record(Primitive::ConvWeights { window, groups }, &[dy, x]),
        ],
        Primitive::ConvWeights { window, groups } => vec![
            record(Primitive::ConvTranspose { window: window.clone(), groups, spatial: spatial(x) }, &[inputs[1], dy]),
            record(Primitive::Conv { window, groups }, &[x, dy]),
        ],
        Primitive::Pool { window, reduction: Reduction::Sum } => vec![Some(sum_pool(window, x, dy))],
        Primitive::Pool { window, .. } => vec![record(Primitive::Unpool { window }, &[x, dy])],
        Primitive::Unpool { window } => vec![None, Some(unpool(window, x, dy))],
        Primitive::Unfold { window } => {
            vec![record(Primitive::Fold { window, spatial: spatial(x) }, &[dy]), Some(filler(primitive, inputs, dy))]
        }
        Primitive::Fold { window, .. } => vec![record(Primitive::Unfold { window }, &[dy, 0.0.into()])],
        Primitive::ArgReduce { .. } | Primitive::Sort { .. } | Primitive::RandomBits(_) | Primitive::Assert(_) => {
            Vec::new()
        }
    };
    gradients.resize(inputs.len(), None);
    gradients
}

fn unary(function: Function, x: Tensor, y: Tensor, dy: Tensor) -> Option<Tensor> {
    Some(match function {
        Function::Neg => -dy,
        Function::Abs => dy * sign(x),
        Function::Sqrt => dy / (y + y),
        Function::Exp => dy * y,
        Function::Expm1 => dy * exp(x),
        Function::Log => dy / x,
        Function::Log1p => dy / (x + 1.0),
        Function::Sin => dy * cos(x),
        Function::Cos => -dy * sin(x),
        Function::Tan => dy * (y * y + 1.0),
        Function::Asin => dy / sqrt((1.0 - x) * (x + 1.0)),
        Function::Acos => -dy / sqrt((1.0 - x) * (x + 1.0)),
        Function::Atan => dy / (x * x + 1.0),
        Function::Sinh => dy * cosh(x),
        Function::Cosh => dy * sinh(x),
        Function::Tanh => dy * (1.0 - y * y),
        Function::Asinh => dy / cosh(y),
        Function::Acosh => dy / sinh(y),
        Function::Atanh => dy / ((1.0 - x) * (x + 1.0)),
        Function::Erf => dy * (exp(-(x * x)) * FRAC_2_SQRT_PI),
        Function::Sigmoid => dy * (y * (1.0 - y)),
        Function::Cast(_) if has_gradient(x.data_type()) => converted(dy, gradient_info(x).data_type()),
        // The others are constant between their steps, or take no floats.
        _ => return None,
    })
}

fn binary(function: Function, a: Tensor, b: Tensor, y: Tensor, dy: Tensor) -> Option<[Tensor; 2]> {
    let unless = |loses: Tensor| select(loses, 0.0, select(equal(a, b), dy * 0.5, dy));
    Some(match function {
        Function::Add => [dy, dy],
        Function::Sub => [dy, -dy],
        Function::Mul => [dy * b, dy * a],
        Function::Div => {
            let share = dy / b;
            [share, -share * y]
        }
        Function::Rem => [dy, dy * round((y - a) / b)],
        Function::Pow => [
            select(equal(b, 0.0), 0.0, dy * b * map(Function::Pow, [a, b - 1.0])),
            select(equal(a, 0.0) & greater_equal(b, 0.0), 0.0, dy * y * log(a)),
        ],
        Function::Max => [unless(less(a, b)), unless(less(b, a))],
        Function::Min => [unless(less(b, a)), unless(less(a, b))],
        Function::Atan2 => {
            // Squares neither overflow nor vanish once the larger side is 1. At the origin the gradient is 0.
            let (a, b) = (widened(a), widened(b));
            let larger = detach(maximum(abs(a), abs(b)));
            let is_origin = equal(larger, 0.0);
            let scale = select(is_origin, 1.0, larger);
            let (a, b) = (a / scale, b / scale);
            let square = select(is_origin, 1.0, a * a + b * b);
            [b, -a].map(|side| dy * converted(side / square / scale, dy.data_type()))
        }
        _ => return None,
    })
}

fn slice(axes: &[SliceAxis], x: Tensor, dy: Tensor) -> Tensor {
    if dy.info().elements() == 0 {
        return filled(&gradient_info(x), 0.0);
    }
    let (shape, backwards) = (x.dims(), (0..axes.len()).filter(|&axis| axes[axis].step < 0).collect::<Dims>());
    padded(flipped(dy, &backwards), 0.0.into(), |axis| {
        let SliceAxis { start, length, step } = axes[axis];
        let span = (length - 1) * step.unsigned_abs();
        let before = if step < 0 { start - span } else { start };
        PadAxis { before, after: shape[axis] - before - span - 1, between: step.unsigned_abs().min(span.max(1)) - 1 }
    })
}

fn concat(axis: usize, parts: &[Tensor], dy: Tensor) -> Vec<Option<Tensor>> {
    let mut end = 0;
    let share = |part: &Tensor| {
        let length = part.dims()[axis];
        end += length;
        Some(sliced(dy, axis, end - length, length))
    };
    parts.iter().map(share).collect()
}

fn pad(axes: &[PadAxis], x: Tensor, dy: Tensor) -> Tensor {
    let shape = x.dims();
    strided_slice(dy, |axis, _| {
        Some(SliceAxis { start: axes[axis].before, length: shape[axis], step: axes[axis].between as isize + 1 })
    })
}

/// The gradient of the value that a primitive pads with.
fn filler(primitive: &Primitive, inputs: &[Tensor], dy: Tensor) -> Tensor {
    let nowhere = filled(&inputs[0].info().with_data_type(DataType::Bool), 0.0);
    let is_padding = trace::primitive(primitive.clone(), &[nowhere, true.into()]);
    reshaped(summed(select(is_padding, dy, 0.0), &resolve_axes(dy, None)), &inputs[1].dims())
}

/// The part of a table that a gather or a scatter names.
#[derive(Clone, Copy)]
struct Rows {
    indices: Tensor,
    wrap: bool,
}

impl Rows {
    fn read(self, table: Tensor) -> Tensor {
        trace::primitive(Primitive::Gather { wrap: self.wrap }, &[table, self.indices])
    }

    fn combine(self, reduction: Option<Reduction>, table: Tensor, updates: Tensor) -> Tensor {
        trace::primitive(Primitive::Scatter { wrap: self.wrap, reduction }, &[table, self.indices, updates])
    }

    fn add(self, table: Tensor, updates: Tensor) -> Tensor {
        self.combine(Some(Reduction::Sum), table, updates)
    }

    /// Whether each index is the last to name its element of a table of this many rows.
    fn is_last(self, rows: usize) -> Tensor {
        let info = self.indices.info().with_data_type(DataType::I64);
        let turns = broadcasted(iota(DataType::I64, info.shape()[1], 1), info.shape());
        equal(self.read(self.combine(None, filled(&info.with_length(1, rows), 0.0), turns)), turns)
    }
}

fn scatter(
    rows: Rows,
    reduction: Option<Reduction>,
    table: Tensor,
    updates: Tensor,
    y: Tensor,
    dy: Tensor,
) -> [Tensor; 2] {
    let counted = |holds: Tensor| converted(holds, DataType::I32);
    match reduction {
        None => [
            rows.combine(None, dy, filled(&updates.info(), 0.0)),
            select(rows.is_last(table.dims()[1]), rows.read(dy), 0.0),
        ],
        Some(Reduction::Sum) => [dy, rows.read(dy)],
        Some(Reduction::Product) => {
            let is_zero = equal(updates, 0.0);
            let of_others = |terms: Tensor| {
                rows.read(rows.add(filled(&table.info().with_data_type(terms.data_type()), 0.0), terms)) - terms
            };
            // Zeros can't be divided out, so they are kept apart. A lone one is summed, which keeps its own gradient.
            let (zeros, lone) = (of_others(counted(is_zero)), of_others(select(is_zero, updates, 0.0)));
            let factors = select(is_zero, 1.0, updates);
            let others = rows.read(rows.combine(reduction, dy * table, factors)) / factors;
            [
                rows.combine(reduction, dy, updates),
                others * select(equal(zeros, 0), 1.0, select(equal(zeros, 1), lone, 0.0)),
            ]
        }
        Some(Reduction::Max | Reduction::Min) => {
            let (stays, wins) = (attains(table, y), attains(updates, rows.read(y)));
            let share = dy / converted(rows.add(counted(stays), counted(wins)), dy.data_type());
            [select(stays, share, 0.0), select(wins, rows.read(share), 0.0)]
        }
    }
}

/// Whether each element is the extreme of its group, as a NaN always is.
fn attains(x: Tensor, extreme: Tensor) -> Tensor {
    equal(x, extreme) | isnan(x)
}

fn reduce(reduction: Reduction, axes: &[usize], x: Tensor, y: Tensor, dy: Tensor) -> Tensor {
    match reduction {
        Reduction::Sum => broadcasted(dy, &x.dims()),
        Reduction::Product => dy * product_of_others(x, axes),
        Reduction::Max | Reduction::Min => {
            let wins = attains(x, y);
            select(wins, in_full_precision(dy, |dy| dy / summed(converted(wins, dy.data_type()), axes)), 0.0)
        }
    }
}

/// For each element, the product of the others along some axes. Nothing is divided, so zeros do no harm.
fn product_of_others(x: Tensor, axes: &[usize]) -> Tensor {
    let order: Dims = axes.iter().copied().chain((0..x.rank()).filter(|axis| !axes.contains(axis))).collect();
    let in_front = permuted(x, &order);
    let lines = reshape_axes(in_front, 0, axes.len(), &[count(x, axes)]);
    let before = |reverse| scanned(lines, Scan { reduction: Reduction::Product, reverse, exclusive: true }, 0);
    let others = before(false) * before(true);
    permuted(reshaped(others, &in_front.dims()), &invert_order(&order))
}

fn scan(own @ Scan { reduction, reverse, exclusive }: Scan, axis: usize, x: Tensor, y: Tensor, dy: Tensor) -> Tensor {
    let (length, turned) = (x.dims()[axis], |x| flipped(x, &[axis]));
    match reduction {
        Reduction::Sum => scanned(dy, Scan { reverse: !reverse, ..own }, axis),
        _ if reverse => turned(scan(Scan { reverse: false, ..own }, axis, turned(x), turned(y), turned(dy))),
        _ if exclusive => scan(reduction.into(), axis, x, scanned(x, reduction, axis), shifted(dy, axis, -1, 0.0)),
        Reduction::Product => {
            // Solves `later[i] = dy[i] + x[i + 1] * later[i + 1]` by doubling the distance that each term has come.
            let (mut later, mut factor) = (dy, shifted(x, axis, -1, 0.0));
            for distance in (0..length.next_power_of_two().ilog2()).map(|round| -1 << round) {
                later += factor * shifted(later, axis, distance, 0.0);
                factor *= shifted(factor, axis, distance, 0.0);
            }
            shifted(y, axis, 1, 1.0) * later
        }
        Reduction::Max | Reduction::Min => {
            let records = select(attains(x, y), iota(DataType::I64, length, x.rank() - axis - 1), 0);
            let positions = scanned(records, Reduction::Max, axis);
            scatter_elements(filled(&x.info(), 0.0), positions, dy, axis, Some(Reduction::Sum))
        }
    }
}

fn normalize(epsilon: f64, centre: bool, x: Tensor, y: Tensor, dy: Tensor) -> Tensor {
    let last = [x.rank() - 1];
    let centred = |x: Tensor| if centre { x - averaged(x, &last) } else { x };
    let (deviation, y) = (centred(widened(x)), widened(y));
    let scale = 1.0 / sqrt(averaged(deviation * deviation, &last) + epsilon);
    in_full_precision(dy, |dy| (centred(dy) - y * averaged(dy * y, &last)) * scale)
}

fn matmul(a: Tensor, b: Tensor, dy: Tensor) -> [Tensor; 2] {
    let product = |left, right| trace::primitive(Primitive::MatMul, &[left, right]);
    let transposed = |x: Tensor| swapped(x, x.rank() - 2, x.rank() - 1);
    let is_one_matrix = b.dims().iter().rev().skip(2).all(|&length| length == 1);
    // One product over all the rows of a batch spares a gradient for each member, and their sum.
    let rows = |x: Tensor| {
        let leading = x.rank() - 1;
        if is_one_matrix { reshape_axes(x, 0, leading, &[x.dims()[..leading].iter().product()]) } else { x }
    };
    let for_b = product(transposed(rows(a)), rows(dy));
    [product(dy, transposed(b)), if is_one_matrix { reshaped(for_b, &b.dims()) } else { for_b }]
}

/// `x` with an axis for a window's taps, as `Unfold` has.
fn per_tap(x: Tensor) -> Tensor {
    reshape_axes(x, 2, 0, &[1])
}

fn taps(window: &Window) -> usize {
    window.iter().map(|axis| axis.size).product()
}

fn sum_pool(window: Window, x: Tensor, dy: Tensor) -> Tensor {
    let shares = broadcasted(per_tap(dy), per_tap(dy).info().with_length(2, taps(&window)).shape());
    trace::primitive(Primitive::Fold { window, spatial: spatial(x) }, &[shares])
}

/// The element of `dy` at each window's first maximum of `x`.
fn unpool(window: Window, x: Tensor, dy: Tensor) -> Tensor {
    let unfolded =
        |x, padding: f64| trace::primitive(Primitive::Unfold { window: window.clone() }, &[x, padding.into()]);
    let argmax = Primitive::ArgReduce { largest: true, axis: 2, last: false };
    let first = trace::primitive(argmax, &[unfolded(x, f64::NEG_INFINITY)]);
    squeezed(gather_elements(unfolded(dy, 0.0), first, 2, false), &[2])
}

fn spatial(x: Tensor) -> Dims {
    x.dims()[2..].into()
}
