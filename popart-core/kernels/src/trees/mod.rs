//! Ensembles of decision trees.
//!
//! A descent is a chain of dependent loads, whose branches no processor can predict. So it has no branches here, and several
//! run interleaved, as in VPred (Asadi, Lin and de Vries, 2014): rows through one tree, or trees for one row.

use std::ops::Add;

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use crate::DataType;

/// How many descents are interleaved.
pub const LANES: usize = 8;

/// Trees whose leaves each have weights for some neighbouring targets.
#[derive(Clone, Copy, Debug)]
pub struct Forest<'a> {
    /// `F32` or `F64`: that of the features, the bounds, the weights and the results.
    pub data_type: DataType,
    /// Four words of that width for each: the floats `low` and `high`, and the integers `feature` and `next`.
    ///
    /// A row goes on to node `next + 1` if `low <= row[feature] <= high`, and otherwise to node `next`. A leaf's `low` is NaN
    /// and its `next` is itself, so rows stay there. Its `high` is an integer, the leaf's number.
    pub nodes: &'a [u8],
    /// Each tree's first node, and its depth.
    pub roots: &'a [[u32; 2]],
    /// Each leaf's first target.
    pub targets: &'a [u32],
    /// A row for each leaf.
    pub weights: &'a [u8],
    /// Whether a target takes the largest of its weights, and not their sum.
    pub takes_max: bool,
}

impl Forest<'_> {
    /// Fills each of so many `rows` of `y` with the combined weights of the leaves that the row of `x` reaches.
    ///
    /// Trees are combined in their order, so a row's result doesn't depend on the other rows.
    ///
    /// # Panics
    ///
    /// If a table refers to what isn't there.
    pub fn predict(&self, rows: usize, x: &[u8], y: &mut [u8]) {
        match self.data_type {
            DataType::F32 => self.predict_as::<f32>(rows, cast_slice(x), cast_slice_mut(y)),
            DataType::F64 => self.predict_as::<f64>(rows, cast_slice(x), cast_slice_mut(y)),
            other => panic!("a forest can't be of {other}"),
        }
    }

    fn predict_as<T: Real>(&self, rows: usize, x: &[T], y: &mut [T]) {
        y.fill(if self.takes_max { T::LOWEST } else { T::zeroed() });
        match self.takes_max {
            true => self.combine(rows, x, y, |a, b| if b > a { b } else { a }),
            false => self.combine(rows, x, y, T::add),
        }
    }

    fn combine<T: Real>(&self, rows: usize, x: &[T], y: &mut [T], with: impl Fn(T, T) -> T) {
        if rows == 0 || self.targets.is_empty() {
            return;
        }
        let weights: &[T] = cast_slice(self.weights);
        let (targets, width) = (y.len() / rows, weights.len() / self.targets.len());
        let first = |row: usize, leaf: usize| row * targets + self.targets[leaf] as usize;
        let add = |y: &mut T, weight: T| *y = with(*y, weight);
        // Shallow trees spend as long here as on the way down, so each case has a loop of its own.
        match (targets, width) {
            (1, _) => self.visit(rows, x, |row, leaf| add(&mut y[row], weights[leaf])),
            (_, 1) => self.visit(rows, x, |row, leaf| add(&mut y[first(row, leaf)], weights[leaf])),
            _ => self.visit(rows, x, |row, leaf| {
                let pairs = y[first(row, leaf)..][..width].iter_mut().zip(&weights[leaf * width..]);
                pairs.for_each(|(y, &weight)| add(y, weight));
            }),
        }
    }

    /// Calls `reach(row, leaf)` for each row and tree.
    fn visit<T: Real>(&self, rows: usize, x: &[T], mut reach: impl FnMut(usize, usize)) {
        let (nodes, features) = (cast_slice::<_, T>(self.nodes).as_chunks().0, x.len() / rows);
        // A tree stays in the cache while all the rows go through it.
        let together = rows - rows % LANES;
        for &[root, depth] in self.roots.iter().filter(|_| together > 0) {
            for first in (0..together).step_by(LANES) {
                let leaves = descend(nodes, [root as usize; LANES], depth, &x[first * features..], features);
                (first..).zip(leaves).for_each(|(row, leaf)| reach(row, leaf));
            }
        }
        for row in together..rows {
            for trees in self.roots.chunks(LANES) {
                let starts = std::array::from_fn(|lane| trees[lane.min(trees.len() - 1)][0] as usize);
                let depth = trees.iter().fold(0, |deepest, tree| tree[1].max(deepest));
                let leaves = descend(nodes, starts, depth, &x[row * features..], 0);
                leaves[..trees.len()].iter().for_each(|&leaf| reach(row, leaf));
            }
        }
    }
}

/// The numbers of the leaves that are reached from some nodes. Each lane's row of `x` starts `stride` after the one before.
#[inline(always)]
fn descend<T: Real>(nodes: &[[T; 4]], mut at: [usize; LANES], depth: u32, x: &[T], stride: usize) -> [usize; LANES] {
    for _ in 0..nodes.len().min(depth as usize) {
        let mut moved = 0;
        for (lane, at) in at.iter_mut().enumerate() {
            let [low, high, feature, next] = &nodes[*at];
            let value = x[lane * stride + feature.index()];
            let next = next.index() + usize::from((*low <= value) & (value <= *high));
            moved |= next ^ std::mem::replace(at, next);
        }
        if moved == 0 {
            break;
        }
    }
    at.map(|node| nodes[node][1].index())
}

trait Real: Pod + PartialOrd + Add<Output = Self> {
    const LOWEST: Self;

    /// The integer that has its bits.
    fn index(self) -> usize;
}

impl Real for f32 {
    const LOWEST: Self = Self::NEG_INFINITY;

    fn index(self) -> usize {
        cast::<_, u32>(self) as usize
    }
}

impl Real for f64 {
    const LOWEST: Self = Self::NEG_INFINITY;

    fn index(self) -> usize {
        cast::<_, u64>(self) as usize
    }
}
