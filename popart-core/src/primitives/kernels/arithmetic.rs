//! Kernels for maps, reductions, functions of lines, and random bits.

use popart_kernels::lines::{LineFunction, Lines};
use popart_kernels::map::{Formula, Map, Source};
use popart_kernels::random::random_bits;
use popart_kernels::reduce::Reduce;
use popart_kernels::{Isa, Layout, ThreadPool};

use crate::primitives::{Function, Primitive, Reduction};
use crate::program::{Kernel, Operands};
use crate::types::{Result, TensorInfo};

pub fn map(function: Function, operands: &[TensorInfo], result: &TensorInfo, isa: Isa) -> Map {
    let mut formula = Formula::new(result.elements(), isa);
    let input = |x: &TensorInfo| formula.input(x.data_type(), &Layout::contiguous(x.shape()).broadcast(result.shape()));
    let inputs: Vec<_> = operands.iter().map(input).collect();
    let value = formula.apply(function, &inputs);
    formula.output(value);
    Map::new(formula)
}

/// A map's inputs, given a task's reads and the writes that they share.
pub fn sources<'a>(
    reads: &[&'a [u8]],
    shared: impl Iterator<Item = Option<usize>>,
) -> impl Iterator<Item = Source<'a>> {
    reads.iter().zip(shared).map(|(&bytes, shared)| shared.map_or(Source::Bytes(bytes), Source::Output))
}

impl Kernel for Map {
    fn run(&self, Operands { reads, shared, writes, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.bind(sources(reads, shared.iter().copied()), writes.iter_mut().map(|bytes| &mut **bytes)).run(pool);
        Ok(())
    }

    fn shares(&self, read: usize, write: usize) -> bool {
        self.may_share(read, write)
    }
}

pub fn reduce(reduction: Reduction, x: &TensorInfo, axes: &[usize], isa: Isa) -> Reduce {
    let mut formula = Formula::new(x.elements(), isa);
    let value = formula.input(x.data_type(), &Layout::contiguous(x.shape()));
    Reduce::new(reduction, formula, value, x.shape(), axes)
}

impl Kernel for Reduce {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.run(pool, operands.reads.iter().copied(), operands.writes[0], operands.scratch);
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes()
    }
}

/// The kernel of a primitive that works on each line along one axis of `x`.
pub fn lines(primitive: &Primitive, x: &TensorInfo, isa: Isa) -> Lines {
    let (function, axis) = match *primitive {
        Primitive::ArgReduce { largest, axis, last } => (LineFunction::ArgReduce { largest, last }, axis),
        Primitive::Scan { reduction, axis } => (LineFunction::Scan(reduction), axis),
        Primitive::Sort { axis, descending } => (LineFunction::Sort { descending }, axis),
        Primitive::Softmax { axis, log } => (LineFunction::Softmax { log }, axis),
        Primitive::Normalize { epsilon, centre } => {
            (LineFunction::Normalize { epsilon: epsilon.get(), centre }, x.rank() - 1)
        }
        _ => unreachable!("{primitive:?} doesn't work by lines"),
    };
    Lines::new(function, x.data_type(), x.shape(), axis, isa)
}

impl Kernel for Lines {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.run(pool, operands.reads[0], operands.writes[0], operands.scratch, None);
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes()
    }
}

pub struct RandomBits;

impl Kernel for RandomBits {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        random_bits(pool, bytemuck::pod_read_unaligned(operands.reads[0]), operands.writes[0]);
        Ok(())
    }
}
