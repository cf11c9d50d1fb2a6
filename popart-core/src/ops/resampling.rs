//! Multiplying axes by sparse matrices that are known while tracing, which is what resizing and its gradient do.

use popart_kernels::conv::nhwc::MIN_CHANNELS;
use popart_kernels::interpolation::{Resampling, Table};

use super::prelude::*;
use crate::ir::Kind;
use crate::trace::Infer;
use crate::types::Result;

/// How many nodes back a convolution is looked for.
const LOOKED_BACK: usize = 32;

/// `x` with each of some axes resampled by its table. It is `f32` or `f64`, unless the tables only copy.
pub(crate) fn resampled(x: Tensor, mut tables: Vec<(usize, Table)>) -> Tensor {
    tables.sort_by_key(|it| it.0);
    let is_spatial = tables.first().is_some_and(|it| it.0 >= 2);
    if !is_spatial || x.dim(1) < MIN_CHANNELS || !follows_window(x) {
        return in_pairs(x, tables, Resample::apply);
    }
    // Convolutions leave their channels last, and want them so. Between them a gather does as well as the kernel if it
    // only copies, and stays in their basic block.
    let only_copies = tables.iter().all(|it| it.1.only_copies());
    let order: Vec<_> = [0].into_iter().chain(2..x.rank()).chain([1]).collect();
    tables.iter_mut().for_each(|it| it.0 -= 1);
    let y = in_pairs(permuted(x, &order), tables, if only_copies { |op, x| op.expand(x) } else { Resample::apply });
    permuted(y, &invert_order(&order))
}

/// Whether `x` comes from a convolution or a pool, through nodes that keep its rank.
fn follows_window(x: Tensor) -> bool {
    let source = |inputs: &[Tensor]| inputs.iter().filter(|it| it.rank() == x.rank()).find_map(|it| it.producer());
    std::iter::successors(x.producer(), |(_, inputs)| source(inputs)).take(LOOKED_BACK).any(|(node, _)| {
        matches!(
            node.kind,
            Kind::Primitive(Primitive::Conv { .. } | Primitive::ConvTranspose { .. } | Primitive::Pool { .. })
        )
    })
}

/// Resamples neighbouring axes together, and first those that shrink the most.
fn in_pairs(x: Tensor, mut tables: Vec<(usize, Table)>, record: fn(Resample, Tensor) -> Tensor) -> Tensor {
    let mut pairs = Vec::new();
    while let Some((axis, table)) = tables.pop() {
        pairs.push(match tables.pop_if(|it| it.0 + 1 == axis) {
            Some((axis, rows)) => (axis, rows, Some(table)),
            None => (axis, table, None),
        });
    }
    let growth = |(_, rows, columns): &(usize, Table, Option<Table>)| {
        [rows].into_iter().chain(columns).map(Table::lengths).map(|[from, to]| to as f64 / from as f64).product::<f64>()
    };
    pairs.sort_by(|a, b| growth(a).total_cmp(&growth(b)));
    pairs.into_iter().fold(x, |x, (axis, rows, columns)| {
        let inner = x.dims()[axis + 1 + usize::from(columns.is_some())..].iter().product();
        record(Resample { axis, plan: Resampling::new(x.data_type(), rows, columns, inner).into() }, x)
    })
}

/// Resamples an axis, and maybe the next.
#[custom_op(signature = (x: T[..]) -> T[..])]
struct Resample {
    axis: usize,
    plan: Planned<Resampling>,
}

impl Infer for Resample {
    fn infer(&self, x: TensorInfo) -> Result<TensorInfo> {
        Ok((self.axis..).zip(self.plan.tables()).fold(x, |x, (axis, table)| x.with_length(axis, table.lengths()[1])))
    }
}

impl Expand for Resample {
    fn expand(&self, x: Tensor) -> Tensor {
        (self.axis..).zip(self.plan.tables()).fold(x, |x, (axis, table)| along(x, axis, table))
    }
}

fn along(x: Tensor, axis: usize, table: &Table) -> Tensor {
    let length = table.lengths()[1];
    let most = (0..length).map(|at| table.taps(at).len()).max().unwrap_or(0);
    // An element with fewer taps than the most reads its first again, with no weight.
    let tap = |index: usize| {
        let taps = || table.taps(index % length);
        taps().nth(index / length).unwrap_or((taps().next().map_or(0, |first| first.0), 0.0))
    };
    let places = |shape: &[usize]| constant_from_fn(TensorInfo::new(DataType::I64, shape), |index| tap(index).0 as f64);
    if table.only_copies() {
        return take_axis(x, places(&[length]), axis, false);
    }
    let shape = [&[most, length], &vec![1; x.rank() - axis - 1][..]].concat();
    let weights = constant_from_fn(x.info().with_shape(&shape), |index| tap(index).1);
    squeezed(summed(take_axis(x, places(&shape[..2]), axis, false) * weights, &[axis]), &[axis])
}

impl Compute for Resample {
    fn scratch(&self, _: TensorInfo) -> Scratch {
        Scratch::new().per_thread::<u8>(self.plan.worker_bytes())
    }

    fn compute(&self, x: Operand<'_>, mut y: OperandMut<'_>) -> Result<()> {
        let (pool, scratch) = x.threads().for_kernel();
        self.plan.run(pool, x.bytes(), y.unzeroed(), scratch);
        Ok(())
    }
}

impl Grad for Resample {
    fn grad(&self, _: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        // The tables may only copy halves, which their transposes must add up.
        let plan = |dy: Tensor| self.plan.transposed(dy.data_type()).into();
        in_full_precision(dy, |dy| Self { axis: self.axis, plan: plan(dy) }.apply(dy))
    }
}

#[cfg(test)]
mod tests {
    use popart_kernels::interpolation::{Resampling, Table};

    use super::Resample;
    use crate::op_check::{OpCheck, noise};
    use crate::ops::{Filter, Interpolation};
    use crate::types::DataType;

    fn table(mode: Interpolation, [from, to]: [usize; 2]) -> Table {
        let scale = from as f64 / to as f64;
        let filter = Filter { mode, cubic: -0.5, stretch: scale.max(1.0), excludes_outside: to % 2 == 0 };
        filter
            .table(
                [from, to],
                |at| if mode == Interpolation::Nearest { (at * scale).floor() } else { at * scale - 0.3 },
            )
            .unwrap()
    }

    #[test]
    fn the_kernel_agrees_with_the_expansion() {
        // These make tasks of several planes and of bands, with either pass first, and every width of block.
        let cases = [
            ([19, 5, 7, 1], [9, 4]),
            ([2, 9, 4, 3], [4, 11]),
            ([1, 3, 2, 87], [7, 3]),
            ([2, 70, 150, 1], [170, 320]),
            ([2, 170, 320, 1], [75, 100]),
        ];
        for (shape, [height, width]) in cases {
            for mode in [Interpolation::Nearest, Interpolation::Linear, Interpolation::Cubic] {
                let (rows, columns) = (table(mode, [shape[1], height]), table(mode, [shape[2], width]));
                let both = Resampling::new(DataType::F32, rows, Some(columns.clone()), shape[3]);
                for (axis, plan) in [(1, both), (2, Resampling::new(DataType::F32, columns, None, shape[3]))] {
                    let (adjoint, x) = (plan.transposed(DataType::F32), noise(&shape, -1.0..1.0));
                    let check = |plan: Resampling| OpCheck::new(Resample { axis, plan: plan.into() });
                    let mut resized = shape;
                    (axis..).zip(plan.tables()).for_each(|(axis, table)| resized[axis] = table.lengths()[1]);
                    check(adjoint).without_gradient().run(noise(&resized, -1.0..1.0)).unwrap();
                    if x.len() < 1000 { check(plan) } else { check(plan).without_gradient() }.run(x).unwrap();
                }
            }
        }
    }
}
