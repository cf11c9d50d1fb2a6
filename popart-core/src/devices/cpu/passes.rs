//! The CPU's passes over a whole fusion graph.

use popart_kernels::Isa;
use popart_kernels::conv::nhwc::{Algorithm, Conv, IntegerDepthwise};
use popart_kernels::matmul::PackRight;
use popart_kernels::matmul::quantized::{CodeType, PackCodes};
use popart_kernels::recurrence::RecurrenceSpec;
use rustc_hash::FxHashMap;

use crate::fusion::{FusionGraph, Op, View, before_widening, code_type};
use crate::passes::BuiltIn;
use crate::primitives::Primitive;
use crate::program::{Operation, Packing};
use crate::types::{DataType, TensorInfo};

/// Has each convolution use Winograd's algorithm where that is expected to be quicker.
pub fn winograd(graph: &mut FusionGraph<'_>, isa: Isa) {
    for operation in graph.operations_mut() {
        if let Operation::Conv { spec, algorithm, bf16_products } = operation {
            *algorithm = Algorithm::best(spec, *bf16_products, isa);
        }
    }
}

/// Packs the weights of the kernels that need that, and those of GEMMs, which otherwise pack as they go.
pub fn pack(graph: &mut FusionGraph<'_>, isa: Isa) {
    graph.edit_nodes(|graph, node| match (&mut node.op, &mut node.operands[..]) {
        (Op::Compute(Operation::Conv { spec, algorithm, bf16_products }), [_, filters]) => {
            // Packing reads any view, so it needs no copy, and can then stand in for the weights themselves.
            let copy = graph.producer(filters).filter(|it| matches!(it.primitive(), Some(Primitive::Reshape(_))));
            let source = copy.map_or(&*filters, |copy| &copy.operands[0]).clone();
            let source = before_widening(graph, &source).unwrap_or(source);
            let conv = Conv::new(spec, *algorithm, *bf16_products, isa, 1);
            *filters = match conv.packing(graph.data_type(&source), &source.layout, graph[source.node].info.elements())
            {
                Some(packing) => {
                    let info = TensorInfo::new(DataType::U8, [packing.bytes()]);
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
            *right = pack_floats(graph, right, PackRight::new(&spec, isa));
        }
        (Op::Compute(Operation::IntegerConv { spec, packed, .. }), [_, filters, ..])
            if graph.is_on(BuiltIn::PackWeights) && graph.is_fixed(filters) && !IntegerDepthwise::suits(spec) =>
        {
            let code = code_type(packed.insert(graph.strided(filters)).data_type).expect("the filters are bytes");
            *filters = pack_codes(graph, filters, code, isa);
        }
        (Op::Compute(Operation::BlockMatMul(spec)), [_, codes, per_block @ ..]) => {
            *codes = pack_codes(graph, codes, spec.code, isa);
            for matrix in per_block {
                *matrix = pack_floats(graph, matrix, spec.packing(graph.strided(matrix).matrices(), isa));
            }
        }
        (Op::Compute(Operation::Primitive(Primitive::Recurrence(layer))), [x, weights, _, first, ..]) => {
            let spec =
                RecurrenceSpec::of(*layer, &x.layout.shape(), &first.layout.shape()).expect("the primitive is sound");
            *weights = add_packing(graph, weights.clone(), Packing::Floats(spec.packing(isa)), true);
            node.op = Op::Compute(Operation::Recurrence(spec));
        }
        _ => {}
    });
}

fn pack_floats(graph: &mut FusionGraph<'_>, right: &View, packing: PackRight) -> View {
    let is_lossless = right.layout.offset == 0 && packing.is_lossless(graph[right.node].info.bytes());
    // Without the axes that it is broadcast along, the packing is the same for every batch size.
    let (mut weights, batch) = (right.clone(), right.rank() - 2);
    let axes = right.layout.axes.iter().enumerate();
    let kept = axes.filter(|&(index, axis)| index >= batch || (axis.length > 1 && axis.stride != 0));
    weights.layout.axes = kept.map(|(_, &axis)| axis).collect();
    add_packing(graph, weights, Packing::Floats(packing), is_lossless)
}

fn pack_codes(graph: &mut FusionGraph<'_>, codes: &View, code: CodeType, isa: Isa) -> View {
    let packing = PackCodes::new(code, &codes.layout, isa);
    let is_lossless = packing.is_lossless(graph[codes.node].info.bytes());
    add_packing(graph, graph.whole(codes), Packing::Codes(packing), is_lossless)
}

fn add_packing(graph: &mut FusionGraph<'_>, source: View, packing: Packing, is_lossless: bool) -> View {
    let info = TensorInfo::new(DataType::U8, [packing.bytes()]);
    graph.add(Operation::PackMatrix { packing, is_lossless }, [source], info)
}

/// Has the look-ups in a table that is also packed, as a tied embedding is, read that packing. The table is then held once.
///
/// A table of narrow integers is packed for them anyway, since it would otherwise take a byte for each.
pub fn gather_from_packings(graph: &mut FusionGraph<'_>, isa: Isa) {
    let weights = |graph: &FusionGraph<'_>, view: &View| match graph[view.node].op {
        Op::Given(buffer) if graph.is_fixed(view) => Some(buffer),
        _ => None,
    };
    let packed = graph.nodes().iter().filter_map(|node| match (&node.op, &node.operands[..]) {
        (Op::Compute(Operation::PackMatrix { packing, is_lossless: true }), [source]) => {
            Some((weights(graph, source)?, (packing.clone(), source.layout.clone())))
        }
        _ => None,
    });
    let packings: FxHashMap<_, _> = packed.collect();
    graph.edit_nodes(|graph, node| {
        if let (Some(&Primitive::Gather { wrap }), [table, indices]) = (node.primitive(), &node.operands[..])
            && let (&[1, rows, row], [1, _, 1]) = (&table.layout.shape()[..], &indices.layout.shape()[..])
            && let Some(buffer) = weights(graph, table)
            && let Some((packing, layout)) = &packings.get(&buffer).cloned().or_else(|| {
                let code = code_type(graph.data_type(table)).filter(|code| code.bits < 8 && rows * row > 0)?;
                let packing = PackCodes::new(code, &table.layout.transposed(&[0, 2, 1]), isa);
                Some((Packing::Codes(packing), graph.whole(table).layout))
            })
            && packing.has_rows_of(row * graph.data_type(table).size())
        {
            node.op = Op::Compute(Operation::GatherPacked { packing: packing.clone(), table: graph.info(table), wrap });
            // The session finds that the two packings are one.
            node.operands[0] =
                add_packing(graph, View { node: table.node, layout: layout.clone() }, packing.clone(), true);
        }
    });
}
