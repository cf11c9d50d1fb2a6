//! What rewrites ask of a graph to recognise their patterns.

use popart_kernels::Layout;

use super::graph::{FusionGraph, Node, Op, View};
use crate::primitives::Function;
use crate::types::{DataType, TensorData};

impl FusionGraph<'_> {
    /// The node that a view is all of.
    pub fn producer(&self, view: &View) -> Option<&Node> {
        self.is_whole(view).then(|| &self[view.node])
    }

    /// The same, unless the block has another use for it.
    pub fn sole_producer(&self, view: &View) -> Option<&Node> {
        self.producer(view).filter(|node| node.extra_uses == 0)
    }

    /// The same, unless the view has another shape too.
    pub fn exact_producer(&self, view: &View) -> Option<&Node> {
        self.sole_producer(view).filter(|node| node.info.shape() == &view.layout.shape()[..])
    }

    /// The operands of the map that a view is all of, if it applies this function.
    pub fn operands_of(&self, function: Function, view: &View) -> Option<&[View]> {
        self.producer(view).filter(|node| node.function() == Some(function)).map(|node| &node.operands[..])
    }

    /// The operands of the map that a view is some of, if it applies this function, each seen as the view sees the map.
    pub fn through<const N: usize>(&self, function: Function, view: &View) -> Option<[View; N]> {
        let node = Some(&self[view.node]).filter(|node| node.function() == Some(function))?;
        let seen = |operand: &View| Some(View { node: operand.node, layout: view.layout.through(&operand.layout)? });
        node.operands.iter().map(seen).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// All the elements of a view's node, if that is a constant.
    pub fn constant(&self, view: &View) -> Option<&TensorData> {
        if let Op::Constant(data, _) = &self[view.node].op { Some(data) } else { None }
    }

    /// The bytes of a view's every element, if that is one constant.
    pub fn element(&self, view: &View) -> Option<&[u8]> {
        let (data, size) = (self.constant(view)?, self.data_type(view).size());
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

    /// The first operand of a map that a view is all of and nothing else reads, and the known number that is its second.
    pub fn unshared_by(&self, function: Function, view: &View) -> Option<(&View, f64)> {
        let node = self.sole_producer(view).filter(|node| node.function() == Some(function))?;
        let [x, number] = &node.operands[..] else { return None };
        Some((x, self.number(number)?))
    }

    /// The same view of what its node casts, if that cast is between a half and `f32` and keeps the order of all its elements.
    pub fn before_cast(&self, view: &View) -> Option<View> {
        let cast = Some(&self[view.node]).filter(|node| matches!(node.function(), Some(Function::Cast(_))))?;
        let types = [cast.info.data_type(), self.data_type(&cast.operands[0])];
        let is_match = types.contains(&DataType::F32) && types.iter().any(|it| it.is_half());
        (is_match && self.is_whole(&cast.operands[0]))
            .then(|| View { node: cast.operands[0].node, layout: view.layout.clone() })
    }

    /// A view's node as a whole, in the node's own shape.
    pub fn whole(&self, view: &View) -> View {
        View { node: view.node, layout: Layout::contiguous(self[view.node].info.shape()) }
    }
}
