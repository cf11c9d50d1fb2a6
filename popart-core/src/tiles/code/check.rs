//! Static checks of tile code: races, unmapped variables, writes to constants and reads of unwritten elements.
//!
//! The last is a definite-assignment analysis, over ranges of elements.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::footprint::Touched;
use super::vertex::Edge;
use super::{Footprint, Line, Sequence, Statement, TileCode, TileVariable, Usage, at};
use crate::types::{Error, Result};

impl TileCode {
    /// Checks the code, and notes how each variable is written.
    pub fn check(&mut self) -> Result<()> {
        self.check_as_it_is().or_else(|_| {
            // A spread vertex is checked as a whole, but its error names the part that is at fault.
            for set in self.sets.iter_mut().filter_map(Arc::get_mut).filter(|set| set.spread.is_some()) {
                (set.vertices, set.spread) = (set.on_tiles().map(Cow::into_owned).collect(), None);
            }
            self.check_as_it_is()
        })
    }

    fn check_as_it_is(&mut self) -> Result<()> {
        self.sets.iter().try_for_each(|set| set.check_races(&self.variables))?;
        let mut uses = vec![Usage::default(); self.variables.len()];
        self.check_uses(&self.statements, false, &mut uses)?;

        let constants = (0..self.variables.len()).filter(|&variable| self.variables[variable].constant.is_some());
        let given = self.inputs.iter().copied().chain(constants).map(|variable| self.whole(variable));
        let mut written = Footprint::new([], given).writes;
        self.check_reads(&self.statements, Nesting::None, &mut written, &mut uses)?;
        for &output in &self.outputs {
            if let Some(element) = first_unwritten(&written, output, &self.whole(output).elements) {
                let variable = &self.variables[output];
                let when = if uses[output].is_written_in_branch { " when a branch isn't taken" } else { "" };
                let error = Error::new(format!("{} is left unwritten{when}", variable.element(element)));
                return Err(variable.line.into_iter().fold(error, at));
            }
        }
        self.variables.iter_mut().zip(uses).for_each(|(variable, usage)| variable.usage = usage);
        Ok(())
    }

    /// What a statement touches itself, leaving out the statements inside it.
    pub fn footprint(&self, statement: &Statement) -> Cow<'_, Footprint> {
        let whole = |variables: &[usize]| variables.iter().map(|&variable| self.whole(variable)).collect::<Vec<_>>();
        Cow::Owned(match statement {
            Statement::Execute(set) => return Cow::Borrowed(self.sets[*set].footprint()),
            Statement::Copy(from, to) => Footprint::new(from.regions(), to.regions()),
            Statement::Repeat(..) => Footprint::default(),
            Statement::While(condition, _) | Statement::If(condition, ..) => Footprint::new(whole(&[*condition]), []),
            Statement::Call(_, inputs, outputs) => Footprint::new(whole(inputs), whole(outputs)),
        })
    }

    /// Checks that what is used is mapped, and that no constant is written.
    fn check_uses(&self, statements: &Sequence, is_branch: bool, uses: &mut [Usage]) -> Result<()> {
        for (statement, line) in statements {
            let footprint = self.footprint(statement);
            for &index in footprint.reads.keys().chain(footprint.writes.keys()) {
                if !std::mem::replace(&mut uses[index].is_used, true)
                    && let Some(text) = unmapped(&self.variables[index])
                {
                    return Err(self.blame(statement, line, |edge| edge.region.variable == index, &text));
                }
            }
            for &index in footprint.writes.keys() {
                if self.variables[index].constant.is_some() {
                    let text = format!("writes {}, which is constant", self.variables[index]);
                    let writes_it = |edge: &Edge<'_>| edge.direction.writes() && edge.region.variable == index;
                    return Err(self.blame(statement, line, writes_it, &text));
                }
                uses[index].is_written = true;
                uses[index].is_written_in_branch |= is_branch;
            }
            match statement {
                Statement::Repeat(_, body) => self.check_uses(body, is_branch, uses)?,
                Statement::While(_, body) => self.check_uses(body, true, uses)?,
                Statement::If(_, a, b) => [a, b].into_iter().try_for_each(|body| self.check_uses(body, true, uses))?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks that what is read has been written, and adds to `written` what is sure to be.
    fn check_reads(&self, body: &Sequence, nesting: Nesting, written: &mut Touched, uses: &mut [Usage]) -> Result<()> {
        for (statement, line) in body {
            let footprint = self.footprint(statement);
            for (&index, ranges) in &footprint.reads {
                let Some(element) = ranges.iter().find_map(|it| first_unwritten(written, index, it)) else { continue };
                // Conditions may guarantee a write that this analysis can't prove, so zero the variable instead.
                if uses[index].is_written_in_branch || (uses[index].is_written && nesting == Nesting::BranchInLoop) {
                    uses[index].needs_zeros = true;
                    continue;
                }
                let text = format!("reads {}, which nothing has written", self.variables[index].element(element));
                let reads_it = |Edge { direction, region, .. }: &Edge<'_>| {
                    direction.reads() && region.variable == index && region.elements.contains(&element)
                };
                return Err(self.blame(statement, line, reads_it, &text));
            }
            for (&index, ranges) in &footprint.writes {
                written.entry(index).or_default().extend(ranges.iter().cloned());
            }
            let mut after = |body: &Sequence, nesting| {
                let mut written = written.clone();
                self.check_reads(body, nesting, &mut written, uses).map(|()| written)
            };
            match statement {
                Statement::Repeat(0, _) => {}
                Statement::Repeat(_, body) => self.check_reads(body, nesting.max(Nesting::Loop), written, uses)?,
                // The body may never run, so its writes don't count afterwards.
                Statement::While(_, body) => _ = after(body, nesting.in_branch().max(Nesting::Loop))?,
                Statement::If(_, a, b) => {
                    *written = common(after(a, nesting.in_branch())?, &after(b, nesting.in_branch())?)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// An error whose text follows the name of a statement, or of the first field in it that is at fault.
    fn blame(&self, statement: &Statement, line: Line, is_at_fault: impl Fn(&Edge<'_>) -> bool, text: &str) -> Error {
        if let Statement::Execute(set) = *statement
            && let Some(edge) = self.sets[set].edges().find(is_at_fault)
        {
            return edge.blame(text);
        }
        at(Error::new(format!("this statement {text}")), line)
    }
}

/// What is around a statement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Nesting {
    None,
    Loop,
    /// It may not run until a later round.
    BranchInLoop,
}

impl Nesting {
    fn in_branch(self) -> Self {
        if self == Self::None { self } else { Self::BranchInLoop }
    }
}

fn first_unwritten(written: &Touched, variable: usize, range: &Range<usize>) -> Option<usize> {
    match written.get(&variable) {
        Some(ranges) => ranges.gaps(range).next().map(|gap| gap.start),
        None => range.clone().next(),
    }
}

fn common(a: Touched, b: &Touched) -> Touched {
    a.into_iter().filter_map(|(index, a)| Some((index, a.intersection(b.get(&index)?).collect()))).collect()
}

/// Says what of a variable is unmapped, if anything is.
fn unmapped(variable: &TileVariable) -> Option<String> {
    let gap = variable.tiles.as_ref()?.gaps(&(0..variable.info.elements())).next()?;
    let what = if gap.len() == variable.info.elements() { "it".into() } else { variable.element(gap.start) };
    let added = variable.line.map_or_else(String::new, |line| format!(", added at {line}"));
    Some(format!("uses {variable}{added}, but {what} isn't mapped to a tile"))
}
