//! Finding inputs that an op accepts.
//!
//! A shape rule takes shapes that are partly unknown, and refuses only what is certainly wrong. So each type, rank and
//! length can be chosen in turn, as the first candidate that the rule doesn't refuse.

use std::ops::Range;

use fastrand::Rng;

use super::case::Case;
use crate::ir::{Attributes, Schema};
use crate::shape::{Dim, Shape};
use crate::types::{DataType, Error, Result, TensorData, TensorInfo, bail, catch_panic, ensure};

/// What only `Infer` or an expansion refuses is found by trial.
const ATTEMPTS: usize = 64;
const MAX_RANK: usize = 6;
const MAX_LENGTH: usize = 4096;
const MAX_ELEMENTS: usize = 1 << 17;
/// The most optional inputs that are given.
const MAX_OPTIONAL: usize = 8;
const COMMON_TYPES: [DataType; 5] = [DataType::F32, DataType::I64, DataType::I32, DataType::U32, DataType::Bool];

/// What a case is to try.
#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    /// Nothing special.
    Plain,
    /// No optional input.
    Fewest,
    /// Only this one of the optional inputs.
    Only(usize),
    /// Later inputs with fewer axes, and with lengths of 1.
    Broadcast,
    /// A first axis of length 0.
    Empty,
    /// Whole numbers, which bring zeros and ties, and negative integers.
    Whole,
}

/// An aim, the rank that inputs would rather have, and about how many elements.
type Plan = (Aim, usize, usize);

const PLANS: [Plan; 9] = [
    (Aim::Plain, 2, 20),
    (Aim::Fewest, 1, 7),
    (Aim::Plain, 3, 100),
    (Aim::Fewest, 2, 1),
    (Aim::Broadcast, 3, 100),
    (Aim::Whole, 2, 50),
    (Aim::Empty, 2, 20),
    (Aim::Plain, 2, 700),
    (Aim::Plain, 2, 20_000),
];

pub struct Generator<'a> {
    pub schema: &'static Schema,
    pub attributes: &'a Attributes,
    /// The type that at least one input must have.
    pub wanted: Option<DataType>,
    pub range: Option<Range<f64>>,
    pub random: Rng,
}

impl Generator<'_> {
    /// A case for each plan that has one. If there is none at all, the error is that of the first attempt.
    pub fn cases(&mut self, make: &dyn Fn(Vec<Option<TensorData>>) -> Result<Case>) -> Result<Vec<(Aim, Case)>> {
        let (mut cases, mut first_error) = (Vec::new(), None);
        let (least, most) = (*self.schema.inputs.start(), *self.schema.inputs.end());
        let optional = if most == usize::MAX { 2 } else { (most - least).min(MAX_OPTIONAL) };
        let one_by_one = (0..optional).filter(|_| optional > 1 && most < usize::MAX).map(|it| (Aim::Only(it), 2, 20));
        for (aim, rank, elements) in PLANS.into_iter().chain(one_by_one) {
            let is_given = |number| if let Aim::Only(only) = aim { number == only } else { aim != Aim::Fewest };
            let mut present = [vec![true; least], (0..optional).map(is_given).collect()].concat();
            while present.pop_if(|is_present| !*is_present).is_some() {}
            let mut attempt = |attempt: usize| {
                let infos =
                    self.infos(&present, (aim, rank, (elements >> (attempt / 4)).max(elements.min(20))), attempt > 0)?;
                let case = make(self.fill(infos, aim)?)?;
                ensure!(case.elements() <= MAX_ELEMENTS, "its outputs are too large");
                Ok((aim, case))
            };
            let mut keep_first = |error| _ = first_error.get_or_insert(error);
            cases.extend((0..ATTEMPTS).find_map(|number| attempt(number).map_err(&mut keep_first).ok()));
        }
        first_error.filter(|_| cases.is_empty()).map_or(Ok(cases), Err)
    }

    /// Types and shapes that the rule doesn't refuse. Lengths differ wherever it allows, so that an op can't confuse
    /// them unnoticed. That failing, it `explores`, and most often makes the inputs alike.
    fn infos(
        &mut self,
        present: &[bool],
        (aim, rank, elements): Plan,
        explores: bool,
    ) -> Result<Vec<Option<TensorInfo>>> {
        let mut shapes: Vec<_> = present.iter().map(|is_present| is_present.then_some(Shape::UNKNOWN)).collect();
        let (mut infos, mut used) = (vec![None::<TensorInfo>; present.len()], Vec::new());
        for position in (0..present.len()).filter(|&position| present[position]) {
            let mut strays = || explores && self.random.u8(..4) == 0;
            let (other_type, other_rank, is_alike) = (strays(), strays(), explores && !strays());
            let broadcasts = aim == Aim::Broadcast && position > 0 && !is_alike;

            let first_type = if other_type { self.random.choice(COMMON_TYPES) } else { self.wanted };
            let types = first_type.into_iter().chain(COMMON_TYPES).chain(DataType::ALL.iter().copied());
            let shape = self.choose(&mut shapes, position, types.map(|it| Shape::UNKNOWN.with_type(Some(it))))?;

            let first_rank = if other_rank { self.random.usize(..=4) } else { rank - usize::from(broadcasts) };
            let ranks = [first_rank, rank].into_iter().chain(1..=MAX_RANK).chain([0]);
            let of_rank = |rank| (0..rank).fold(Shape::scalar(shape.data_type()), |shape, _| shape.push(Dim::Unknown));
            let mut shape = self.choose(&mut shapes, position, ranks.map(of_rank))?;

            let rank = shape.dims().len();
            for axis in 0..rank {
                let drawn = if aim == Aim::Empty && used.is_empty() { 0 } else { self.length(elements, rank, &used) };
                let beside =
                    infos.iter().flatten().next_back().and_then(|it| it.shape().iter().nth_back(rank - 1 - axis));
                let first = beside.copied().filter(|_| is_alike).or((broadcasts && axis == rank - 1).then_some(1));
                let likely = first.into_iter().chain([drawn]).chain(beside.copied()).chain(used.iter().copied());
                let lengths = likely.chain(drawn..=MAX_LENGTH).chain(1..drawn);
                shape = self.choose(&mut shapes, position, lengths.map(|it| shape.with_dim(axis, Dim::Known(it))))?;
                used.extend(shape.dim(axis).known());
            }
            ensure!(shape.elements().known().is_some_and(|it| it <= MAX_ELEMENTS), "an input of {shape} is too large");
            infos[position] = shape.to_known().map(|(data_type, lengths)| TensorInfo::new(data_type, lengths));
        }
        match self.wanted {
            Some(wanted) if infos.iter().flatten().all(|it| it.data_type() != wanted) => {
                bail!("none of its inputs can be {wanted}")
            }
            _ => Ok(infos),
        }
    }

    /// A new length for an axis of a tensor of about this size.
    fn length(&mut self, elements: usize, rank: usize, used: &[usize]) -> usize {
        let near = (elements as f64).powf(1.0 / rank as f64) * (0.6 + 0.8 * self.random.f64());
        // Norms of two elements are ill-conditioned.
        let unused = ((near as usize).clamp(3, MAX_LENGTH / 2)..).find(|length| !used.contains(length));
        unused.filter(|_| elements > 1).unwrap_or(1)
    }

    /// Gives an input the first of these shapes that the rule doesn't refuse.
    fn choose(
        &self,
        shapes: &mut [Option<Shape>],
        position: usize,
        candidates: impl Iterator<Item = Shape>,
    ) -> Result<Shape> {
        let mut refusal = Error::new("there is no candidate");
        for candidate in candidates {
            shapes[position] = Some(candidate);
            // A rule that panics would do so for every candidate.
            match catch_panic(|| Ok((self.schema.check)(self.attributes, shapes)))? {
                Ok(_) => return Ok(candidate),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn fill(&mut self, infos: Vec<Option<TensorInfo>>, aim: Aim) -> Result<Vec<Option<TensorData>>> {
        // Integers may be indices: most likely into the floats beside them, or else into the first input.
        let is_float = |info: &&TensorInfo| info.data_type().is_float();
        let has_floats = infos.iter().flatten().any(|info| is_float(&info));
        let tables = infos.iter().take(1).flatten().chain(infos.iter().flatten().filter(is_float));
        let shortest = tables.flat_map(|info| info.shape()).fold(10, |shortest, &length| shortest.min(length)) as f64;
        let mut tensor = |info: &TensorInfo| {
            let (data_type, given) = (info.data_type(), self.range.clone());
            let Range { start, end } = match data_type {
                DataType::Bool => 0.0..2.0,
                _ if data_type.is_float() => given.unwrap_or(-2.0..2.0),
                _ if has_floats => 0.0..shortest,
                _ => given.unwrap_or(if aim == Aim::Whole && !data_type.is_unsigned() {
                    -9.0..10.0
                } else {
                    0.0..shortest
                }),
            };
            let is_whole = !data_type.is_float() || (aim == Aim::Whole && start.ceil() < end);
            let round = |value: f64| if is_whole { value.floor().max(start.ceil()) } else { value };
            let values: Vec<_> =
                (0..info.elements()).map(|_| round(start + (end - start) * self.random.f64())).collect();
            TensorData::from_fn(info.clone(), |index| values[index])
        };
        infos.iter().map(|info| info.as_ref().map(&mut tensor).transpose()).collect()
    }
}
