//! The form of a basic block in which operands are strided views, and so cost nothing.

use std::ops::Index;

use popart_kernels::Layout;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::ir::TensorId;
use crate::passes::{BuiltIn, Switches};
use crate::primitives::{Function, Primitive};
use crate::program::{BufferId, Operation, Strided};
use crate::types::{DataType, Dims, Origin, TensorData, TensorInfo};

/// The most nodes that one derived buffer is made by, which keeps the search for them linear.
const MAX_DERIVING_NODES: usize = 24;
/// A derived buffer may have this many more elements than its sources.
const DERIVED_GROWTH: usize = 1 << 12;

/// A named rewrite, which may add something better in a candidate's place.
pub type Rewrite = (BuiltIn, fn(&mut FusionGraph<'_>, Candidate<'_>) -> Option<View>);

/// A primitive that is about to be added, its operands, and the type of its result. A map's operands have its shape.
pub type Candidate<'a> = (&'a Primitive, &'a [View], &'a TensorInfo);

/// What a device asks of fusion.
pub struct FusionOptions {
    /// Which rewrites run.
    pub switches: Switches,
    /// Whether products of `f32` are to be taken in `bf16`.
    pub bf16_products: bool,
    /// These are tried in order.
    pub rewrites: Vec<Rewrite>,
}

/// Nodes, each after those that it reads. Those that rewrites have replaced end up unused.
pub struct FusionGraph<'a> {
    /// What the device asks.
    pub options: &'a FusionOptions,
    /// What new nodes are blamed on.
    pub origin: Origin,
    /// Whether the primitive that is being added leads to a window, a product or a transpose, which may want another layout.
    pub layout_matters: bool,
    /// Indexed by [`NodeId`].
    pub(super) nodes: Vec<Node>,
    /// The tensors that are needed after the block, and the nodes that hold them.
    pub(super) results: Vec<(TensorId, NodeId)>,
    copies: FxHashMap<View, NodeId>,
}

/// A node's number in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// A contiguous tensor, and how it is made.
pub struct Node {
    /// What makes it.
    pub op: Op,
    /// Those of a map have the map's shape.
    pub operands: SmallVec<[View; 2]>,
    /// Its type and shape.
    pub info: TensorInfo,
    /// The op that it serves.
    pub origin: Origin,
    /// How many uses beyond the first the block has for it and its views.
    pub(super) extra_uses: usize,
    /// If it depends only on weights that the program never writes, at most how many nodes make it from them.
    derivation: Option<usize>,
    /// Whether it is then kept from run to run, which it isn't if it is far larger than they are.
    is_fixed: bool,
    /// The operands of the primitive that a rewrite put it in place of, which lead to the ops that it stands for.
    pub(super) replaces: SmallVec<[NodeId; 2]>,
}

/// What makes a node.
#[expect(clippy::large_enum_variant, reason = "most nodes compute")]
pub enum Op {
    /// It was there before the block.
    Given(BufferId),
    /// It is a constant, which has a buffer already unless a rewrite made it.
    Constant(TensorData, Option<BufferId>),
    /// An operation. Maps and reductions are still primitives here. Of the views only `Reshape` is found, and it copies.
    Compute(Operation),
}

/// Some of a node's elements, in any order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The node.
    pub node: NodeId,
    /// Where they lie in it.
    pub layout: Layout,
}

impl View {
    /// The given axes, in that order.
    pub fn transposed(&self, order: &[usize]) -> Self {
        Self { node: self.node, layout: self.layout.transposed(order) }
    }

    /// With its last two axes exchanged.
    pub fn matrix_transposed(&self) -> Self {
        let rank = self.rank();
        self.transposed(&(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Dims>())
    }

    /// Repeated to fill `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        Self { node: self.node, layout: self.layout.broadcast(shape) }
    }

    /// The same elements in the same order on the fewest axes, so that views can be compared.
    pub fn merged(&self) -> Self {
        Self { node: self.node, layout: self.layout.merged() }
    }

    /// The axes from the one with the longest stride to the one with the shortest, unless some are broadcast. Those of
    /// length one stay where they are.
    pub fn memory_order(&self) -> Option<Dims> {
        let stride = |axis: &usize| self.layout.axes[*axis].stride.unsigned_abs();
        let is_long = |axis: &usize| self.layout.axes[*axis].length > 1;
        let mut order: Dims = (0..self.rank()).collect();
        let mut long: Dims = order.iter().copied().filter(is_long).collect();
        long.sort_by_key(|axis| std::cmp::Reverse(stride(axis)));
        order.iter_mut().filter(|axis| is_long(axis)).zip(&long).for_each(|(place, &axis)| *place = axis);
        long.iter().all(|axis| stride(axis) > 0).then_some(order)
    }

    /// Each of its elements once: the axes that it is broadcast along have length 1.
    pub fn unbroadcast(&self) -> Self {
        let mut view = self.clone();
        view.layout.axes.iter_mut().filter(|axis| axis.stride == 0).for_each(|axis| axis.length = axis.length.min(1));
        view
    }

    /// How many axes it has.
    pub fn rank(&self) -> usize {
        self.layout.axes.len()
    }
}

impl Index<NodeId> for FusionGraph<'_> {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl<'a> FusionGraph<'a> {
    pub(super) fn empty(options: &'a FusionOptions) -> Self {
        Self {
            options,
            origin: Origin::here(""),
            layout_matters: false,
            nodes: Vec::new(),
            results: Vec::new(),
            copies: FxHashMap::default(),
        }
    }

    /// Whether a rewrite is switched on.
    pub fn is_on(&self, rewrite: BuiltIn) -> bool {
        self.options.switches.has(rewrite)
    }

    /// Adds a node that nothing computes. It `is_fixed` if buffers may be derived from it.
    pub fn leaf(&mut self, op: Op, info: TensorInfo, is_fixed: bool) -> View {
        let derivation = (is_fixed && self.is_on(BuiltIn::PrecomputeWeights)).then_some(0);
        self.append(op, SmallVec::new(), info, derivation, derivation.is_some())
    }

    /// Adds an operation as it is.
    pub fn add(&mut self, operation: Operation, operands: impl IntoIterator<Item = View>, info: TensorInfo) -> View {
        let operands: SmallVec<[View; 2]> = operands.into_iter().collect();
        let derivation = self.derivation(&operation, &operands);
        let sources = || operands.iter().map(|operand| &self[operand.node]);
        let is_worth_keeping = match operation {
            Operation::PackMatrix { .. } => true,
            Operation::Primitive(_)
                if info.elements() > DERIVED_GROWTH + sources().map(|x| x.info.elements()).sum::<usize>() =>
            {
                false
            }
            _ => sources().all(|source| source.is_fixed),
        };
        self.append(Op::Compute(operation), operands, info, derivation, derivation.is_some() && is_worth_keeping)
    }

    pub(super) fn append(
        &mut self,
        op: Op,
        operands: SmallVec<[View; 2]>,
        info: TensorInfo,
        derivation: Option<usize>,
        is_fixed: bool,
    ) -> View {
        let (layout, origin) = (Layout::contiguous(info.shape()), self.origin.clone());
        self.nodes.push(Node {
            op,
            operands,
            info,
            origin,
            extra_uses: 0,
            derivation,
            is_fixed,
            replaces: SmallVec::new(),
        });
        View { node: NodeId(self.nodes.len() - 1), layout }
    }

    fn derivation(&self, operation: &Operation, operands: &[View]) -> Option<usize> {
        use Primitive::*;
        let nodes = operands.iter().try_fold(1, |nodes, operand| Some(nodes + self[operand.node].derivation?))?;
        let is_derived = match operation {
            // These can fail, which they must not do unless they are reached.
            Operation::Primitive(
                Gather { .. } | Scatter { .. } | DynamicSlice { .. } | DynamicUpdate { .. } | Assert(_),
            ) => false,
            _ => !operation.is_product() && !matches!(operation, Operation::GatherPacked { .. }),
        };
        (is_derived && nodes <= MAX_DERIVING_NODES).then_some(nodes)
    }

    /// Every node, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Each node's operation, for a pass that changes only how those are computed.
    pub fn operations_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.nodes.iter_mut().filter_map(|node| if let Op::Compute(it) = &mut node.op { Some(it) } else { None })
    }

    /// A pass over the whole graph. `edit` is shown each node in order. It may change how that is made, and add nodes before it.
    pub fn edit_nodes(&mut self, mut edit: impl FnMut(&mut Self, &mut Node)) {
        let mut moved = Vec::with_capacity(self.nodes.len());
        self.copies.clear();
        for mut node in std::mem::take(&mut self.nodes) {
            let ids = node.operands.iter_mut().map(|operand| &mut operand.node).chain(&mut node.replaces);
            ids.for_each(|id| *id = moved[id.0]);
            self.origin = node.origin.clone();
            edit(self, &mut node);
            moved.push(NodeId(self.nodes.len()));
            self.nodes.push(node);
        }
        self.results.iter_mut().for_each(|(_, id)| *id = moved[id.0]);
    }

    /// Whether a view depends only on weights that the program never writes.
    pub fn is_fixed(&self, view: &View) -> bool {
        self[view.node].is_fixed
    }

    /// A view as a task sees it.
    pub fn strided(&self, view: &View) -> Strided {
        // A batch of one has no use for a stride, which may be a product of lengths and so keep a program from being resized.
        let (mut layout, batch) = (view.layout.clone(), view.rank().saturating_sub(2));
        layout.axes[..batch].iter_mut().filter(|axis| axis.length == 1).for_each(|axis| axis.stride = 0);
        Strided { data_type: self.data_type(view), layout }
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
    pub fn contiguous(&mut self, view: &View) -> View {
        let layout = Layout::contiguous(&view.layout.shape());
        if self.is_whole(view) {
            return View { node: view.node, layout };
        }
        let (merged, info) = (view.merged(), self.info(view));
        let node = self.copies.get(&merged).copied().unwrap_or_else(|| {
            self.add(Operation::Primitive(Primitive::Reshape(info.shape().into())), [view.clone()], info).node
        });
        self.copies.insert(merged, node);
        View { node, layout }
    }
}

impl Node {
    /// Its primitive, if it is one.
    pub fn primitive(&self) -> Option<&Primitive> {
        if let Op::Compute(Operation::Primitive(primitive)) = &self.op { Some(primitive) } else { None }
    }

    /// Its function, if it is a map.
    pub fn function(&self) -> Option<Function> {
        if let Some(Primitive::Map(function)) = self.primitive() { Some(*function) } else { None }
    }

    /// Whether it is computed by a task of the program, rather than given or derived.
    pub fn is_computed(&self) -> bool {
        !self.is_fixed && matches!(self.op, Op::Compute(_))
    }

    /// Whether it is a GEMM or a convolution, and so takes an epilogue.
    pub fn has_epilogue(&self) -> bool {
        matches!(&self.op, Op::Compute(operation) if operation.is_product())
    }

    /// Whether it is a fusion root: a node that maps can be fused after.
    pub fn is_root(&self) -> bool {
        self.has_epilogue()
            || matches!(self.op, Op::Compute(Operation::Planar(..)))
            || matches!(self.primitive(), Some(Primitive::Softmax { .. } | Primitive::Normalize { .. }))
    }
}
