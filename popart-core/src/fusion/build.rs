//! Adding primitives to a graph.
//!
//! Views make no node. What doesn't depend on the order of its axes is computed in the order in which its operands lie,
//! and gives a transposed view, so a transpose is put off until it cancels or a kernel absorbs it.

use popart_kernels::Layout;
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{FusionGraph, FusionOptions, Op, View};
use crate::ir::{Kind, TensorId};
use crate::lowering::BasicBlock;
use crate::ops::basis::invert_order;
use crate::passes::BuiltIn;
use crate::primitives::{Function, Primitive, broadcast_shapes};
use crate::program::{Operation, Storage};
use crate::types::{DataType, Dims, Element, TensorData, TensorInfo};

/// The least elements for which a map's transposed operand is worth a copy of its own, which goes in cache-sized blocks.
const TRANSPOSED_ELEMENTS: usize = 1 << 10;

impl<'a> FusionGraph<'a> {
    /// The graph of a basic block, with the rewrites applied.
    pub fn new(block: &BasicBlock<'_>, options: &'a FusionOptions) -> Self {
        let mut uses = FxHashMap::<TensorId, usize>::default();
        block.nodes.iter().flat_map(|node| &node.inputs).for_each(|&input| *uses.entry(input).or_default() += 1);

        let (mut graph, mut views) = (Self::empty(options), FxHashMap::<TensorId, View>::default());
        let is_rearranged = rearranged(block);
        for node in block.nodes {
            let (Kind::Primitive(primitive), tensor) = (&node.kind, node.outputs[0]) else { continue };
            (graph.origin, graph.layout_matters) = (node.origin.clone(), is_rearranged.contains(&tensor));
            let operand = |&input: &TensorId| views.entry(input).or_insert_with(|| graph.given(block, input)).clone();
            let operands: Vec<_> = node.inputs.iter().map(operand).collect();
            let mut view = graph.push(primitive, &operands, block.graph.info(tensor));
            if !graph.is_on(BuiltIn::StridedViews) {
                view = graph.contiguous(&view);
            }
            // A rewrite must not replace what something else still needs.
            let is_needed = block.is_needed_later(tensor);
            let uses = uses.get(&tensor).unwrap_or(&0) + usize::from(is_needed);
            graph.nodes[view.node.0].extra_uses += uses.saturating_sub(1);
            if is_needed {
                let result = graph.contiguous(&view).node;
                graph.results.push((tensor, result));
            }
            views.insert(tensor, view);
        }
        graph
    }

    fn given(&mut self, block: &BasicBlock<'_>, tensor: TensorId) -> View {
        let buffer = block.value(tensor).expect("what a block reads from outside is bound").buffer;
        let op = match &block.program[buffer].storage {
            Storage::Constant(data) => Op::Constant(data.clone(), Some(buffer)),
            _ => Op::Given(buffer),
        };
        self.leaf(op, block.graph.info(tensor).clone(), block.is_fixed(buffer))
    }

    /// Adds a primitive whose result is of type `info`, or what a rewrite has in its place.
    pub fn push(&mut self, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> View {
        use Primitive::*;
        match primitive {
            Map(_) => {
                let operands: Vec<_> = operands.iter().map(|operand| operand.broadcast(info.shape())).collect();
                self.push_in_memory_order(primitive, &operands, info)
            }
            Reduce { .. } | Concat { .. } | Pad(_) => self.push_in_memory_order(primitive, operands, info),
            _ if let Some(view) = self.rewrite(primitive, operands, info) => view,
            _ if let Some(layout) = primitive.view(&operands[0].layout) => View { node: operands[0].node, layout },
            Reshape(shape) => View { node: self.contiguous(&operands[0]).node, layout: Layout::contiguous(shape) },
            MatMul if self.is_gemm(operands) => self.gemm(&operands[0], &operands[1], info.data_type()),
            _ => self.plain(primitive, operands),
        }
    }

    /// Adds a primitive that its operands suit, with no rewrite, on contiguous copies of those.
    pub fn plain(&mut self, primitive: &Primitive, operands: &[View]) -> View {
        let info = self.infer(primitive, operands);
        let operands: Vec<_> = operands.iter().map(|operand| self.contiguous(operand)).collect();
        self.add(Operation::Primitive(primitive.clone()), operands, info)
    }

    /// What the first rewrite that matches has in a primitive's place.
    fn rewrite(&mut self, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> Option<View> {
        let (options, first_new) = (self.options, self.nodes.len());
        let mut rewrites = options.rewrites.iter().filter(|(name, _)| options.switches.has(*name));
        let view = rewrites.find_map(|(_, rewrite)| rewrite(self, (primitive, operands, info)))?;
        if view.node.0 >= first_new {
            self.nodes[view.node.0].replaces.extend(operands.iter().map(|operand| operand.node));
        }
        Some(view)
    }

    /// Adds a function of operands that broadcast.
    pub fn map(&mut self, function: Function, operands: &[View]) -> View {
        self.infer_and_push(&Primitive::Map(function), operands)
    }

    /// Adds a primitive that its operands suit.
    pub fn infer_and_push(&mut self, primitive: &Primitive, operands: &[View]) -> View {
        self.push(primitive, operands, &self.infer(primitive, operands))
    }

    fn infer(&self, primitive: &Primitive, operands: &[View]) -> TensorInfo {
        let infos: Vec<_> = operands.iter().map(|operand| self.info(operand)).collect();
        primitive.infer(&infos).expect("the operands suit the primitive")
    }

    /// A view with another element type.
    pub fn cast(&mut self, view: &View, to: DataType) -> View {
        if self.data_type(view) == to { view.clone() } else { self.map(Function::Cast(to), std::slice::from_ref(view)) }
    }

    /// The same elements in another shape.
    pub fn reshaped(&mut self, view: &View, shape: &[usize]) -> View {
        self.infer_and_push(&Primitive::Reshape(shape.into()), std::slice::from_ref(view))
    }

    /// Adds a constant.
    pub fn literal(&mut self, data: TensorData) -> View {
        let info = data.info().clone();
        self.leaf(Op::Constant(data, None), info, true)
    }

    /// Adds a constant list of one element.
    pub fn scalar<T: Element>(&mut self, element: T) -> View {
        self.literal(ndarray::arr1(&[element]).into())
    }

    /// Whether the product of two operands has `f32` sums, and isn't empty.
    pub fn is_gemm(&self, operands: &[View]) -> bool {
        matches!(self.data_type(&operands[0]), DataType::F32 | DataType::F16 | DataType::BF16)
            && operands.iter().all(|operand| operand.layout.count() > 0)
    }

    /// Adds a GEMM, which reads its operands where they lie. Its node's operands have the result's batch.
    pub fn gemm(&mut self, left: &View, right: &View, result: DataType) -> View {
        let operands = [left, right].map(|operand| self.forwards(operand));
        let shapes = operands.each_ref().map(|operand| operand.layout.shape());
        let [(left_batch, &[rows, depth]), (right_batch, &[_, columns])] =
            shapes.each_ref().map(|shape| shape.split_last_chunk().expect("an operand is a matrix"));
        let batch = broadcast_shapes([left_batch, right_batch]).expect("the batches broadcast");
        let with_batch = |matrix: [usize; 2]| batch.iter().copied().chain(matrix).collect::<Dims>();
        let operands =
            [operands[0].broadcast(&with_batch([rows, depth])), operands[1].broadcast(&with_batch([depth, columns]))];
        let bf16_products = self.options.bf16_products && result == DataType::F32;
        let info = TensorInfo::new(result, with_batch([rows, columns]));
        self.add(Operation::MatMul { bf16_products, packed: None }, operands, info)
    }

    /// Whether a GEMM's right operand is a matrix of weights, which a device may pack. One column is best read as it is.
    pub fn is_weight_matrix(&self, right: &View) -> bool {
        self.is_fixed(right) && right.layout.inner().length > 1
    }

    /// The view, or a copy if it runs backwards along some axis.
    pub fn forwards(&mut self, view: &View) -> View {
        if view.layout.axes.iter().any(|axis| axis.stride < 0) { self.contiguous(view) } else { view.clone() }
    }

    fn push_in_memory_order(&mut self, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> View {
        let counted = if let Primitive::Pad(_) = primitive { &operands[..1] } else { operands };
        let order = shared_order(counted).filter(|_| self.is_on(BuiltIn::SinkTransposes));
        let order = order.unwrap_or_else(|| (0..info.rank()).collect());
        let back = invert_order(&order);
        let mut transposed: Vec<_> = counted.iter().map(|operand| operand.transposed(&order)).collect();
        transposed.extend_from_slice(&operands[counted.len()..]);
        let info = info.with_shape(order.iter().map(|&axis| info.shape()[axis]).collect::<Dims>());
        let primitive = match primitive {
            Primitive::Map(_) => return self.push_map(primitive, &transposed, info).transposed(&back),
            Primitive::Reduce { reduction, axes } => {
                let axes = (0..order.len()).filter(|&axis| axes.contains(&order[axis])).collect();
                Primitive::Reduce { reduction: *reduction, axes }
            }
            Primitive::Concat { axis } => Primitive::Concat { axis: back[*axis] },
            Primitive::Pad(axes) => Primitive::Pad(order.iter().map(|&axis| axes[axis]).collect()),
            other => unreachable!("{other:?} depends on the order of its axes"),
        };
        self.add(Operation::Primitive(primitive), transposed, info).transposed(&back)
    }

    fn push_map(&mut self, map: &Primitive, operands: &[View], info: TensorInfo) -> View {
        self.rewrite(map, operands, &info).unwrap_or_else(|| {
            let readable = |x: &View| if is_transposed(&x.layout) { self.contiguous(x) } else { x.clone() };
            let operands: Vec<_> = operands.iter().map(readable).collect();
            self.add(Operation::Primitive(map.clone()), operands, info)
        })
    }
}

/// The tensors that lead to a window, a product or a transpose, from the block's first window on.
fn rearranged(block: &BasicBlock<'_>) -> FxHashSet<TensorId> {
    use Primitive::*;
    let is_window = |kind: &Kind| {
        matches!(
            kind,
            Kind::Primitive(Conv { .. } | ConvTranspose { .. } | ConvWeights { .. } | Pool { .. } | Unpool { .. })
        )
    };
    let first = block.nodes.iter().position(|node| is_window(&node.kind)).unwrap_or(block.nodes.len());
    let mut tensors = FxHashSet::default();
    for node in block.nodes[first..].iter().rev() {
        let rearranges = is_window(&node.kind) || matches!(node.kind, Kind::Primitive(MatMul | Transpose(_)));
        if rearranges || node.outputs.iter().any(|output| tensors.contains(output)) {
            tensors.extend(&node.inputs);
        }
    }
    tensors
}

/// The order in which the operands lie, if they agree.
fn shared_order(operands: &[View]) -> Option<Dims> {
    let mut orders = operands.iter().filter_map(View::memory_order);
    orders.next().filter(|first| orders.all(|other| other == *first))
}

/// Whether a large view that broadcasts nothing has its contiguous axis elsewhere than innermost.
fn is_transposed(layout: &Layout) -> bool {
    let merged = layout.merged();
    let has_stride = |stride| merged.axes.iter().any(|axis| axis.stride == stride);
    merged.count() >= TRANSPOSED_ELEMENTS && merged.inner().stride != 1 && has_stride(1) && !has_stride(0)
}
