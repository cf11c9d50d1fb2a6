//! Ops through which replicas work together. Each is some movement of bytes, and ordinary ops around it, so that sums
//! are in the order of the replicas' numbers however those are connected.
//!
//! Their gradients are those of the sum of all replicas' losses.

pub(crate) mod exchanges;

pub use exchanges::{ReplicaIndex, replica_index};
use exchanges::{all_reduced, gathered_from, reduced_parts};

use super::prelude::*;
use crate::program::Groups;
use crate::trace::{self, or_fail};
use crate::types::{Result, bail};

/// The same reduction of `x` over a group of replicas, for each of them.
#[custom_op(signature = <T: Number>(x: T[..s]) -> T[..s], inline)]
pub struct AllReduce {
    /// `"sum"`, `"mean"`, `"prod"`, `"max"` or `"min"`.
    #[default("sum")]
    reduction: String,
    /// How many replicas make a group. `None` is as many as the stride allows.
    group_size: Option<usize>,
    /// The distance from the number of one replica in a group to the next.
    #[default(1)]
    stride: usize,
}

impl Expand for AllReduce {
    fn expand(&self, x: Tensor) -> Tensor {
        let Some(groups) = or_fail(groups(self.group_size, self.stride)) else { return x };
        reduce(&self.reduction, x, groups, |x, reduction| all_reduced(x, reduction, groups))
    }
}

/// The `x` of each replica in a group, joined along an axis. Scalars make a vector.
#[custom_op(signature = (x) -> _, inline)]
pub struct AllGather {
    /// The axis that grows.
    #[default(0)]
    axis: i64,
    /// How many replicas make a group. `None` is as many as the stride allows.
    group_size: Option<usize>,
    /// The distance from the number of one replica in a group to the next.
    #[default(1)]
    stride: usize,
}

impl Expand for AllGather {
    fn expand(&self, x: Tensor) -> Tensor {
        let Some(groups) = or_fail(groups(self.group_size, self.stride)) else { return x };
        let x = if x.rank() == 0 { reshaped(x, &[1]) } else { x };
        let axis = resolve_axis(x, self.axis);
        let joined = swapped(gathered_from(collapse_around(x, axis), groups), 0, 1);
        reshaped(joined, x.info().with_length(axis, x.dims()[axis] * groups.size).shape())
    }
}

/// The reduction of `x` over a group of replicas, cut along an axis into an equal part for each of them.
#[custom_op(signature = <T: Number>(x: T[..]) -> _, inline)]
pub struct ReduceScatter {
    /// The axis that is cut.
    #[default(0)]
    axis: i64,
    /// `"sum"`, `"mean"`, `"prod"`, `"max"` or `"min"`.
    #[default("sum")]
    reduction: String,
    /// How many replicas make a group. `None` is as many as the stride allows.
    group_size: Option<usize>,
    /// The distance from the number of one replica in a group to the next.
    #[default(1)]
    stride: usize,
}

impl Expand for ReduceScatter {
    fn expand(&self, x: Tensor) -> Tensor {
        let Some(groups @ Groups { size, .. }) = or_fail(groups(self.group_size, self.stride)) else { return x };
        let axis = resolve_axis(x, self.axis);
        let length = x.dims()[axis];
        require!(length.is_multiple_of(size), "axis {axis} of {} has no {size} equal parts", x.info());
        let parts = swapped(reshape_axes(collapse_around(x, axis), 1, 1, &[size, length / size]), 0, 1);
        let own = reduce(&self.reduction, parts, groups, |parts, reduction| reduced_parts(parts, reduction, groups));
        reshaped(own, x.info().with_length(axis, length / size).shape())
    }
}

fn groups(size: Option<usize>, stride: usize) -> Result<Groups> {
    // Where no session says how many replicas there are, the fewest that would do stand in.
    let Some(replicas) = trace::replicas().or(size.map(|size| size.saturating_mul(stride))) else {
        bail!("it needs a `group_size` in a Builder, or in an op that isn't `inline`")
    };
    Groups::among(replicas, size, stride)
}

/// What `combine` makes of `x` by the reduction of this name.
fn reduce(name: &str, x: Tensor, groups: Groups, combine: impl FnOnce(Tensor, Reduction) -> Tensor) -> Tensor {
    match name {
        _ if let Some(reduction) = parse_reduction(name) => combine(x, reduction),
        "mean" if x.data_type().is_float() => in_full_precision(x, |x| combine(x, Reduction::Sum) / groups.size),
        "mean" => fail(Error::new(format!("only floats have a mean, not {}", x.data_type()))),
        _ => fail(Error::new(format!(r#"`reduction` is {name:?}, but must be "sum", "mean", "prod", "max" or "min""#))),
    }
}
