//! Kernels for maps, reductions, functions of lines, and random bits.

use popart_kernels::lines::{LineFunction, Lines};
use popart_kernels::map::{Formula, Map, Source, Value};
use popart_kernels::random::random_bits;
use popart_kernels::reduce::Reduce;
use popart_kernels::{Isa, ThreadPool};

use crate::primitives::Primitive;
use crate::program::{Computation, Kernel, Operands, Operation, Term};
use crate::types::{Result, TensorInfo};

/// A computation's formula as the kernels take it, and its first output.
pub fn formula(computation: &Computation, isa: Isa) -> (Formula, Value) {
    let Computation { operation, views, result, formula: terms, .. } = computation;
    let length =
        if let Operation::Reduce { shape, .. } = operation { shape.iter().product() } else { result.elements() };
    let (mut formula, mut values) = (Formula::new(length, isa), Vec::<Value>::new());
    for term in &terms.terms {
        values.push(match term {
            Term::Read(index) => formula.input(views[*index].data_type, &views[*index].layout),
            Term::Root => formula.root(result.data_type()),
            Term::Constant(data_type, element) => formula.constant(*data_type, element),
            Term::Apply(function, it) => formula.apply(*function, &Vec::from_iter(it.iter().map(|&term| values[term]))),
        });
    }
    let first = terms.outputs[0];
    match operation {
        Operation::Map => formula.output(values[first]),
        Operation::Reduce { .. } => {}
        // The first write holds the operation's result already.
        _ if terms.terms[first] == Term::Root => {}
        _ => formula.output_to_root(values[first]),
    }
    terms.outputs[1..].iter().for_each(|&output| formula.output(values[output]));
    (formula, values[first])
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

    fn can_run_in_place(&self, read: usize, write: usize) -> bool {
        self.may_share(read, write)
    }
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
        Primitive::Scan { scan, axis } => (LineFunction::Scan(scan), axis),
        Primitive::Sort { axis, descending, count } => {
            (LineFunction::Sort { descending, count: count.unwrap_or(x.shape()[axis]) }, axis)
        }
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
