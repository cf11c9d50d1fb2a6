//! One program for a range of lengths.
//!
//! As a decoder's cache grows, its program keeps its tasks, and each number in it grows by the same amount with every token.
//! Two neighbouring programs give those slopes. A program that is compiled further along either agrees with them, and so
//! extends the range, or ends it. Within the range, the longest program is shortened, and nothing is traced.
//!
//! That is sound only for a file of standard ops. Their shapes are monotonic or convex in the lengths, and so is the arithmetic
//! on shapes that is folded. What follows a line at two neighbours and at both ends of a range then follows it in between.
//! Every shape in the trace is checked so, and every folded number. Graph code can do anything with a length, and is always
//! traced.

use std::ops::RangeInclusive;
use std::sync::Arc;

use num_integer::gcd;

use super::{Compiled, Compiler, Variant};
use crate::program::{Program, Sizes, Slopes};
use crate::types::TensorInfo;

/// The types and shapes of a model's inputs.
pub type Inputs = Vec<Option<TensorInfo>>;

/// A compiled program, and every length and every number from lengths that its trace had.
#[derive(Clone)]
pub struct Sample {
    pub compiled: Arc<Compiled>,
    pub traced: Arc<[f64]>,
}

/// Input shapes whose lengths grow together, by the least steps that keep them whole.
#[derive(Clone, PartialEq)]
pub struct Line(Vec<i64>);

impl Line {
    /// The line through two sets of inputs, if no length falls while another rises.
    pub fn through(one: &Inputs, other: &Inputs) -> Option<Self> {
        let differences = one.slopes_to(other)?;
        let divisor = differences.iter().fold(0, |divisor, &it| gcd(divisor, it));
        let sign = differences.iter().find(|it| **it != 0)?.signum();
        let line = Self(differences.iter().map(|it| it / divisor * sign).collect());
        (line.0.iter().all(|slope| *slope >= 0) && line.steps(one, other).is_some()).then_some(line)
    }

    /// How many steps lead from one set of inputs to another, if any do.
    fn steps(&self, from: &Inputs, to: &Inputs) -> Option<i64> {
        let (difference, slope) = from.slopes_to(to)?.into_iter().zip(&self.0).find(|(_, slope)| **slope != 0)?;
        Some(difference / slope).filter(|&steps| self.moved(from, steps) == *to)
    }

    /// The inputs so many steps further on.
    pub fn moved(&self, inputs: &Inputs, steps: i64) -> Inputs {
        inputs.moved(&self.0, steps)
    }

    /// How many steps back from some inputs the first length comes to 0.
    fn steps_to_zero(&self, inputs: &Inputs) -> i64 {
        let lengths = inputs.iter().flatten().flat_map(|info| info.shape()).zip(&self.0);
        lengths.filter_map(|(&length, &slope)| (length as i64).checked_div(slope)).min().unwrap_or(0)
    }
}

/// The programs for a stretch of a line. A position is a number of steps from where the line starts, with some length at 0.
#[derive(Clone)]
pub struct Family {
    line: Line,
    /// The positions of its shortest program and of its longest.
    pub range: RangeInclusive<i64>,
    longest: Sample,
    slopes: Arc<FamilySlopes>,
}

struct FamilySlopes {
    program: Slopes,
    outputs: Vec<i64>,
    traced: Vec<f64>,
}

impl Family {
    /// The family of two neighbours on a line, if they differ only in their numbers.
    pub fn of(line: Line, shorter: &Sample, longer: Sample) -> Option<Self> {
        let (from, to) = (&shorter.compiled, &longer.compiled);
        let slopes = FamilySlopes {
            program: Slopes::between(&from.executable.program, &to.executable.program)?,
            outputs: from.output_infos.slopes_to(&to.output_infos)?,
            traced: shorter.traced.iter().zip(&*longer.traced).map(|(from, to)| to - from).collect(),
        };
        let last = line.steps_to_zero(&to.input_infos);
        let family = Self { line, range: last - 1..=last, longest: longer, slopes: Arc::new(slopes) };
        family.predicts(shorter, 1).then_some(family)
    }

    /// The position of some inputs, if they are on its line.
    pub fn position(&self, variant: Variant, inputs: &Inputs) -> Option<i64> {
        let longest = Some(&self.longest.compiled).filter(|longest| longest.variant == variant)?;
        Some(self.range.end() + self.line.steps(&longest.input_infos, inputs)?)
    }

    /// The inputs at a position.
    pub fn inputs_at(&self, position: i64) -> Inputs {
        self.line.moved(&self.longest.compiled.input_infos, position - self.range.end())
    }

    /// It with its range extended to a sample, if that agrees with it.
    pub fn extended(&self, sample: &Sample) -> Option<Self> {
        let position = self.position(sample.compiled.variant, &sample.compiled.input_infos)?;
        let (first, last) = (*self.range.start(), *self.range.end());
        if position <= last {
            return self
                .predicts(sample, last - position)
                .then(|| Self { range: first.min(position)..=last, ..self.clone() });
        }
        let longer = Self { range: first..=position, longest: sample.clone(), ..self.clone() };
        longer.predicts(&self.longest, position - last).then_some(longer)
    }

    /// Whether the longest program, shortened by some steps, is the very one that was compiled there.
    fn predicts(&self, Sample { compiled, traced }: &Sample, steps: i64) -> bool {
        let expected = self.longest.traced.iter().zip(&self.slopes.traced).map(|(it, slope)| it - slope * steps as f64);
        let mut program = Program::clone(self.program());
        traced.len() == self.longest.traced.len()
            && expected.eq(traced.iter().copied())
            && self.longest.compiled.output_infos.moved(&self.slopes.outputs, -steps) == compiled.output_infos
            && self.slopes.program.shorten(self.program(), steps, &mut program).is_some()
            && program == *compiled.executable.program
    }

    fn program(&self) -> &Program {
        &self.longest.compiled.executable.program
    }

    /// Its longest program, which any other is a resized copy of.
    pub fn original(&self) -> Arc<Compiled> {
        self.longest.compiled.clone()
    }

    /// Whether a program is the original or one of its copies.
    pub fn has(&self, compiled: &Compiled) -> bool {
        Arc::ptr_eq(&compiled.executable.plan, &self.longest.compiled.executable.plan)
    }

    /// Makes one of its programs into that for some inputs in its range. After a failure, the program is of no more use.
    pub fn resize(&self, compiled: &mut Compiled, inputs: &Inputs, compiler: &Compiler) -> Option<()> {
        let steps = self.range.end() - self.position(compiled.variant, inputs).filter(|it| self.range.contains(it))?;
        let (executable, pool) = (&mut compiled.executable, compiler.setup.device.pool().ok()?);
        self.slopes.program.shorten(self.program(), steps, Arc::make_mut(&mut executable.program))?;
        debug_assert!(executable.program.verify().is_ok());
        executable.resize(self.slopes.program.tasks(), |computation| compiler.backend.kernel(computation, pool))?;
        compiled.input_infos.clone_from(inputs);
        compiled.output_infos = self.longest.compiled.output_infos.moved(&self.slopes.outputs, -steps);
        Some(())
    }
}
