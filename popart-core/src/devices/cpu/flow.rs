//! The CPU's form of a straight run of primitives, in which operands are views and so cost nothing.

use std::ops::Index;
use std::sync::Arc;

use popart_kernels::matmul::Epilogue;
use popart_kernels::{Layout, ThreadPool};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::convolution::Convolution;
use super::product::Product;
use crate::primitives::{Function, Primitive};
use crate::program::{BufferId, Kernel};
use crate::types::{DataType, Origin, TensorData, TensorInfo};

/// The most nodes that one derived buffer is made by, which keeps the search for them linear.
const MOST_DERIVING_NODES: usize = 24;
/// A derived buffer may have this many more elements than its sources.
const DERIVED_GROWTH: usize = 1 << 12;

/// Nodes, each after those that it reads. Some end up unused.
pub struct Flow<'a> {
    /// Indexed by [`NodeId`].
    pub nodes: Vec<Node>,
    /// Like the pools that will run the kernels.
    pub pool: &'a ThreadPool,
    /// Whether products of `f32` are to be taken in `bf16`.
    pub bf16_products: bool,
    /// What new nodes are blamed on.
    pub origin: Origin,
    copies: FxHashMap<View, NodeId>,
}

/// A node's number in its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// A contiguous tensor, and how it is made.
pub struct Node {
    pub op: Op,
    /// Those of a map have the map's shape.
    pub operands: SmallVec<[View; 2]>,
    pub info: TensorInfo,
    pub origin: Origin,
    /// How many uses beyond the first the run has for it and its views.
    pub other_uses: usize,
    /// If it depends only on weights that the program never writes, at most how many nodes make it from them.
    pub derivation: Option<usize>,
}

/// What makes a node.
pub enum Op {
    /// It was there before the run, with these contents if it is a constant.
    Given(BufferId, Option<TensorData>),
    /// A primitive. Of the views, only `Reshape` is found here, and it copies.
    Primitive(Primitive),
    /// A product of floats.
    Product(Arc<Product>),
    /// A channels-last convolution.
    Convolution(Arc<Convolution>),
    /// Any other kernel, which can't fail. Kernels with the same key make the same bytes from the same operands.
    Kernel { kernel: Arc<dyn Kernel>, key: String },
}

/// A kernel that maps can be fused after. It reads the whole buffer of each of its node's operands.
pub trait Anchor: Send + Sync {
    /// Fills `result`, and applies the epilogue.
    fn run(&self, pool: &ThreadPool, reads: &[&[u8]], result: &mut [u8], scratch: &mut [u8], epilogue: &Epilogue<'_>);

    /// The scratch space that it needs.
    fn scratch_bytes(&self) -> usize;

    /// Whether it takes a bias along the last axis, an addend and a clamp, besides a hook.
    fn finishes_in_registers(&self) -> bool {
        true
    }
}

/// Some of a node's elements, in any order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub node: NodeId,
    pub layout: Layout,
}

impl View {
    /// The given axes, in that order.
    pub fn transposed(&self, order: &[usize]) -> Self {
        Self { node: self.node, layout: self.layout.transposed(order) }
    }

    /// Repeated to fill `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        Self { node: self.node, layout: self.layout.broadcast(shape) }
    }

    /// The same elements in the same order on the fewest axes, so that views can be compared.
    pub fn merged(&self) -> Self {
        Self { node: self.node, layout: self.layout.merged() }
    }

    /// How many axes it has.
    pub fn rank(&self) -> usize {
        self.layout.axes.len()
    }
}

impl Index<NodeId> for Flow<'_> {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl<'a> Flow<'a> {
    /// A flow with no nodes.
    pub fn new(pool: &'a ThreadPool, bf16_products: bool) -> Self {
        Self { nodes: Vec::new(), pool, bf16_products, origin: Origin::here(""), copies: FxHashMap::default() }
    }

    /// Adds a value from before the run. It `is_fixed` if buffers may be derived from it.
    pub fn given(&mut self, buffer: BufferId, info: TensorInfo, constant: Option<TensorData>, is_fixed: bool) -> View {
        let view = self.add(Op::Given(buffer, constant), [], info);
        self.nodes[view.node.0].derivation = is_fixed.then_some(0);
        view
    }

    /// Adds a node as it is.
    pub fn add(&mut self, op: Op, operands: impl IntoIterator<Item = View>, info: TensorInfo) -> View {
        let operands: SmallVec<[View; 2]> = operands.into_iter().collect();
        let derivation = self.derivation(&op, &operands, &info);
        let layout = Layout::contiguous(info.shape());
        self.nodes.push(Node { op, operands, info, origin: self.origin.clone(), other_uses: 0, derivation });
        View { node: NodeId(self.nodes.len() - 1), layout }
    }

    fn derivation(&self, op: &Op, operands: &[View], info: &TensorInfo) -> Option<usize> {
        use Primitive::*;
        let sources = || operands.iter().map(|operand| &self[operand.node]);
        let nodes = sources().try_fold(1, |nodes, source| Some(nodes + source.derivation?))?;
        let is_derived = match op {
            // These can fail, which they must not do unless they are reached.
            Op::Primitive(Gather { .. } | Scatter { .. } | DynamicSlice { .. } | DynamicUpdate { .. } | Assert(_)) => {
                false
            }
            Op::Primitive(_) => info.elements() <= DERIVED_GROWTH + sources().map(|x| x.info.elements()).sum::<usize>(),
            Op::Kernel { .. } => true,
            Op::Given(..) | Op::Product(_) | Op::Convolution(_) => false,
        };
        (is_derived && nodes <= MOST_DERIVING_NODES).then_some(nodes)
    }

    /// The type of a view's elements.
    pub fn data_type(&self, view: &View) -> DataType {
        self[view.node].info.data_type()
    }

    /// A view's type and shape.
    pub fn info(&self, view: &View) -> TensorInfo {
        TensorInfo::new(self.data_type(view), view.layout.shape())
    }

    /// Whether a view is all of its node, in order.
    pub fn is_whole(&self, view: &View) -> bool {
        view.layout.offset == 0 && view.layout.count() == self[view.node].info.elements() && view.layout.is_contiguous()
    }

    /// The same elements as all of a node, which is a copy unless they already are that.
    pub fn whole(&mut self, view: &View) -> View {
        let layout = Layout::contiguous(&view.layout.shape());
        if self.is_whole(view) {
            return View { node: view.node, layout };
        }
        let (merged, info) = (view.merged(), self.info(view));
        let node = self.copies.get(&merged).copied().unwrap_or_else(|| {
            self.add(Op::Primitive(Primitive::Reshape(info.shape().into())), [view.clone()], info).node
        });
        self.copies.insert(merged, node);
        View { node, layout }
    }

    /// The node that a view is all of.
    pub fn producer(&self, view: &View) -> Option<&Node> {
        self.is_whole(view).then(|| &self[view.node])
    }

    /// The operands of the map that a view is all of, if it applies this function.
    pub fn operands_of(&self, function: Function, view: &View) -> Option<&[View]> {
        self.producer(view).filter(|node| node.function() == Some(function)).map(|node| &node.operands[..])
    }

    /// The bytes of a view's every element, if that is one constant.
    pub fn element(&self, view: &View) -> Option<&[u8]> {
        let Op::Given(_, Some(data)) = &self[view.node].op else { return None };
        let size = self.data_type(view).size();
        (view.layout.is_uniform() && view.layout.count() > 0)
            .then(|| &data.bytes()[view.layout.offset * size..][..size])
    }

    /// [`Self::element`] as a number, if it is a float.
    pub fn number(&self, view: &View) -> Option<f64> {
        let bytes = self.element(view)?;
        Some(match self.data_type(view) {
            DataType::F16 => bytemuck::pod_read_unaligned::<half::f16>(bytes).into(),
            DataType::BF16 => bytemuck::pod_read_unaligned::<half::bf16>(bytes).into(),
            DataType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
            DataType::F64 => bytemuck::pod_read_unaligned(bytes),
            _ => return None,
        })
    }

    /// Of two operands that commute, the one that isn't a known number, and that number.
    pub fn and_number<'v>(&self, operands: &'v [View]) -> Option<(&'v View, f64)> {
        let [a, b] = operands else { return None };
        self.number(b).map(|number| (a, number)).or_else(|| Some((b, self.number(a)?)))
    }

    /// What a view is a known multiple of, and by how much.
    pub fn multiple_of(&self, view: &View) -> Option<(&View, f64)> {
        match self.operands_of(Function::Div, view) {
            Some(operands) => Some((&operands[0], self.number(&operands[1])?.recip())),
            None => self.and_number(self.operands_of(Function::Mul, view)?),
        }
    }
}

impl Node {
    /// Its function, if it is a map.
    pub fn function(&self) -> Option<Function> {
        if let Op::Primitive(Primitive::Map(function)) = self.op { Some(function) } else { None }
    }

    /// Whether it is computed by a task, rather than given or derived.
    pub fn is_computed(&self) -> bool {
        self.derivation.is_none() && !matches!(self.op, Op::Given(..))
    }

    /// Whether maps can be fused after it.
    pub fn is_anchor(&self) -> bool {
        use Primitive::{Normalize, Softmax};
        matches!(self.op, Op::Product(_) | Op::Convolution(_) | Op::Primitive(Softmax { .. } | Normalize { .. }))
    }
}
