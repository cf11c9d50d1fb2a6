//! The probabilities of classes, from those within each pair.
//!
//! This is the second method of Wu, Lin and Weng (2004), stopped where LIBSVM stops it, since that is early enough to show.

use popart_macros::custom_op;

use crate::host::{Compute, Operand, OperandMut, Scratch};
use crate::trace::Infer;
use crate::types::{Result, TensorInfo, ensure};

const MAX_SWEEPS: usize = 100;
/// How many rows a thread takes at once.
const ROWS: usize = 16;

/// A row of `chances` has that of the first class of each pair, in the order (0, 1), (0, 2) and so on.
#[custom_op(signature = (chances: f32[rows, pairs]) -> _, no_grad)]
pub(super) struct PairwiseCoupling {
    pub classes: usize,
}

impl Infer for PairwiseCoupling {
    fn infer(&self, chances: TensorInfo) -> Result<TensorInfo> {
        let (classes, pairs) = (self.classes, chances.shape()[1]);
        let fits = classes > 1 && classes.checked_mul(classes - 1) == pairs.checked_mul(2);
        ensure!(fits, "{classes} classes don't make {pairs} pairs");
        Ok(chances.with_length(1, classes))
    }
}

impl Compute for PairwiseCoupling {
    fn scratch(&self, _: TensorInfo) -> Scratch {
        Scratch::new().per_thread::<f32>(self.classes * (self.classes + 1))
    }

    fn compute(&self, chances: Operand<'_>, mut y: OperandMut<'_>) -> Result<()> {
        let (classes, pairs) = (self.classes, chances.shape()[1]);
        let parts = y.as_slice_mut()?.chunks_mut(ROWS * classes).zip(chances.as_slice()?.chunks(ROWS * pairs));
        chances.threads().for_each_with_scratch(parts, |(y, chances), scratch: &mut [f32]| {
            y.chunks_mut(classes).zip(chances.chunks(pairs)).for_each(|(p, chances)| couple(chances, p, scratch));
        })
    }
}

/// Minimises `p·Qp` over distributions `p`, one coordinate at a time.
fn couple(chances: &[f32], p: &mut [f32], scratch: &mut [f32]) {
    let classes = p.len();
    let (q, qp) = scratch.split_at_mut(classes * classes);
    q.fill(0.0);
    let mut chances = chances.iter();
    for first in 0..classes {
        for (second, chance) in (first + 1..classes).zip(&mut chances) {
            q[first * classes + first] += (1.0 - chance) * (1.0 - chance);
            q[second * classes + second] += chance * chance;
            q[first * classes + second] = -chance * (1.0 - chance);
            q[second * classes + first] = -chance * (1.0 - chance);
        }
    }
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    p.fill(1.0 / classes as f32);
    for _ in 0..MAX_SWEEPS {
        qp.iter_mut().zip(q.chunks(classes)).for_each(|(qp, row)| *qp = dot(row, p));
        let mut pqp = dot(p, qp);
        if !qp.iter().any(|qp| (qp - pqp).abs() >= 0.005 / classes as f32) {
            break;
        }
        // `p` is brought back to a sum of 1 only after the sweep. Until then it, and all that follows from it, is too large.
        let mut total = 1.0;
        for (class, row) in q.chunks(classes).enumerate() {
            let step = (pqp / total - qp[class]) / row[class];
            pqp += step * (step * row[class] + 2.0 * qp[class]);
            qp.iter_mut().zip(row).for_each(|(qp, q)| *qp += step * q);
            p[class] += step;
            total += step;
        }
        p.iter_mut().for_each(|p| *p /= total);
    }
}
