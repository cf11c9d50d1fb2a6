//! Products of floats by dequantised weights, which read the weights at their own width.

use popart_kernels::matmul::quantized::{BlockSpec, Zeros};
use popart_kernels::{Axis, Layout};

use crate::fusion::{Candidate, Dequantized, FusionGraph, View, is_ordinary_zero};
use crate::primitives::{Function, Primitive};
use crate::program::Operation;
use crate::types::{DataType, TensorInfo};

/// A product of which one operand is a dequantised matrix.
pub fn product(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (Primitive::MatMul, [left, right]) = (primitive, operands) else { return None };
    let is_quantized = |view: &View| Dequantized::source(graph, view).is_some();
    let sides = Some([left, right].map(is_quantized)).filter(|it| it.contains(&true) && graph.is_gemm(operands))?;
    let result = by_blocks(graph, left, right).or_else(|| {
        let result = by_blocks(graph, &right.matrix_transposed(), &left.matrix_transposed())?;
        Some(result.matrix_transposed())
    });
    if let Some(result) = result {
        let result = graph.cast(&result, info.data_type());
        return Some(graph.reshaped(&result, info.shape()));
    }
    // The blocks lie across the product, as they do in a backward pass. Keeping the floats would undo the saving.
    let [left, right] =
        [0, 1].map(|it| if sides[it] { graph.dequantized_again(&operands[it]) } else { operands[it].clone() });
    Some(graph.gemm(&left, &right, info.data_type()))
}

/// `f32`s as halves, if they were cast from a type that a half holds.
fn narrowed(graph: &mut FusionGraph<'_>, floats: &View) -> View {
    match graph.through(Function::Cast(DataType::F32), floats) {
        Some([halves]) if graph.data_type(&halves).is_half() => halves,
        Some([codes]) if graph.data_type(&codes).is_code() => graph.cast(floats, DataType::BF16),
        _ => floats.clone(),
    }
}

/// The `f32` product, if `right` is one matrix whose scales are shared along its depth.
fn by_blocks(graph: &mut FusionGraph<'_>, left: &View, right: &View) -> Option<View> {
    let (batch, &[down, across]) = right.layout.axes.split_last_chunk()?;
    let node = Dequantized::source(graph, right)?.node;
    batch.iter().all(|axis| axis.length == 1).then_some(())?;
    // A block is the axis of the dequantised tensor that the depth starts along.
    let own_axes = Layout::contiguous(graph[node].info.shape()).axes;
    let size = own_axes.iter().find(|axis| axis.stride == down.stride && axis.length > 1)?.length;
    let (depth, columns) = (down.length, across.length);
    let (blocks, block_size) =
        (depth.div_ceil(size), if size.is_multiple_of(8) || size < depth { size } else { depth });
    (block_size.is_multiple_of(8) || blocks == 1).then_some(())?;
    let block = Axis { length: block_size, ..down };
    let axes = [Axis { length: blocks, stride: down.stride * block_size as isize }, block, across];
    let matrix = View { node, layout: Layout { offset: right.layout.offset, axes: axes[..].into() } };
    let weights = Dequantized::of(graph, &matrix)?;
    let per_block = |view: &View| (view.layout.axes[1].stride == 0).then(|| view.transposed(&[0, 2]));

    let (code, codes) = weights.stored(graph);
    let codes = View { node: codes.node, layout: codes.layout.reshaped(&[1, blocks * block_size, columns])? };
    let scales = per_block(weights.scale.as_ref()?)?;
    let scales = narrowed(graph, &scales);
    let shared = weights.zero.as_ref().map_or(Some(0.0), |zero| graph.number(zero));
    let shared = shared.filter(|zero| is_ordinary_zero(*zero)).map(|zero| Zeros::Shared(zero as i32));
    let zeros = match shared {
        Some(_) => None,
        None => Some(narrowed(graph, &per_block(weights.zero.as_ref()?)?)),
    };

    let spec = BlockSpec {
        rows: left.layout.count() / depth,
        depth,
        columns,
        block_size,
        code,
        scale_type: graph.data_type(&scales),
        zeros: shared.or(zeros.as_ref().map(|it| Zeros::PerBlock(graph.data_type(it))))?,
        quantizes_left: graph[node].origin.marks.allows_int8 && !graph.origin.marks.backward,
    };
    let info = TensorInfo::new(DataType::F32, graph.info(left).with_length(left.rank() - 1, columns).shape());
    let left = graph.cast(left, DataType::F32);
    let per_block: Vec<_> = [scales].iter().chain(&zeros).map(|view| graph.forwards(view)).collect();
    let operands = [graph.contiguous(&left), codes].into_iter().chain(per_block);
    Some(graph.add(Operation::BlockMatMul(spec), operands, info))
}
