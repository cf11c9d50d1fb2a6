//! The ops that move bytes between replicas, and what collectives and training make of them.

use crate::ir::Site;
use crate::ops::prelude::*;
use crate::ops::transfers::ask;
use crate::primitives::PadAxis;
use crate::program::{self, Action, Collective, Groups, Request};
use crate::trace::{Infer, Lower};
use crate::types::Result;

/// The number of the replica that runs it, as an `i64`.
#[custom_op(no_grad, signature = () -> i64[])]
pub struct ReplicaIndex {}

impl Lower for ReplicaIndex {
    fn lower(&self, site: Site<'_>) -> Result<Vec<program::Value>> {
        Ok(ask(Request::ReplicaIndex, &[], site))
    }
}

#[custom_op(signature = (x) -> _)]
pub struct GatherReplicas {
    size: usize,
    stride: usize,
}

impl Infer for GatherReplicas {
    fn infer(&self, x: TensorInfo) -> Result<TensorInfo> {
        Ok(x.with_shape([&[self.size], x.shape()].concat()))
    }
}

impl Grad for GatherReplicas {
    fn grad(&self, _: Tensor, _: Tensor, gradient: Tensor) -> Tensor {
        reduced_parts(gradient, Reduction::Sum, Groups { size: self.size, stride: self.stride })
    }
}

impl Lower for GatherReplicas {
    fn lower(&self, site: Site<'_>) -> Result<Vec<program::Value>> {
        let groups = Groups { size: self.size, stride: self.stride };
        Ok(ask(Request::Collective(Collective::AllGather, groups), &[0], site))
    }
}

/// Its input has a part for each member along its first axis, and its output one from each.
#[custom_op(signature = (parts: T[members, ..s]) -> T[members, ..s])]
pub struct AllToAll {
    stride: usize,
}

impl Grad for AllToAll {
    fn grad(&self, _: Tensor, _: Tensor, gradient: Tensor) -> Tensor {
        Self { stride: self.stride }.apply(gradient)
    }
}

impl Lower for AllToAll {
    fn lower(&self, site: Site<'_>) -> Result<Vec<program::Value>> {
        let groups = Groups { size: site.outputs[0].shape()[0], stride: self.stride };
        Ok(ask(Request::Collective(Collective::AllToAll, groups), &[0], site))
    }
}

/// Waits for all the replicas, and fails if one of them has.
#[custom_op(side_effect, no_grad, signature = ())]
pub struct Barrier {
    pub replicas: usize,
}

impl Lower for Barrier {
    fn lower(&self, site: Site<'_>) -> Result<Vec<program::Value>> {
        let program = site.lowerer.program();
        let [token, tokens] =
            [1, self.replicas].map(|length| program.temporary(TensorInfo::new(DataType::U8, [length]), site.origin));
        let request = Request::Collective(Collective::AllGather, Groups::whole(self.replicas));
        program.run(Action::Host(request), vec![token.buffer], vec![tokens.buffer], site.origin);
        Ok(Vec::new())
    }
}

/// Each member's `x`, along a new first axis.
pub fn gathered_from(x: Tensor, Groups { size, stride }: Groups) -> Tensor {
    if size == 1 { reshape_axes(x, 0, 0, &[1]) } else { GatherReplicas { size, stride }.apply(x) }
}

/// The reduction of what all members have for this one, along the first axis of their `parts`.
pub fn reduced_parts(parts: Tensor, reduction: Reduction, Groups { size, stride }: Groups) -> Tensor {
    let received = if size == 1 { parts } else { AllToAll { stride }.apply(parts) };
    squeezed(reduced(received, reduction, &[0]), &[0])
}

/// The reduction of all members' `x`. Each works out one part, and they gather those.
pub fn all_reduced(x: Tensor, reduction: Reduction, groups: Groups) -> Tensor {
    let own = reduced_parts(in_parts(x, groups.size), reduction, groups);
    from_parts(gathered_from(own, groups), &x.dims())
}

/// The elements of `x` in `count` rows, with zeros after them to fill those.
pub fn in_parts(x: Tensor, count: usize) -> Tensor {
    let elements = x.info().elements();
    let pad = PadAxis { after: elements.next_multiple_of(count) - elements, ..PadAxis::default() };
    let filled = padded(reshaped(x, &[elements]), scalar(x.data_type(), 0.0), |_| pad);
    reshaped(filled, &[count, elements.div_ceil(count)])
}

/// Undoes [`in_parts`].
pub fn from_parts(parts: Tensor, shape: &[usize]) -> Tensor {
    reshaped(sliced(along_or_flat(parts, None).0, 0, 0, shape.iter().product()), shape)
}
