//! The op that takes rows down a forest.

use popart_kernels::trees::{Forest, LANES};
use popart_macros::custom_op;

use crate::host::{Compute, Operand, OperandMut};
use crate::onnx::operators::prelude::*;
use crate::trace::{Expand, Infer, repeat};

/// The most rows that go through one tree before the next, and how many such blocks a smaller batch is cut into.
const MAX_BLOCK: usize = 512;
const BLOCKS: usize = 8;

/// For each row and target, the sum or the largest of the weights of the leaves that the row reaches. The tables are those of
/// a [`Forest`].
#[custom_op(
    signature = <T: Float>(x: T[rows, features], nodes: T[count, 4], roots: u32[trees, 2], firsts: u32[leaves], weights: T[leaves, width]) -> _,
    no_grad,
)]
pub(super) struct TraverseTrees {
    pub targets: usize,
    /// That of the deepest tree.
    pub depth: usize,
    pub takes_max: bool,
}

impl Infer for TraverseTrees {
    fn infer(&self, (x, ..): (TensorInfo, TensorInfo, TensorInfo, TensorInfo, TensorInfo)) -> Result<TensorInfo> {
        ensure!(matches!(x.data_type(), DataType::F32 | DataType::F64), "it takes f32 or f64, and not {x}");
        Ok(x.with_length(1, self.targets))
    }
}

/// All rows go down all trees at once, a level at a time.
impl Expand for TraverseTrees {
    fn expand(&self, (x, nodes, roots, firsts, weights): Self::Inputs) -> Tensor {
        let (rows, trees, width) = (x.dim(0), roots.dim(0), weights.dim(1));
        let column = |table, at| squeezed(sliced(table, 1, at, 1), &[1]);
        let word = if x.data_type() == DataType::F64 { DataType::I64 } else { DataType::I32 };
        let field = |at, places| take_axis(column(nodes, at), places, 0, false);
        let index = |at, places| converted(bitcast(field(at, places), word), DataType::I64);
        let step = |places| {
            let value = gather_elements(x, index(2, places), 1, false);
            let is_inside = less_equal(field(0, places), value) & less_equal(value, field(1, places));
            index(3, places) + converted(is_inside, DataType::I64)
        };
        let starts = broadcasted(converted(column(roots, 0), DataType::I64), &[rows, trees]);
        let leaves = index(1, if self.depth == 0 { starts } else { repeat(self.depth, starts, step) });
        let first = reshaped(converted(take_axis(firsts, leaves, 0, false), DataType::I64), &[rows, trees, 1]);
        let [places, values] = [first + iota(DataType::I64, width, 0), take_axis(weights, leaves, 0, false)]
            .map(|it| reshaped(it, &[rows, trees * width]));
        let (start, reduction) =
            if self.takes_max { (f64::NEG_INFINITY, Reduction::Max) } else { (0.0, Reduction::Sum) };
        scatter_elements(filled(&x.info().with_length(1, self.targets), start), places, values, 1, Some(reduction))
    }
}

impl Compute for TraverseTrees {
    fn compute(
        &self,
        (x, nodes, roots, firsts, weights): (Operand<'_>, Operand<'_>, Operand<'_>, Operand<'_>, Operand<'_>),
        mut y: OperandMut<'_>,
    ) -> Result<()> {
        let (data_type, features) = (x.data_type(), x.shape()[1]);
        let block = x.shape()[0].div_ceil(BLOCKS).next_multiple_of(LANES).min(MAX_BLOCK);
        crate::with_type!(data_type, T in [f32, f64] => {
            let [nodes, weights] = [nodes.as_slice::<T>()?, weights.as_slice()?].map(bytemuck::cast_slice);
            let (roots, targets) = (roots.as_slice()?.as_chunks().0, firsts.as_slice()?);
            let (forest, x) = (Forest { data_type, nodes, roots, targets, weights, takes_max: self.takes_max }, x.as_slice::<T>()?);
            y.for_each_chunk(block * self.targets, |start, y: &mut [T]| {
                let rows = y.len() / self.targets;
                let x = &x[start / self.targets * features..][..rows * features];
                forest.predict(rows, bytemuck::cast_slice(x), bytemuck::cast_slice_mut(y));
            })
        })
    }
}
