//! Data parallelism: the all-reduces that keep alike the replicas that share a variable.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::trained::{Trained, assigned_buffers};
use crate::ir::{Tensor, Variable};
use crate::ops::basis::{along_or_flat, concatenate, converted, reduced, reshaped, sliced, squeezed, widened};
use crate::ops::collectives::exchanges::{Barrier, all_reduced, gathered_from};
use crate::primitives::Reduction;
use crate::program::Groups;
use crate::trace::{self, Op};
use crate::types::{Marks, Origin};

/// Several replicas, and the size up to which they sum tensors together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Replicated {
    pub count: usize,
    pub bucket_bytes: usize,
}

impl Replicated {
    /// Replaces each weight's gradient by its sum over the replicas that share the weight.
    pub fn sum_gradients(self, trained: &mut [&mut Trained]) {
        let mut gradients: Vec<_> = trained.iter().map(|it| it.gradient()).collect();
        self.sum(&mut trained.iter().map(|it| &it.variable).zip(&mut gradients).collect::<Vec<_>>());
        trained.iter_mut().zip(gradients).for_each(|(it, sum)| it.set_gradient(sum));
    }

    /// Replaces each tensor, which belongs to a variable, by its sum over the replicas that share that.
    fn sum(self, tensors: &mut [(&Arc<Variable>, &mut Tensor)]) {
        for bucket in self.buckets(tensors) {
            let (origin, groups) = (&tensors[bucket[0]].0.origin, tensors[bucket[0]].0.groups(self.count));
            let marks = Marks { ipu: origin.marks.ipu, ..Marks::default() };
            trace::with_origin(Origin { op: "all_reduce", marks, ..origin.clone() }, || {
                let flat: Vec<_> = bucket.iter().map(|&at| along_or_flat(*tensors[at].1, None).0).collect();
                let (total, mut start) = (all_reduced(concatenate(&flat, 0), Reduction::Sum, groups), 0);
                for (at, part) in bucket.into_iter().zip(flat) {
                    *tensors[at].1 = reshaped(sliced(total, 0, start, part.dim(0)), &tensors[at].1.dims());
                    start += part.dim(0);
                }
            });
        }
    }

    /// Gives each float `buffer` that has been assigned, such as a running statistic, its mean over the replicas that share it.
    pub fn average_buffers(self) {
        let buffers = assigned_buffers();
        let mut values: Vec<_> = buffers.iter().map(|(_, before)| widened(trace::current(*before))).collect();
        self.sum(&mut buffers.iter().map(|(variable, _)| variable).zip(&mut values).collect::<Vec<_>>());
        for ((variable, before), total) in buffers.into_iter().zip(values) {
            trace::assign(before, converted(total / variable.groups(self.count).size, before.data_type()));
        }
    }

    /// The sum of all the replicas' `x`, which is small.
    pub fn total(self, x: Tensor) -> Tensor {
        squeezed(reduced(gathered_from(x, Groups::whole(self.count)), Reduction::Sum, &[0]), &[0])
    }

    /// Waits for all the replicas. If one has failed, the others fail here, before they have changed anything.
    pub fn barrier(self) {
        Barrier { replicas: self.count }.apply(());
    }

    /// The positions of the tensors in each bucket. Those share a type, a chip and their groups. A group of one needs none.
    fn buckets(self, tensors: &[(&Arc<Variable>, &mut Tensor)]) -> Vec<Vec<usize>> {
        let (mut buckets, mut open) = (Vec::<Vec<usize>>::new(), FxHashMap::<_, (usize, usize)>::default());
        for (position, (variable, tensor)) in tensors.iter().enumerate() {
            let groups = variable.groups(self.count);
            let (kind, bytes) = ((tensor.data_type(), variable.origin.marks.ipu, groups), tensor.info().bytes());
            match open.get_mut(&kind) {
                _ if groups.size == 1 => {}
                Some((bucket, filled)) if *filled + bytes <= self.bucket_bytes => {
                    buckets[*bucket].push(position);
                    *filled += bytes;
                }
                _ => {
                    open.extend((bytes < self.bucket_bytes).then_some((kind, (buckets.len(), bytes))));
                    buckets.push(vec![position]);
                }
            }
        }
        buckets
    }
}

/// A tensor that a variable's groups each have their own of, as the host sees such a variable.
pub(super) fn of_all_groups(variable: &Variable, own: Tensor, replicas: usize) -> Tensor {
    let Some(spread) = variable.per_group() else { return own };
    let all = gathered_from(own, Groups::whole(replicas));
    concatenate(&Vec::from_iter(spread.leaders().map(|leader| sliced(all, 0, leader, 1))), 0)
}
