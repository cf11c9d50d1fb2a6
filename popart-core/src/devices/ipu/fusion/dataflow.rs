//! A basic block as nodes that read each other through views, so that a transpose, a slice or a broadcast makes no node.
//!
//! A map reads a view where it lies, if that keeps its rows whole. Any other reader gets a copy of its own just before
//! it runs, which for a product is the rearrangement that it needs anyway.

use popart_kernels::Layout;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Fusion;
use super::slices::wasteful_views;
use crate::devices::ipu::arithmetic::Decoding;
use crate::devices::ipu::cutout::Cutout;
use crate::devices::ipu::implementation::is_ordered;
use crate::devices::ipu::order::{Item, ordered};
use crate::ir::{self, Kind, TensorId};
use crate::lowering::BasicBlock;
use crate::primitives::{Function, Primitive};
use crate::types::{Origin, TensorInfo};

/// Some of a node's elements, in any order.
#[derive(Clone, PartialEq)]
pub struct View {
    pub node: usize,
    pub layout: Layout,
    /// Whether it is all of them, in their own order.
    pub is_whole: bool,
}

pub enum Op<'a> {
    /// A tensor from before the block.
    Given(TensorId),
    /// A function of operands that have its shape.
    Map(Function),
    /// Makes its operand contiguous.
    Copy,
    /// Any other primitive, on whole operands. A matrix product reads those that are `transposed` the other way round.
    /// With a `decoding`, a product's operands are 8-bit floats, and their scales follow them.
    Primitive { primitive: &'a Primitive, transposed: [bool; 2], decoding: Option<Box<Decoding>> },
    /// Brings a scalar to its origin's chip.
    Fetch,
}

pub struct Node<'a> {
    pub op: Op<'a>,
    pub operands: SmallVec<[View; 3]>,
    pub info: TensorInfo,
    pub origin: &'a Origin,
    /// Whether something after the block reads it.
    pub is_result: bool,
}

impl Node<'_> {
    pub fn function(&self) -> Option<Function> {
        if let Op::Map(function) = self.op { Some(function) } else { None }
    }

    pub fn primitive(&self) -> Option<&Primitive> {
        if let Op::Primitive { primitive, .. } = self.op { Some(primitive) } else { None }
    }

    /// Whether it is random bits, which a vertex draws as it goes.
    pub fn is_random(&self) -> bool {
        matches!(self.primitive(), Some(Primitive::RandomBits(_))) && self.info.elements() > 0
    }

    pub fn is_beside(&self, other: &Self) -> bool {
        self.origin.marks.ipu == other.origin.marks.ipu
    }
}

pub struct Dataflow<'a> {
    /// Each after those that it reads.
    pub nodes: Vec<Node<'a>>,
    /// The block's tensors that are the whole of a node.
    pub tensors: Vec<(TensorId, usize)>,
    pub(super) fusion: Fusion,
    views: FxHashMap<TensorId, View>,
    /// The tensors that are another with its last two axes swapped, each with that other.
    swaps: FxHashMap<TensorId, TensorId>,
}

impl<'a> Dataflow<'a> {
    pub fn new(block: &BasicBlock<'a>, fusion: Fusion) -> Self {
        let (nodes, tensors, views, swaps) = Default::default();
        let mut flow = Self { nodes, tensors, fusion, views, swaps };
        let (wasteful, abroad) = (wasteful_views(block), read_on_other_chips(block.nodes));
        for item in ordered(block.graph, block.nodes) {
            match item {
                Item::Compute(node) => {
                    let tensor = node.outputs[0];
                    let is_result = block.is_needed_later(tensor);
                    let mut view = flow.add(block, node);
                    if is_result || !fusion.views || wasteful.contains(&tensor) || abroad.contains(&tensor) {
                        view = flow.whole(view, &node.origin);
                    }
                    flow.nodes[view.node].is_result |= is_result;
                    flow.tensors.extend(view.is_whole.then_some((tensor, view.node)));
                    flow.views.insert(tensor, view);
                }
                Item::Fetch(scalar, reader) if abroad.contains(&scalar) => {
                    let (view, info) = (flow.views[&scalar].clone(), block.graph.info(scalar).clone());
                    flow.push(Op::Fetch, [view], info, &reader.origin);
                }
                Item::Fetch(..) => {}
            }
        }
        flow
    }

    fn add(&mut self, block: &BasicBlock<'a>, node: &'a ir::Node) -> View {
        let Kind::Primitive(primitive) = &node.kind else { unreachable!("a basic block has only primitives") };
        let (origin, info) = (&node.origin, block.graph.info(node.outputs[0]).clone());
        let has_terms = info.elements() > 0 && node.inputs.iter().all(|&it| block.graph.info(it).elements() > 0);
        let (mut inputs, mut transposed) = (SmallVec::<[_; 3]>::from_slice(&node.inputs), [false; 2]);
        if *primitive == Primitive::MatMul && has_terms && is_ordered(info.data_type()) {
            for (input, transposed) in inputs.iter_mut().zip(&mut transposed) {
                if let Some(&source) = self.swaps.get(input).filter(|_| !block.is_needed_later(*input)) {
                    (*input, *transposed) = (source, true);
                }
            }
        }
        let mut operands: SmallVec<[_; 3]> = inputs.iter().map(|&input| self.operand(block, input, origin)).collect();
        match primitive {
            Primitive::Map(function) if has_terms => {
                let operands: Vec<_> = operands.into_iter().map(|it| self.in_rows(it, info.shape(), origin)).collect();
                return self.push(Op::Map(*function), operands, info, origin);
            }
            Primitive::Transpose(order) if swaps_matrices(order) => _ = self.swaps.insert(node.outputs[0], inputs[0]),
            _ => {}
        }
        if primitive.is_view() && (has_terms || matches!(primitive, Primitive::Reshape(_))) {
            if self.viewed(primitive, &operands[0]).is_none() {
                operands[0] = self.whole(operands[0].clone(), origin);
            }
            if let Some(view) = self.viewed(primitive, &operands[0]) {
                return view;
            }
        }
        if has_terms && let Some(view) = self.quarter_product(block, node, &operands, transposed) {
            return view;
        }
        let operands: Vec<_> = operands.into_iter().map(|operand| self.whole(operand, origin)).collect();
        self.push(Op::Primitive { primitive, transposed, decoding: None }, operands, info, origin)
    }

    fn operand(&mut self, block: &BasicBlock<'_>, tensor: TensorId, reader: &'a Origin) -> View {
        if !self.views.contains_key(&tensor) {
            let view = self.push(Op::Given(tensor), [], block.graph.info(tensor).clone(), reader);
            self.views.insert(tensor, view);
        }
        self.views[&tensor].clone()
    }

    /// The view that a primitive makes of another, if a grid can say where its elements lie.
    fn viewed(&self, primitive: &Primitive, of: &View) -> Option<View> {
        self.view(of.node, primitive.view(&of.layout)?)
    }

    pub(super) fn view(&self, node: usize, layout: Layout) -> Option<View> {
        let elements = self.nodes[node].info.elements();
        let is_whole = layout.count() == elements && layout.offset == 0 && layout.is_contiguous();
        (is_whole || Cutout::new(&layout, elements).is_some()).then_some(View { node, layout, is_whole })
    }

    /// A map's operand. A vertex takes vectors of neighbours, or one element again and again.
    fn in_rows(&mut self, view: View, shape: &[usize], origin: &'a Origin) -> View {
        let has_rows = view.is_whole || view.layout.merged().inner().stride <= 1;
        // Broadcasting can part a slice into rows that are not its buffer's.
        self.view(view.node, view.layout.broadcast(shape)).filter(|_| has_rows).unwrap_or_else(|| {
            let View { node, layout, .. } = self.whole(view, origin);
            self.view(node, layout.broadcast(shape)).expect("a whole node can be broadcast")
        })
    }

    /// The view, or a copy of it if it isn't a whole node.
    pub(super) fn whole(&mut self, view: View, origin: &'a Origin) -> View {
        if view.is_whole {
            return view;
        }
        let info = self.info(&view);
        self.push(Op::Copy, [view], info, origin)
    }

    pub(super) fn push(
        &mut self,
        op: Op<'a>,
        operands: impl IntoIterator<Item = View>,
        info: TensorInfo,
        origin: &'a Origin,
    ) -> View {
        let view = View { node: self.nodes.len(), layout: Layout::contiguous(info.shape()), is_whole: true };
        self.nodes.push(Node { op, operands: operands.into_iter().collect(), info, origin, is_result: false });
        view
    }

    pub fn info(&self, view: &View) -> TensorInfo {
        self.nodes[view.node].info.with_shape(view.layout.shape())
    }
}

fn swaps_matrices(order: &[usize]) -> bool {
    order.len().checked_sub(2).is_some_and(|row| order.iter().copied().eq((0..row).chain([row + 1, row])))
}

/// The tensors that are made on one chip and read on another.
fn read_on_other_chips(nodes: &[&ir::Node]) -> FxHashSet<TensorId> {
    let chips: FxHashMap<_, _> = nodes.iter().map(|node| (node.outputs[0], node.origin.marks.ipu)).collect();
    let reads = nodes.iter().flat_map(|node| node.inputs.iter().map(|input| (*input, node.origin.marks.ipu)));
    reads.filter(|(input, chip)| chips.get(input).is_some_and(|own| own != chip)).map(|(input, _)| input).collect()
}
