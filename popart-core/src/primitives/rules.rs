//! The type and shape of each primitive's result. Kernels rely on what is checked here.

use popart_kernels::recurrence::{Layer, Pass, RecurrenceSpec};

use super::{Primitive, Reduction, SliceAxis, Window};
use crate::types::{DataType, Dims, Result, TensorInfo, bail};

/// The shape that all of `shapes` broadcast to, if there is one.
pub fn broadcast_shapes<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Option<Dims> {
    let mut result = Dims::new();
    for shape in shapes {
        result.insert_many(0, std::iter::repeat_n(1, shape.len().saturating_sub(result.len())));
        for (to, &length) in result.iter_mut().rev().zip(shape.iter().rev()) {
            match (*to, length) {
                (1, _) => *to = length,
                (known, _) if length == known || length == 1 => {}
                _ => return None,
            }
        }
    }
    Some(result)
}

impl Primitive {
    /// The result's type and shape, or why these operands don't suit.
    pub fn infer(&self, operands: &[TensorInfo]) -> Result<TensorInfo> {
        let Some(result) = self.result(operands) else { bail!("{self:?} can't take {operands:?}") };
        result.check()?;
        Ok(result)
    }

    fn result(&self, operands: &[TensorInfo]) -> Option<TensorInfo> {
        let x = operands.first()?;
        let (shape, data_type) = (x.shape(), x.data_type());
        let has = |axis: &usize| *axis < x.rank();
        let is_ordered = data_type.is_number() || data_type == DataType::Bool;
        let folds = |reduction: &Reduction| match reduction {
            Reduction::Sum | Reduction::Product => data_type.is_number(),
            Reduction::Max | Reduction::Min => is_ordered,
        };
        let is_like = |other: &TensorInfo| other.data_type() == data_type;
        let is_position = |start: &TensorInfo| start.data_type().is_integer() && start.elements() == 1;
        let differs_only =
            |other: &TensorInfo, axis: usize| other.rank() == x.rank() && other.with_length(axis, shape[axis]) == *x;
        Some(match (self, &operands[1..]) {
            (Self::Map(function), _) => {
                let types: smallvec::SmallVec<[_; 3]> = operands.iter().map(TensorInfo::data_type).collect();
                TensorInfo::new(function.result(&types)?, broadcast_shapes(operands.iter().map(TensorInfo::shape))?)
            }
            (Self::Reshape(to), []) => Some(x.with_shape(to)).filter(|result| result.elements() == x.elements())?,
            (Self::Transpose(order), []) if order.len() == x.rank() && (0..x.rank()).all(|a| order.contains(&a)) => {
                x.with_shape(order.iter().map(|&axis| shape[axis]).collect::<Dims>())
            }
            (Self::Slice(axes), []) if axes.len() == x.rank() && axes.iter().zip(shape).all(slice_fits) => {
                x.with_shape(axes.iter().map(|axis| axis.length).collect::<Dims>())
            }
            (Self::Broadcast(to), []) if broadcast_shapes([shape, to])? == *to => x.with_shape(to),
            (Self::Concat { axis }, rest) if has(axis) && rest.iter().all(|other| differs_only(other, *axis)) => x
                .with_length(
                    *axis,
                    operands.iter().try_fold(0usize, |sum, part| sum.checked_add(part.shape()[*axis]))?,
                ),
            (Self::Pad(axes), [value]) if axes.len() == x.rank() && is_like(value) && value.elements() == 1 => {
                let padded = axes.iter().zip(shape).map(|(pad, &length)| {
                    let between = pad.between.saturating_mul(length.saturating_sub(1));
                    [pad.before, pad.after, between].into_iter().fold(length, usize::saturating_add)
                });
                x.with_shape(padded.collect::<Dims>())
            }
            (Self::DynamicSlice { axis, size }, [start])
                if has(axis) && *size <= shape[*axis] && is_position(start) =>
            {
                x.with_length(*axis, *size)
            }
            (Self::DynamicUpdate { axis }, [update, start]) if has(axis) && differs_only(update, *axis) => {
                (update.shape()[*axis] <= shape[*axis] && is_position(start)).then(|| x.clone())?
            }
            (Self::Gather { .. }, [indices]) => gathered(x, indices)?,
            (Self::Scatter { reduction, .. }, [indices, updates]) if reduction.iter().all(folds) => {
                (gathered(x, indices)? == *updates).then(|| x.clone())?
            }
            (Self::Reduce { reduction, axes }, []) if folds(reduction) && axes.iter().all(has) => {
                let rises = axes.is_sorted_by(|a, b| a < b);
                rises.then(|| axes.iter().fold(x.clone(), |result, &axis| result.with_length(axis, 1)))?
            }
            (Self::ArgReduce { axis, .. }, []) if is_ordered && has(axis) && shape[*axis] > 0 => {
                x.with_length(*axis, 1).with_data_type(DataType::I64)
            }
            (Self::Scan { scan, axis }, []) if folds(&scan.reduction) && has(axis) => x.clone(),
            (Self::Sort { axis, count, .. }, []) if is_ordered && has(axis) && *count <= Some(shape[*axis]) => {
                x.with_data_type(DataType::I64).with_length(*axis, count.unwrap_or(shape[*axis]))
            }
            (Self::Softmax { axis, .. }, []) if data_type.is_float() && has(axis) => x.clone(),
            (Self::Normalize { .. }, []) if data_type.is_float() && has(&0) => x.clone(),
            (Self::MatMul, [right]) if data_type.is_number() && is_like(right) => {
                let ((left_batch, [rows, depth]), (right_batch, [inner, columns])) =
                    (shape.split_last_chunk()?, right.shape().split_last_chunk()?);
                let batch = broadcast_shapes([left_batch, right_batch]).filter(|_| depth == inner)?;
                x.with_shape([&batch[..], &[*rows, *columns]].concat())
            }
            (Self::Attention { causal, masked, window, .. }, [key, value, rest @ ..])
                if *causal || window.is_none() =>
            {
                attended(x, key, value, rest, [*masked, *causal])?
            }
            (Self::Recurrence(layer), rest) => recurred(*layer, x, rest)?,
            (Self::Conv { window, groups }, [weights]) => convolved(x, weights, window, *groups)?,
            (Self::ConvTranspose { window, groups, spatial }, [weights]) => {
                let channels = weights.shape().get(1)?.checked_mul(*groups)?;
                let input = x.with_shape([&[*shape.first()?, channels], &spatial[..]].concat());
                (convolved(&input, weights, window, *groups)? == *x).then_some(input)?
            }
            (Self::ConvWeights { window, groups }, [y]) => {
                let leading = [*y.shape().get(1)?, shape.get(1)?.checked_div(*groups)?];
                let weights =
                    x.with_shape(leading.into_iter().chain(window.iter().map(|axis| axis.size)).collect::<Dims>());
                (convolved(x, &weights, window, *groups)? == *y).then_some(weights)?
            }
            (Self::Pool { window, reduction: Reduction::Sum | Reduction::Max }, []) if data_type.is_number() => {
                x.with_shape(slide(shape, window)?)
            }
            (Self::Unpool { window }, [y]) if data_type.is_float() => {
                (x.with_shape(slide(shape, window)?) == *y).then(|| x.clone())?
            }
            (Self::Unfold { window }, [padding]) if is_like(padding) && padding.elements() == 1 => unfolded(x, window)?,
            (Self::Fold { window, spatial }, []) if data_type.is_number() => {
                let input = x.with_shape([shape.get(..2)?, spatial].concat());
                (unfolded(&input, window)? == *x).then_some(input)?
            }
            (Self::Assert(_), []) if data_type == DataType::Bool => x.clone(),
            (Self::RandomBits(to), []) if data_type == DataType::U64 && shape == [2] => {
                TensorInfo::new(DataType::U32, to)
            }
            _ => return None,
        })
    }
}

fn slice_fits((slice, &length): (&SliceAxis, &usize)) -> bool {
    let last = slice.start as i128 + (slice.length as i128 - 1) * slice.step as i128;
    slice.step != 0 && (slice.length == 0 || (slice.start < length && (0..length as i128).contains(&last)))
}

fn gathered(table: &TensorInfo, indices: &TensorInfo) -> Option<TensorInfo> {
    let (&[batch, _, inner], &[index_batch, count, index_inner]) = (table.shape(), indices.shape()) else {
        return None;
    };
    let fits = [1, batch].contains(&index_batch) && [1, inner].contains(&index_inner);
    (fits && indices.data_type().is_integer()).then(|| table.with_length(1, count))
}

fn attended(
    query: &TensorInfo,
    key: &TensorInfo,
    value: &TensorInfo,
    rest: &[TensorInfo],
    [masked, causal]: [bool; 2],
) -> Option<TensorInfo> {
    use DataType::*;
    let (batch, &[queries, depth]) = query.shape().split_last_chunk()?;
    let (_, &[keys, width]) = value.shape().split_last_chunk()?;
    let fills = |operand: &TensorInfo, matrix: [usize; 2]| {
        let shape = [batch, &matrix].concat();
        broadcast_shapes([operand.shape(), &shape]).is_some_and(|both| *both == *shape)
    };
    let (mask, offset) = rest.split_at_checked(masked.into())?;
    let fits = [query, key, value].iter().all(|it| matches!(it.data_type(), F32 | F16 | BF16))
        && key.shape().ends_with(&[keys, depth])
        && fills(key, [keys, depth])
        && fills(value, [keys, width])
        && mask.iter().all(|mask| matches!(mask.data_type(), F32 | Bool) && fills(mask, [queries, keys]))
        && offset.len() <= causal.into()
        && offset.iter().all(|offset| offset.data_type() == I64 && fills(offset, [1, 1]));
    fits.then(|| TensorInfo::new(F32, [batch, &[queries, width]].concat()))
}

fn recurred(layer: Layer, x: &TensorInfo, rest: &[TensorInfo]) -> Option<TensorInfo> {
    let (spec, floats) =
        (RecurrenceSpec::of(layer, x.shape(), rest.get(2)?.shape())?, |shape| TensorInfo::new(DataType::F32, shape));
    let lengths = TensorInfo::new(DataType::I64, [spec.batch]);
    let expected = Vec::from_iter(spec.operand_shapes().into_iter().map(floats).chain([lengths]));
    let fits = *x == expected[0] && x.elements() > 0 && (layer.pass == Pass::Forward || layer.cell.is_trainable());
    (fits && expected[1..].starts_with(rest)).then(|| floats(spec.result_shape().into()))
}

/// `[batch, channels, positions…]` for `[batch, channels, spatial…]`.
fn slide(shape: &[usize], window: &Window) -> Option<Dims> {
    let (leading, spatial) = shape.split_at_checked(2)?;
    let is_sound = window.iter().all(|axis| axis.size.min(axis.stride).min(axis.dilation) > 0);
    let positions = window.iter().zip(spatial).map(|(axis, &length)| axis.positions(length));
    (is_sound && !window.is_empty() && spatial.len() == window.len())
        .then(|| leading.iter().copied().chain(positions).collect())
}

fn convolved(x: &TensorInfo, weights: &TensorInfo, window: &Window, groups: usize) -> Option<TensorInfo> {
    let (result, (&[filters, depth], taps)) = (slide(x.shape(), window)?, weights.shape().split_first_chunk()?);
    let fits = filters.checked_rem(groups)? == 0
        && depth.checked_mul(groups)? == result[1]
        && taps.iter().copied().eq(window.iter().map(|axis| axis.size));
    let has_arithmetic = x.data_type().is_number() && weights.data_type() == x.data_type();
    (fits && has_arithmetic).then(|| x.with_shape(result).with_length(1, filters))
}

fn unfolded(x: &TensorInfo, window: &Window) -> Option<TensorInfo> {
    let mut shape = slide(x.shape(), window)?;
    shape.insert(2, window.iter().try_fold(1usize, |taps, axis| taps.checked_mul(axis.size))?);
    Some(x.with_shape(shape))
}
