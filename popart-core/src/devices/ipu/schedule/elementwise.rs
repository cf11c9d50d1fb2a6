//! Elementwise work, which runs on the tiles that hold its operands and reads views where they lie.

use popart_kernels::Layout;

use super::builder::{RESULT, SOURCE, Scheduler, TOLERATED_IMBALANCE};
use crate::devices::ipu::costs;
use crate::devices::ipu::cutout::Cutout;
use crate::devices::ipu::formula_kernels::term_types;
use crate::primitives::Function;
use crate::program::{Computation, Term};
use crate::tiles::machine::grid::Grid;
use crate::tiles::machine::mapping::Regions;
use crate::tiles::machine::work::{Access, BufferRef, GridVertices};
use crate::types::{DataType, Dims};

/// A buffer, and the view of it that lines up with the result.
type Input = (BufferRef, Cutout);

impl Scheduler<'_> {
    /// One vertex computes all of a formula, and stores only its outputs.
    pub(super) fn formula(&mut self, computation: &Computation) {
        let (formula, types) = (&computation.formula, term_types(computation));
        let inputs = self.formula_inputs(computation);

        // Each output lies with the operand that it can overwrite, and the work follows the last.
        let homes = Vec::from_iter(formula.outputs.iter().map(|&output| self.home(computation, &types, output)));
        let preferred = homes[homes.len() - 1].and_then(|home| inputs.iter().position(|input| input.0 == home));
        let grid = self.elementwise_grid(&inputs, preferred, RESULT);
        for (write, home) in homes.iter().enumerate().filter(|_| homes.len() > 1) {
            if let Some(home) = home
                .and_then(|home| self.grid_of(home))
                .filter(|it| it.largest() <= TOLERATED_IMBALANCE * grid.largest())
            {
                self.map_once(BufferRef::Write(write), home, true);
            }
        }

        let outputs = Vec::from_iter((0..homes.len()).map(BufferRef::Write));
        let vertices = fused_vertices(formula.terms.iter(), &types, &grid, inputs.len());
        self.push_elementwise(vertices, &inputs, &outputs);
    }

    /// Costs the functions of a reduction's formula, and gives the one tensor that they read, as one of this `shape`.
    pub(super) fn before_reduction(&mut self, computation: &Computation, shape: &[usize]) -> BufferRef {
        let whole = self.reads.iter().position(|read| read.info.elements() == shape.iter().product::<usize>());
        let source = BufferRef::Read(whole.expect("a reduction reads a tensor"));
        self.operand(source).info = self.info(source).with_shape(shape);
        // PopLibs' reductions widen and square as they go.
        let is_costed = |term: &&Term| match term {
            Term::Apply(Function::Mul, operands) => operands[0] != operands[1],
            Term::Apply(function, _) => *function != Function::Cast(DataType::F32),
            _ => false,
        };
        let costed = computation.formula.terms.iter().filter(is_costed);
        if costed.clone().next().is_some() {
            let inputs = self.formula_inputs(computation);
            let grid = self.elementwise_grid(&inputs, None, source);
            self.push_elementwise(fused_vertices(costed, &term_types(computation), &grid, inputs.len()), &inputs, &[]);
        }
        source
    }

    fn formula_inputs(&mut self, computation: &Computation) -> Vec<Input> {
        let reads = computation.first_of_formula()..computation.views.len();
        reads.map(|read| self.input(BufferRef::Read(read), &computation.views[read].layout)).collect()
    }

    /// The read that comes first in a term as it would be written out, of those that it could take the place of.
    fn home(&mut self, computation: &Computation, types: &[DataType], term: usize) -> Option<BufferRef> {
        let mut firsts = Vec::<Option<usize>>::new();
        for earlier in &computation.formula.terms[..=term] {
            firsts.push(match *earlier {
                Term::Read(read) => {
                    let (view, info) = (&computation.views[read], &self.reads[read].info);
                    let is_whole = view.layout.count() == info.elements() && view.layout.is_contiguous();
                    (is_whole && view.data_type.size() == types[term].size()).then_some(read)
                }
                Term::Apply(_, ref operands) => operands.iter().find_map(|&operand| firsts[operand]),
                Term::Root | Term::Constant(..) => None,
            });
        }
        firsts[term].map(BufferRef::Read)
    }

    /// One vertex applies `functions` in turn, to `inputs` that broadcast.
    pub(super) fn map(&mut self, functions: &[Function], inputs: &[BufferRef], to: BufferRef) {
        let (data_type, result) = (self.info(inputs[inputs.len() - 1]).data_type(), self.info(to));
        let inputs = Vec::from_iter(inputs.iter().map(|&buffer| {
            let layout = Layout::contiguous(self.info(buffer).shape()).broadcast(result.shape());
            self.input(buffer, &layout)
        }));
        let grid = self.elementwise_grid(&inputs, None, to);
        let name: String = functions.iter().map(|&function| function_name(function)).collect();
        let cycles = costs::map(functions, data_type, inputs.len(), grid.largest());
        self.push_elementwise(GridVertices::new(&name, data_type, &grid, cycles), &inputs, &[to]);
    }

    /// Tiles write the result from nothing, a vector in each cycle.
    pub(super) fn fill(&mut self, name: &str) {
        let grid = self.elementwise_grid(&[], None, RESULT);
        self.push_elementwise(
            GridVertices::moving(name, self.result.info.data_type(), &grid, costs::copy),
            &[],
            &[RESULT],
        );
    }

    /// Makes a view contiguous: where its reader wants it, or else on the tiles that hold it.
    pub(super) fn copy_view(&mut self, layout: &Layout) {
        let input = [self.input(SOURCE, layout)];
        let name = match &input[0].1 {
            view if !view.is_distinct() => "Broadcast",
            view if view.is_transposed() => "Transpose",
            _ => "Copy",
        };
        let cost = if layout.merged().inner().stride <= 1 { costs::copy } else { costs::transpose };
        let grid = self.elementwise_grid(&input, None, RESULT);
        self.push_elementwise(GridVertices::moving(name, self.result.info.data_type(), &grid, cost), &input, &[RESULT]);
    }

    fn input(&mut self, buffer: BufferRef, layout: &Layout) -> Input {
        (buffer, Cutout::new(layout, self.info(buffer).elements()).expect("a view is a box of its buffer"))
    }

    fn push_elementwise(&mut self, vertices: GridVertices, inputs: &[Input], outputs: &[BufferRef]) {
        let grid = &vertices.grid;
        let reads = inputs.iter().map(|(buffer, view)| {
            let splits = grid.fitted(view.shape()).expect("the grid was fitted to every input");
            self.read(*buffer, view.blocks(grid, &splits))
        });
        let reads: Vec<_> = reads.collect();
        let writes: Vec<_> = outputs.iter().map(|&to| self.write(to, grid.clone())).collect();

        // Large operands that lie elsewhere pass through the exchange a slice at a time.
        let exchanged = reads.iter().chain(&writes).map(|access| self.exchanged_bytes(access)).sum();
        let iterations = self.iterations(exchanged);
        let sliced = |accesses: Vec<Access>| accesses.into_iter().map(|it| it.in_slices(iterations)).collect();
        let vertices = GridVertices { cycles: vertices.cycles.div_ceil(iterations as u64), ..vertices };
        self.push(vertices.repeated(iterations), sliced(reads), sliced(writes));
    }

    /// The most bytes of an access that a tile may have to hold beside its own.
    fn exchanged_bytes(&mut self, access: &Access) -> usize {
        let operand = self.operand(access.buffer);
        match &access.regions {
            Regions::Grid(grid) if operand.mapping.as_ref().is_some_and(|held| held.regions != access.regions) => {
                grid.largest() * operand.info.data_type().size()
            }
            _ => 0,
        }
    }

    /// The layout of the result or of an operand as large, or else a new one. Its blocks are boxes of every input.
    fn elementwise_grid(&mut self, inputs: &[Input], preferred: Option<usize>, to: BufferRef) -> Grid {
        let info = self.info(to);
        let even = self.mapper.even_grid(&info);
        let limit = TOLERATED_IMBALANCE * even.largest();
        let fits =
            |grid: &Grid| grid.largest() <= limit && inputs.iter().all(|(_, it)| grid.fitted(it.shape()).is_some());
        let full =
            preferred.map(|index| &inputs[index]).into_iter().chain(inputs).filter(|(_, view)| view.is_distinct());

        // Prefer a mapping that exists, since it needs no exchange.
        let own = self.grid_of(to).filter(fits);
        let held = || full.clone().filter_map(|(buffer, view)| view.grid(&self.grid_of(*buffer)?)).find(fits);
        if let Some(grid) = own.or_else(held) {
            return grid;
        }
        // Otherwise map an unmapped operand evenly, and follow that, as it may have been staggered.
        let is_new = |(buffer, view): &&Input| {
            let operand = self.operand(*buffer);
            operand.mapping.is_none() && operand.info.elements() == info.elements() && !view.is_transposed()
        };
        let fresh = full.clone().find(is_new).and_then(|&(buffer, _)| {
            self.map_once(buffer, even.clone(), false);
            self.grid_of(buffer)
        });
        let common = || self.mapper.even_grid(&info.with_shape(common_shape(inputs, info.elements())));
        Some(fresh.unwrap_or(even)).filter(fits).unwrap_or_else(common)
    }
}

/// Vertices that compute some terms of a formula in one loop, which is set up once.
fn fused_vertices<'a>(
    mut terms: impl Iterator<Item = &'a Term> + Clone,
    types: &[DataType],
    grid: &Grid,
    inputs: usize,
) -> GridVertices {
    let applied = |term: &Term| match term {
        Term::Apply(function, operands) => Some((*function, types[operands[operands.len() - 1]])),
        _ => None,
    };
    let (functions, elements) = (Vec::from_iter(terms.clone().filter_map(applied)), grid.largest());
    let (draws, data_type) = (terms.any(|term| *term == Term::Root), functions[0].1);
    let cost = |functions: &[Function], data_type| costs::map(functions, data_type, inputs, elements);
    let loops = functions.iter().map(|&(function, data_type)| cost(&[function], data_type) - cost(&[], data_type));
    let drawing = if draws { costs::copy(elements * DataType::U32.size()) - costs::copy(0) } else { 0 };
    let cycles = cost(&[], data_type) + loops.sum::<u64>() + drawing;
    GridVertices::new(&codelet_name(&functions, draws), data_type, grid, cycles).fused(functions.len(), inputs)
}

/// The shape with the fewest axes of which every input's axes are products.
fn common_shape(inputs: &[Input], elements: usize) -> Dims {
    let mut rows = vec![1, elements];
    for (_, view) in inputs {
        rows.extend((0..view.shape().len()).map(|axis| view.shape()[axis..].iter().product::<usize>()));
    }
    rows.sort_unstable();
    rows.dedup();
    rows.windows(2).rev().map(|pair| pair[1] / pair[0]).collect()
}

fn function_name(function: Function) -> String {
    match function {
        Function::Cast(to) | Function::Bitcast(to) => format!("CastTo{}", to.name().to_uppercase()),
        _ => format!("{function:?}"),
    }
}

/// A short formula is called after its functions, and a long one after their number and their kinds.
fn codelet_name(functions: &[(Function, DataType)], draws: bool) -> String {
    const SPELT_OUT: usize = 4;
    let names = functions.iter().map(|&(function, _)| function_name(function));
    let names = Vec::from_iter(draws.then(|| "Random".into()).into_iter().chain(names));
    if names.len() <= SPELT_OUT {
        return names.concat();
    }
    let kinds = (0..names.len()).filter(|&at| !names[at].starts_with("Cast") && !names[..at].contains(&names[at]));
    format!("Map{}({})", names.len(), Vec::from_iter(kinds.map(|at| &*names[at])).join(" "))
}
