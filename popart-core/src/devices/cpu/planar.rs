//! Convolution and pooling of NCHW images as they lie.

use popart_kernels::conv::nhwc::MIN_CHANNELS;
use popart_kernels::conv::{ConvSpec, Planar};

use super::channels_last::{geometry, is_modest};
use crate::fusion::{Candidate, FusionGraph, View};
use crate::primitives::Primitive;
use crate::program::Operation;
use crate::types::DataType;

/// With fewer positions than this in a plane, vectors along the channels repay the transposes.
const MIN_POSITIONS: usize = 196;
/// So they do with this many channels and filters, where Winograd's algorithm applies.
const WINOGRAD_CHANNELS: usize = 32;

/// A window over planar images that have too few channels to fill a vector, or whose layout no later op wants changed.
pub fn planar(graph: &mut FusionGraph<'_>, candidate @ (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let reduction = match primitive {
        Primitive::Conv { .. } => None,
        Primitive::Pool { reduction, .. } => Some(*reduction),
        _ => return None,
    };
    let (spec, data_type) = (ConvSpec { data_type: DataType::F32, ..geometry(graph, candidate)? }, info.data_type());
    let is_planar = operands[0].memory_order().is_some_and(|order| order.is_sorted());
    let has_kernel = (data_type == DataType::F32 || data_type.is_half()) && spec.window.len() <= 3 && is_modest(&spec);
    if !(is_planar && has_kernel && info.elements() > 0 && operands[0].layout.count() > 0) {
        return None;
    }
    let (is_narrow, overhead) = (spec.channels.max(spec.filters) < 2 * MIN_CHANNELS, Planar::copying_overhead(&spec));
    let is_bf16 = data_type == DataType::BF16 || graph.options.bf16_products;
    let (width, positions) =
        (spec.channels.min(spec.filters) / spec.groups, info.shape()[2..].iter().rev().take(2).product::<usize>());
    let has_quicker_products = width >= WINOGRAD_CHANNELS && (suits_winograd(&spec) || is_bf16);
    let stays = !graph.layout_matters && !has_quicker_products && positions >= MIN_POSITIONS && overhead < 2.0;
    if !(stays || (is_narrow && overhead < 8.0)) {
        return None;
    }
    let operands = Vec::from_iter(operands.iter().map(|operand| {
        let wide = graph.cast(operand, DataType::F32);
        graph.contiguous(&wide)
    }));
    let result = graph.add(Operation::Planar(reduction, spec), operands, info.with_data_type(DataType::F32));
    Some(graph.cast(&result, data_type))
}

fn suits_winograd(spec: &ConvSpec) -> bool {
    let is_dense = spec.groups == 1 && spec.window.iter().all(|axis| axis.stride == 1 && axis.size >= 3);
    is_dense
        && (spec.window.len() == 1
            || (spec.window.len() == 2 && spec.window.iter().all(|axis| axis.size * axis.dilation == 3)))
}
