//! The CPU's passes over a whole fusion graph.

use popart_kernels::Isa;
use popart_kernels::conv::nhwc::{Algorithm, Conv};
use popart_kernels::matmul::PackRight;
use popart_kernels::recurrence::RecurrenceSpec;

use crate::fusion::{FusionGraph, Op};
use crate::passes::BuiltIn;
use crate::primitives::Primitive;
use crate::program::Operation;
use crate::types::{DataType, TensorInfo};

/// Has each convolution use Winograd's algorithm where that is expected to be quicker.
pub fn winograd(graph: &mut FusionGraph<'_>, isa: Isa) {
    for operation in graph.operations_mut() {
        if let Operation::Conv { spec, algorithm, bf16_products } = operation {
            *algorithm = Algorithm::best(spec, *bf16_products, isa);
        }
    }
}

/// Packs the weights of convolutions and recurrences, whose kernels need that, and those of GEMMs, which otherwise pack as they go.
pub fn pack(graph: &mut FusionGraph<'_>, isa: Isa) {
    let bytes = |count: usize| TensorInfo::new(DataType::U8, [count]);
    graph.edit_nodes(|graph, node| match (&mut node.op, &mut node.operands[..]) {
        (Op::Compute(Operation::Conv { spec, algorithm, bf16_products }), [_, filters]) => {
            // Packing reads any view, so it needs no copy, and can then stand in for the weights themselves.
            let copy = graph.producer(filters).filter(|it| matches!(it.primitive(), Some(Primitive::Reshape(_))));
            let source = copy.map_or(&*filters, |copy| &copy.operands[0]).clone();
            let conv = Conv::new(spec, *algorithm, *bf16_products, isa, 1);
            *filters = match conv.packing(&source.layout, graph[source.node].info.elements()) {
                Some(packing) => {
                    let info = bytes(packing.bytes());
                    graph.add(Operation::PackFilters(packing), [source], info)
                }
                None => graph.contiguous(filters),
            };
        }
        (Op::Compute(Operation::MatMul { bf16_products, packed }), [left, right])
            if graph.is_on(BuiltIn::PackWeights) && graph.is_weight_matrix(right) =>
        {
            let spec =
                graph.strided(left).times(packed.insert(graph.strided(right)), node.info.data_type(), *bf16_products);
            let packing = PackRight::new(&spec, isa);
            let is_lossless = right.layout.offset == 0 && packing.is_lossless(graph[right.node].info.bytes());
            // Without the axes that it is broadcast along, the packing is the same for every batch size.
            let (mut weights, batch) = (right.clone(), right.rank() - 2);
            let axes = right.layout.axes.iter().enumerate();
            let kept = axes.filter(|&(index, axis)| index >= batch || (axis.length > 1 && axis.stride != 0));
            weights.layout.axes = kept.map(|(_, &axis)| axis).collect();
            let info = bytes(packing.bytes());
            *right = graph.add(Operation::PackMatrix { packing, is_lossless }, [weights], info);
        }
        (Op::Compute(Operation::Primitive(Primitive::Recurrence(layer))), [_, weights, ..]) => {
            let &[_, time, batch, directions, hidden] = node.info.shape() else {
                unreachable!("states have five axes")
            };
            let spec = RecurrenceSpec { layer: *layer, time, batch, directions, hidden };
            let packing = spec.packing(isa);
            let info = bytes(packing.bytes());
            *weights = graph.add(Operation::PackMatrix { packing, is_lossless: true }, [weights.clone()], info);
            node.op = Op::Compute(Operation::Recurrence(spec));
        }
        _ => {}
    });
}
