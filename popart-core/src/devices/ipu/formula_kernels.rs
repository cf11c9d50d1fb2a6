//! Host kernels for fused vertices, which give the bits that their functions would give one by one.
//!
//! The host's map does all of a formula at once, unless it draws random bits, or has `f16` terms that are rounded in the
//! chip's own way. Each of those is then a stage of its own.

use std::sync::Arc;

use popart_kernels::{Layout, ThreadPool};

use super::arithmetic::{Decoding, Rounded, Rounder, function_rounds};
use super::stages::{Slot, Stages};
use crate::primitives::{Function, Primitive};
use crate::program::{Computation, Formula, Kernel, Operation, Strided, Term};
use crate::runtime::kernels;
use crate::types::{DataType, TensorInfo};

/// The terms whose results are rounded to `f16`.
pub(super) fn rounded_terms(computation: &Computation) -> Vec<usize> {
    let (terms, types) = (&computation.formula.terms, term_types(computation));
    let rounds = |term: &Term| matches!(term, Term::Apply(function, of) if function_rounds(*function, types[of[0]]));
    (0..terms.len()).filter(|&term| types[term] == DataType::F16 && rounds(&terms[term])).collect()
}

/// The type of each of a formula's terms.
pub(super) fn term_types(Computation { views, result, formula, .. }: &Computation) -> Vec<DataType> {
    let mut types = Vec::<DataType>::new();
    for term in &formula.terms {
        types.push(match term {
            Term::Read(read) => views[*read].data_type,
            Term::Root => result.data_type(),
            Term::Constant(data_type, _) => *data_type,
            Term::Apply(function, operands) => {
                let operands = Vec::from_iter(operands.iter().map(|&operand| types[operand]));
                function.result(&operands).expect("a function takes its operands")
            }
        });
    }
    types
}

/// The kernel of a map, of random bits and what follows from them, or of a reduction.
pub(super) fn formula_kernel(computation: &Computation, rounder: Rounder, pool: &ThreadPool) -> Arc<dyn Kernel> {
    let Computation { operation, views, result, formula, .. } = computation;
    let rounded = if rounder == Rounder::default() { Vec::new() } else { rounded_terms(computation) };
    if *operation == Operation::Map && rounded.is_empty() {
        return kernels::plain(computation, pool);
    }
    let shape = if let Operation::Reduce { shape, .. } = operation { shape } else { result.shape() };
    let mut cutter = Cutter::new(computation, result.with_shape(shape), pool);
    let mut stages = Stages::default();
    if let Operation::Primitive(draw) = operation {
        let kernel = kernels::plain(&Computation::plain(draw, &[views[0].info()], result), pool);
        let root = formula.terms.iter().position(|term| *term == Term::Root).expect("the bits are a term");
        cutter.held[root] = Some(stages.push(kernel, vec![Slot::Read(0)], result.bytes()));
    }
    let (whole, reads) = cutter.part(&formula.outputs, false);
    let pairs = (0..reads.len()).flat_map(|own| (0..formula.outputs.len()).map(move |write| (own, write)));
    let in_place = pairs.filter_map(|(own, write)| match reads[own] {
        Slot::Read(read) if whole.can_run_in_place(own, write) => Some((read, write)),
        _ => None,
    });
    let in_place = in_place.collect();

    for term in rounded {
        let ((wide, reads), halves) = (cutter.part(&[term], true), cutter.info(term));
        let kernel = Arc::new(Rounded::after(wide, reads.len(), halves.elements(), rounder));
        cutter.held[term] = Some(stages.push(kernel, reads, halves.bytes()));
    }
    let (last, reads) = cutter.part(&formula.outputs, false);
    let Operation::Reduce { reduction, axes, .. } = operation else {
        return stages.finish(last, reads, formula.outputs.len(), in_place);
    };
    let (operand, reduce) =
        (cutter.info(formula.outputs[0]), Primitive::Reduce { reduction: *reduction, axes: axes.clone() });
    let reads = vec![stages.push(last, reads, operand.bytes())];
    stages.finish(Rounded::primitive(&reduce, &[operand], result, rounder, pool), reads, 1, Vec::new())
}

/// The kernel of a product of 8-bit floats, given that of the same `product` of `f32`s.
pub(super) fn decoding_kernel(
    computation: &Computation,
    Decoding { formulas, scalars, .. }: &Decoding,
    product: Arc<dyn Kernel>,
    rounder: Rounder,
    pool: &ThreadPool,
) -> Arc<dyn Kernel> {
    let mut stages = Stages::default();
    let decoded = computation.views.iter().zip(formulas).map(|(codes, formula)| {
        let wide = TensorInfo::new(DataType::F32, [codes.layout.count()]);
        let scalar = |&data_type| Strided { data_type, layout: Layout::contiguous(&[]).broadcast(wide.shape()) };
        let codes = Strided::contiguous(&wide.with_data_type(codes.data_type));
        let views = [codes.clone(), codes].into_iter().chain(scalars.iter().map(scalar)).collect();
        let decoder = Computation { formula: formula.clone(), ..Computation::new(Operation::Map, views, wide.clone()) };
        let (kernel, reads) = Cutter::new(&decoder, wide.clone(), pool).part(&formula.outputs, false);
        stages.push(kernel, reads, wide.bytes())
    });
    let decoded = decoded.collect();
    let (halves, singles) = (&computation.result, computation.result.with_data_type(DataType::F32));
    let sums = stages.push(product, decoded, singles.bytes());
    let cast = Rounded::primitive(&Primitive::Map(Function::Cast(DataType::F16)), &[singles], halves, rounder, pool);
    stages.finish(cast, vec![sums], 1, Vec::new())
}

/// Cuts a formula into maps.
struct Cutter<'a> {
    computation: &'a Computation,
    types: Vec<DataType>,
    /// A tensor of as many elements as each term has.
    like: TensorInfo,
    /// For each term, where a stage has left it.
    held: Vec<Option<Slot>>,
    pool: &'a ThreadPool,
}

impl<'a> Cutter<'a> {
    fn new(computation: &'a Computation, like: TensorInfo, pool: &'a ThreadPool) -> Self {
        let types = term_types(computation);
        Self { computation, held: vec![None; types.len()], types, like, pool }
    }

    fn info(&self, term: usize) -> TensorInfo {
        self.like.with_data_type(self.types[term])
    }

    /// The map that computes some terms from the reads and from those that are held, and what it reads. If it `is_wide`,
    /// its one output is left in `f32`.
    fn part(&self, outputs: &[usize], is_wide: bool) -> (Arc<dyn Kernel>, Vec<Slot>) {
        let (all, mut is_needed) = (&self.computation.formula.terms, vec![false; self.types.len()]);
        outputs.iter().for_each(|&output| is_needed[output] = true);
        for (index, term) in all.iter().enumerate().rev() {
            if let (Term::Apply(_, operands), true, None) = (term, is_needed[index], &self.held[index]) {
                operands.iter().for_each(|&operand| is_needed[operand] = true);
            }
        }
        let (mut terms, mut views, mut reads, mut numbers) = (Vec::new(), Vec::new(), Vec::new(), vec![0; all.len()]);
        for (index, term) in all.iter().enumerate().filter(|&(index, _)| is_needed[index]) {
            let mut read = |slot, view| {
                reads.push(slot);
                views.push(view);
                Term::Read(views.len() - 1)
            };
            let term = match (&self.held[index], term) {
                (Some(slot), _) => read(slot.clone(), Strided::contiguous(&self.info(index))),
                (_, &Term::Read(number)) => read(Slot::Read(number), self.computation.views[number].clone()),
                (_, Term::Apply(function, operands)) if is_wide && index == outputs[0] => {
                    let (cast, first) = (Function::Cast(DataType::F32), terms.len());
                    terms.extend(operands.iter().map(|&operand| Term::Apply(cast, [numbers[operand]][..].into())));
                    let function = if matches!(function, Function::Cast(_)) { cast } else { *function };
                    Term::Apply(function, (first..terms.len()).collect())
                }
                (_, Term::Apply(function, operands)) => {
                    Term::Apply(*function, operands.iter().map(|&operand| numbers[operand]).collect())
                }
                (_, other) => other.clone(),
            };
            numbers[index] = terms.len();
            terms.push(term);
        }
        let formula = Formula { terms, outputs: outputs.iter().map(|&output| numbers[output]).collect() };
        let map = Computation { formula, ..Computation::new(Operation::Map, views, self.like.clone()) };
        (kernels::plain(&map, self.pool), reads)
    }
}
