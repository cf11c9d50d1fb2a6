//! The statements of a tile program.

use std::mem;
use std::panic::Location;

use super::{ComputeSet, TileGraph};
use crate::ir::{Graph, Kind, Slot, Tensor};
use crate::tiles::View;
use crate::tiles::code::{Callee, Footprint, Line, Sequence, Statement, expanded};
use crate::trace::{self, Expansion, Settings};
use crate::types::{DataType, Error, Result, TensorInfo, ensure};

/// The deepest that loops and branches can nest.
const MAX_DEPTH: usize = 64;

/// Statements.
impl TileGraph {
    /// Runs a compute set, with all the vertices that it has when the graph is finished.
    #[track_caller]
    pub fn execute(&mut self, set: ComputeSet) {
        let line = Location::caller();
        self.attempt(|graph| graph.set(set).map(|index| graph.push(Statement::Execute(index), line)));
    }

    /// Copies elements to a view of the same type and as many. Where the two overlap, all are read before any is
    /// written.
    #[track_caller]
    pub fn copy(&mut self, from: &View, to: &View) {
        let line = Location::caller();
        self.attempt(|graph| graph.push_copy(from, to, line));
    }

    /// Runs the statements that `body` adds, `count` times.
    #[track_caller]
    pub fn repeat(&mut self, count: usize, body: impl FnOnce(&mut Self)) {
        let body = self.block(body);
        self.push(Statement::Repeat(count, body), Location::caller());
    }

    /// Runs the statements that `body` adds for as long as `condition`, one `bool`, is true before a round.
    #[track_caller]
    pub fn repeat_while(&mut self, condition: &View, body: impl FnOnce(&mut Self)) {
        let line = Location::caller();
        let Some((variable, staged)) = self.attempt(|graph| graph.stage_condition(condition, line)) else { return };
        let body = self.block(|graph| {
            body(graph);
            graph.attempt(|graph| graph.push_copy(condition, &staged, line));
        });
        self.push(Statement::While(variable, body), line);
    }

    /// Runs the statements that `then` adds if `condition`, one `bool`, is true, and otherwise those of `otherwise`.
    #[track_caller]
    pub fn if_else(&mut self, condition: &View, then: impl FnOnce(&mut Self), otherwise: impl FnOnce(&mut Self)) {
        let line = Location::caller();
        let Some((variable, _)) = self.attempt(|graph| graph.stage_condition(condition, line)) else { return };
        let (then, otherwise) = (self.block(then), self.block(otherwise));
        self.push(Statement::If(variable, then, otherwise), line);
    }

    /// Waits while the host function that the session connects to `handle` reads `inputs` and writes `outputs`.
    #[track_caller]
    pub fn call_host<'a>(
        &mut self,
        handle: &str,
        inputs: impl IntoIterator<Item = &'a View>,
        outputs: impl IntoIterator<Item = &'a View>,
    ) {
        let line = Location::caller();
        self.attempt(|graph| {
            let outputs: Vec<_> = outputs.into_iter().collect();
            let infos = outputs.iter().map(|output| output.info()).collect();
            let results = graph.push_call(Callee::Host(handle.into()), inputs, infos, line)?;
            results.iter().zip(outputs).try_for_each(|(result, output)| graph.push_copy(result, output, line))
        });
    }

    /// Runs graph code on views, and gives its results as new variables, which the device maps.
    ///
    /// For example, `let [total] = graph.call_ops([&parts], |[parts]| [sum(parts)]);`.
    #[track_caller]
    pub fn call_ops<const N: usize, const M: usize>(
        &mut self,
        inputs: [&View; N],
        body: impl FnOnce([Tensor; N]) -> [Tensor; M],
    ) -> [View; M] {
        let line = Location::caller();
        let results = self.attempt(|graph| {
            inputs.iter().try_for_each(|input| graph.own(input).map(drop))?;
            let ops = trace::trace(Settings::default(), || {
                let tensors = std::array::from_fn(|index| trace::input(&index.to_string(), inputs[index].info()));
                trace::marked(graph.marks, || body(tensors)).into_iter().for_each(|result| trace::output("", result));
            })?;
            // The device isn't known yet, so the ops are kept as they are.
            check_is_plain(&expanded(&ops, Expansion::All)?)?;
            let infos = ops.port_infos(&ops.outputs);
            graph.push_call(Callee::Ops(Box::new(ops)), inputs, infos, line)
        });
        let mut results = results.into_iter().flatten();
        std::array::from_fn(|_| results.next().unwrap_or_else(View::missing))
    }

    fn push(&mut self, statement: Statement, line: Line) {
        self.code.statements.push((statement, line));
    }

    fn push_copy(&mut self, from: &View, to: &View, line: Line) -> Result<()> {
        let (from, to) = (self.own(from)?.clone(), self.own(to)?.clone());
        let fits = from.info.data_type() == to.info.data_type() && from.info.elements() == to.info.elements();
        ensure!(fits, "{} can't be copied to {}", from.info, to.info);
        let written = Footprint::new([], to.regions()).writes;
        let distinct: usize = written.values().flat_map(|ranges| ranges.iter()).map(|range| range.len()).sum();
        ensure!(distinct == to.info.elements(), "the destination has an element more than once");
        self.push(Statement::Copy(from, to), line);
        Ok(())
    }

    /// Gives the results.
    fn push_call<'a>(
        &mut self,
        callee: Callee,
        inputs: impl IntoIterator<Item = &'a View>,
        results: Vec<TensorInfo>,
        line: Line,
    ) -> Result<Vec<View>> {
        let inputs = inputs.into_iter().map(|input| Ok(self.stage(input, line)?.0)).collect::<Result<_>>()?;
        let (outputs, views) = results.into_iter().map(|info| self.add("result", info, false, Some(line))).unzip();
        self.push(Statement::Call(callee, inputs, outputs), line);
        Ok(views)
    }

    /// Copies a view to a variable of its own. If it was all of a variable, the planner drops the copy.
    fn stage(&mut self, view: &View, line: Line) -> Result<(usize, View)> {
        let (variable, staged) = self.add("argument", view.info(), false, Some(line));
        self.push_copy(view, &staged, line)?;
        Ok((variable, staged))
    }

    fn stage_condition(&mut self, condition: &View, line: Line) -> Result<(usize, View)> {
        let info = &self.own(condition)?.info;
        let is_flag = info.data_type() == DataType::Bool && info.elements() == 1;
        ensure!(is_flag, "the condition must be one bool, not {info}");
        self.stage(condition, line)
    }

    #[track_caller]
    fn block(&mut self, body: impl FnOnce(&mut Self)) -> Sequence {
        if self.depth == MAX_DEPTH {
            let error = Error::new(format!("loops and branches are nested more than {MAX_DEPTH} deep"));
            self.fail(error, Location::caller());
            return Vec::new();
        }
        let outer = mem::take(&mut self.code.statements);
        self.depth += 1;
        body(self);
        self.depth -= 1;
        mem::replace(&mut self.code.statements, outer)
    }
}

/// Tile code is grown after the passes that deal with variables, modes and gradients.
fn check_is_plain(ops: &Graph) -> Result<()> {
    ops.nodes.iter().try_for_each(|node| match &node.kind {
        Kind::Variable(_) | Kind::Assign(_) | Kind::Mode | Kind::Gradient => {
            let text = "ops in tile code can't use weights, random numbers, the training mode or `grad`";
            Err(Error::new(text).at(&node.origin))
        }
        Kind::Control(control) => control.graphs().iter().try_for_each(|graph| check_is_plain(graph)),
        _ => Ok(()),
    })
}
