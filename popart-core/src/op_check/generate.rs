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

/// For each case: the rank that its inputs would rather have, and about how many elements.
const SIZES: [(usize, usize); 7] = [(2, 12), (1, 7), (3, 60), (2, 1), (2, 700), (2, 0), (2, 20_000)];
/// What only `Infer` or an expansion refuses is found by trial.
const ATTEMPTS: usize = 64;
const MAX_RANK: usize = 6;
const MAX_LENGTH: usize = 4096;
const MAX_ELEMENTS: usize = 1 << 20;
const COMMON_TYPES: [DataType; 5] = [DataType::F32, DataType::I64, DataType::I32, DataType::U32, DataType::Bool];

pub struct Generator<'a> {
    schema: &'static Schema,
    attributes: &'a Attributes,
    /// The type that at least one input must have.
    wanted: Option<DataType>,
    range: Option<Range<f64>>,
    random: Rng,
}

impl<'a> Generator<'a> {
    pub fn new(
        schema: &'static Schema,
        attributes: &'a Attributes,
        wanted: Option<DataType>,
        range: Option<Range<f64>>,
    ) -> Self {
        Self { schema, attributes, wanted, range, random: Rng::with_seed(0) }
    }

    /// A case of each size that there is one of. If there is none at all, the error is that of the first attempt.
    pub fn cases(&mut self, make: &dyn Fn(Vec<Option<TensorData>>) -> Result<Case>) -> Result<Vec<Case>> {
        let (mut cases, mut first_error) = (Vec::new(), None);
        let (least, most) = (*self.schema.inputs.start(), *self.schema.inputs.end());
        for (number, (rank, elements)) in SIZES.into_iter().enumerate() {
            // Every other case leaves the optional inputs out.
            let count = if number % 2 == 1 {
                least
            } else if most == usize::MAX {
                least + 2
            } else {
                most.min(least + 8)
            };
            let mut attempt = |attempt: usize| {
                let infos = self.infos(count, rank, (elements >> (attempt / 8)).max(elements.min(1)), attempt > 0)?;
                let case = make(self.fill(infos)?)?;
                ensure!(case.outputs().iter().all(|it| it.elements() <= MAX_ELEMENTS), "its outputs are too large");
                Ok(case)
            };
            cases.extend(
                (0..ATTEMPTS).find_map(|it| attempt(it).map_err(|error| _ = first_error.get_or_insert(error)).ok()),
            );
        }
        first_error.filter(|_| cases.is_empty()).map_or(Ok(cases), Err)
    }

    /// Types and shapes that the rule doesn't refuse. Unless it `explores`, inputs are as alike as the rule allows.
    fn infos(&mut self, count: usize, rank: usize, elements: usize, explores: bool) -> Result<Vec<TensorInfo>> {
        let (mut shapes, mut infos) = (vec![Some(Shape::UNKNOWN); count], Vec::<TensorInfo>::new());
        for position in 0..count {
            let mut strays = || explores && self.random.u8(..4) == 0;
            let (other_type, other_rank, other_lengths) = (strays(), strays(), strays());
            let first_type = if other_type { self.random.choice(COMMON_TYPES) } else { self.wanted };
            let types = first_type.into_iter().chain(COMMON_TYPES).chain(DataType::ALL.iter().copied());
            let shape = self.choose(&mut shapes, position, types.map(|it| Shape::UNKNOWN.with_type(Some(it))))?;

            let rank = if other_rank { self.random.usize(..=4) } else { rank };
            let of_rank = |rank| (0..rank).fold(Shape::scalar(shape.data_type()), |shape, _| shape.push(Dim::Unknown));
            let mut shape =
                self.choose(&mut shapes, position, [rank].into_iter().chain(1..=MAX_RANK).chain([0]).map(of_rank))?;

            let rank = shape.dims().len();
            for axis in 0..rank {
                let typical = (if elements == 0 { 12 } else { elements } as f64).powf(1.0 / rank as f64);
                let drawn = ((typical * (0.6 + 0.8 * self.random.f64())).round() as usize).clamp(1, MAX_LENGTH);
                let drawn = if elements == 0 && position == 0 && axis == 0 { 0 } else { drawn };
                let earlier =
                    infos.last().filter(|_| !other_lengths).and_then(|it| it.shape().iter().nth_back(rank - 1 - axis));
                let all_earlier = infos.iter().flat_map(|info| info.shape().iter().copied());
                let lengths = earlier
                    .copied()
                    .into_iter()
                    .chain([drawn])
                    .chain(all_earlier)
                    .chain(drawn..=MAX_LENGTH)
                    .chain(1..drawn);
                shape =
                    self.choose(&mut shapes, position, lengths.map(|length| shape.with_dim(axis, Dim::Known(length))))?;
            }
            let (data_type, lengths) = shape.to_known().expect("all of it has been chosen");
            ensure!(shape.elements().known().is_some_and(|it| it <= MAX_ELEMENTS), "an input of {shape} is too large");
            infos.push(TensorInfo::new(data_type, lengths));
        }
        if let Some(wanted) = self.wanted.filter(|&wanted| infos.iter().all(|info| info.data_type() != wanted)) {
            bail!("none of its inputs can be {wanted}");
        }
        Ok(infos)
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

    fn fill(&mut self, infos: Vec<TensorInfo>) -> Result<Vec<Option<TensorData>>> {
        let shortest = infos.iter().flat_map(|info| info.shape()).fold(10, |shortest, &length| shortest.min(length));
        let tensor = |info: TensorInfo| {
            let (is_float, given) = (info.data_type().is_float(), self.range.clone());
            let Range { start, end } = match info.data_type() {
                DataType::Bool => 0.0..2.0,
                _ => given.unwrap_or(if is_float { -2.0..2.0 } else { 0.0..shortest as f64 }),
            };
            let values: Vec<_> = (0..info.elements()).map(|_| start + (end - start) * self.random.f64()).collect();
            TensorData::from_fn(
                info,
                |index| if is_float { values[index] } else { values[index].floor().max(start.ceil()) },
            )
            .map(Some)
        };
        infos.into_iter().map(tensor).collect()
    }
}
