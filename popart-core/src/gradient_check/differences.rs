//! Finite differences, and how near a gradient must come to them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::function::{Argument, Function};
use crate::devices::Device;
use crate::session::InferenceSession;
use crate::types::{DataType, Result, TensorData, bail, ensure};

/// How many of a tensor's elements are checked one by one.
const ELEMENTS: usize = 32;

/// Checks every argument of `function` that has a gradient.
pub fn compare(function: &Function, device: &Device, tolerance: Option<f64>) -> Result<()> {
    let seed = |(output, size)| (0..size).map(|index| coefficient((output, index))).collect();
    let seeds: Vec<Vec<f64>> = function.output_sizes().into_iter().enumerate().map(seed).collect();
    let gradients = function.gradients(&seeds, device)?;
    let mut differences = Differences::new(function, seeds.concat())?;
    let (epsilon, default_tolerance) = accuracy(function.precision());
    let checked = function.arguments.iter().enumerate().filter(|(_, argument)| argument.is_checked);
    for ((position, argument), gradient) in checked.zip(gradients) {
        let (point, gradient) = (argument.value.to_f64s()?, gradient.to_f64s()?);
        let largest =
            gradient.iter().filter(|slope| slope.is_finite()).fold(0.0, |largest, slope| slope.abs().max(largest));
        for direction in directions(&point) {
            let length = direction.iter().map(|(_, distance)| distance * distance).sum::<f64>().sqrt();
            let derived = direction.iter().map(|&(index, distance)| gradient[index] * distance).sum::<f64>() / length;
            let [low, high] = differences.slopes(position, &point, &direction)?.map(|slope| slope / length);
            // Rounding affects the gradient itself, and the differences in proportion to `1 / delta`.
            let rounding =
                4.0 * differences.magnitude * (epsilon + accuracy(differences.precision).0 / differences.delta());
            let allowed = tolerance.unwrap_or(default_tolerance) * (low.abs() + 0.1 * largest) + rounding;
            // At a corner the two one-sided slopes differ, and any value between them is a subgradient.
            if !(low - allowed..=high + allowed).contains(&derived) {
                let (place, found) = (describe(argument, &direction), (low + high) / 2.0);
                bail!("the gradient of {place} is {derived:.7e}, but finite differences give {found:.7e}");
            }
        }
    }
    Ok(())
}

/// The distance between floats near 1, and the relative error that a gradient in that type may have.
fn accuracy(data_type: DataType) -> (f64, f64) {
    match data_type {
        DataType::F64 => (f64::EPSILON, 1e-6),
        DataType::F32 => (f32::EPSILON.into(), 1e-3),
        DataType::F16 => (half::f16::EPSILON.into(), 5e-2),
        _ => (half::bf16::EPSILON.into(), 5e-2),
    }
}

fn hash(key: (usize, usize)) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
}

/// A scattered number of either sign that is far from zero, and that every float type holds exactly.
fn coefficient(key: (usize, usize)) -> f64 {
    let bits = hash(key);
    (0.5 + (bits >> 1 & 127) as f64 / 256.0) * if bits & 1 == 0 { 1.0 } else { -1.0 }
}

/// The elements that move, and how far each does for a `delta` of 1.
type Direction = Vec<(usize, f64)>;

/// Infinite elements, such as a mask's, stay as they are.
fn directions(point: &[f64]) -> Vec<Direction> {
    let mut moves: Direction =
        point.iter().map(|x| x.abs().max(1.0)).enumerate().filter(|(at, _)| point[*at].is_finite()).collect();
    let together = (moves.len() > ELEMENTS).then(|| {
        moves.sort_by_cached_key(|(index, _)| hash((0, *index)));
        moves.iter().map(|&(index, distance)| (index, distance * coefficient((1, index)))).collect()
    });
    moves.into_iter().take(ELEMENTS).map(|single| vec![single]).chain(together).collect()
}

fn describe(argument: &Argument, direction: &Direction) -> String {
    match direction[..] {
        [(index, _)] => format!("'{}' at {:?}", argument.name, argument.value.info().position(index)),
        _ => format!("'{}' along a random direction", argument.name),
    }
}

/// Evaluates the outputs, each element times its seed, near a point.
struct Differences {
    session: InferenceSession,
    precision: DataType,
    arguments: Vec<TensorData>,
    seeds: Vec<f64>,
    /// The terms at the point itself.
    centre: Vec<f64>,
    /// Their Euclidean length, which their rounding errors are in proportion to.
    magnitude: f64,
}

impl Differences {
    fn new(function: &Function, seeds: Vec<f64>) -> Result<Self> {
        let (session, arguments, precision) = function.precise_session(&Device::cpu().with_threads(1))?;
        let mut this =
            Self { session, precision, arguments: arguments.clone(), seeds, centre: Vec::new(), magnitude: 0.0 };
        this.centre = this.terms(arguments)?;
        this.magnitude = this.centre.iter().map(|term| term * term).sum::<f64>().sqrt();
        ensure!(this.magnitude.is_finite(), "an output isn't finite at these inputs, so it has no finite differences");
        Ok(this)
    }

    /// The distance of a finite difference, which balances its truncation error against rounding.
    fn delta(&self) -> f64 {
        accuracy(self.precision).0.powf(0.4)
    }

    fn terms(&mut self, arguments: Vec<TensorData>) -> Result<Vec<f64>> {
        let outputs: Vec<TensorData> = self.session.call(arguments)?;
        let values = outputs.iter().map(TensorData::to_f64s).collect::<Result<Vec<_>>>()?.concat();
        Ok(values.iter().zip(&self.seeds).map(|(value, seed)| value * seed).collect())
    }

    /// The slopes on the two sides of `point`, which is the argument at `position`: the lesser, and then the greater.
    fn slopes(&mut self, position: usize, point: &[f64], direction: &Direction) -> Result<[f64; 2]> {
        let size = self.delta();
        let mut slope = |delta: f64| -> Result<f64> {
            let (mut moved, mut arguments) = (point.to_vec(), self.arguments.clone());
            direction.iter().for_each(|&(index, distance)| moved[index] += delta * distance);
            arguments[position] = TensorData::from_fn(arguments[position].info().clone(), |index| moved[index])?;
            let terms = self.terms(arguments)?;
            Ok(terms.iter().zip(&self.centre).map(|(term, centre)| term - centre).sum::<f64>() / delta)
        };
        let (behind, ahead) = (slope(-size)?, slope(size)?);
        Ok([behind.min(ahead), behind.max(ahead)])
    }
}
