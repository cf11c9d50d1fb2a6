//! Support vector machines, as LIBSVM lays them out.

use ndarray::{Array1, Axis, s};

use super::coupling::PairwiseCoupling;
use super::linear::Linear;
use super::lists::{Numbers, Texts};
use super::scores::{Classes, Transform, as_rows, matrix, times};
use crate::onnx::operators::prelude::*;

operators! {
    SVMRegressor 1 (x) [
        coefficients: TensorData, rho: TensorData, n_supports: usize = 0, support_vectors: Numbers, one_class: bool = false,
        kernel_type: Function = Function::Linear, kernel_params: Numbers, post_transform: Transform = Transform::None,
    ] where model = {
        let kernel = Kernel::new(kernel_type, kernel_params, support_vectors, n_supports)?;
        (kernel, Linear::new(&coefficients, Some(rho), 1)?, one_class, post_transform)
    } => {
        let (kernel, linear, one_class, transform) = &*model;
        let y = linear.scores(kernel.as_ref().map_or(Ok(x), |kernel| kernel.of(x))?)?;
        if *one_class { converted(greater(y, 0), DataType::F32) * 2 - 1 } else { transform.of(y) }
    };

    SVMClassifier 1 (x) [
        coefficients: TensorData, rho: TensorData, vectors_per_class: Numbers, support_vectors: Numbers, prob_a: Numbers,
        prob_b: Numbers, classlabels_ints: Numbers, classlabels_strings: Texts,
        kernel_type: Function = Function::Linear, kernel_params: Numbers, post_transform: Transform = Transform::None,
    ] where model = {
        let classes = Classes::new(classlabels_ints, classlabels_strings)?;
        let counts = vectors_per_class.map_or(Ok(Vec::new()), |counts| counts.to_i64s())?;
        let counts = counts.into_iter().map(natural).collect::<Result<Vec<_>>>()?;
        let total = counts.iter().copied().fold(0, usize::saturating_add);
        let machine = match Kernel::new(kernel_type, kernel_params, support_vectors, total)? {
            None => Machine::Linear(Linear::new(&coefficients, Some(rho), classes.count)?),
            Some(kernel) => {
                ensure!(counts.len() == classes.count, "it counts the vectors of {} classes, but has {}", counts.len(), classes.count);
                Machine::OneVsOne(OneVsOne::new(kernel, &counts, &coefficients, rho, prob_a.zip(prob_b))?)
            }
        };
        (machine, classes, post_transform)
    } => match &*model {
        (Machine::Linear(linear), classes, transform) => linear.scores(x).map(|it| (classes.best(it), transform.of(it)))?,
        (Machine::OneVsOne(machine), classes, transform) => machine.classify(x, classes, *transform)?,
    };
}

choices!(Function: Linear = "LINEAR", Polynomial = "POLY", Gaussian = "RBF", Sigmoid = "SIGMOID");

/// A kernel function, and the support vectors that it compares a row with.
struct Kernel {
    function: Function,
    gamma: f64,
    offset: f64,
    degree: f64,
    /// A column for each.
    vectors: TensorData,
    /// For a Gaussian whose distances can come from a matrix product.
    centred: Option<Centred>,
}

/// Support vectors that have been moved by their mean.
struct Centred {
    mean: TensorData,
    squares: TensorData,
}

/// The terms of |x|² + |v|² - 2x·v cancel. While gamma times |v|² stays below this, a Gaussian loses under 1e-5 by that.
const MAX_SPREAD: f64 = 32.0;

impl Kernel {
    /// There is none without vectors.
    fn new(function: Function, parameters: Numbers, vectors: Numbers, count: usize) -> Result<Option<Self>> {
        let Some(vectors) = vectors.filter(|_| count > 0) else { return Ok(None) };
        let [gamma, offset, degree] = match parameters.map_or(Ok(Vec::new()), |it| it.to_f64s())?[..] {
            [] => [0.0; 3],
            [gamma, offset, degree] => [gamma, offset, degree],
            _ => bail!("`kernel_params` must be gamma, coef0 and a degree"),
        };
        let mut vectors = matrix("support_vectors", &vectors, count)?;
        let mean = vectors.sum_axis(Axis(0)) / count as f32;
        let (moved, mut centred) = (&vectors - &mean, None);
        let squares = moved.map_axis(Axis(1), |vector| vector.dot(&vector));
        if function == Function::Gaussian && squares.iter().all(|&square| gamma * f64::from(square) < MAX_SPREAD) {
            (vectors, centred) = (moved, Some(Centred { mean: mean.into(), squares: squares.into() }));
        }
        Ok(Some(Self { function, gamma, offset, degree, vectors: vectors.t().into(), centred }))
    }

    /// For each row, its value with each vector.
    fn of(&self, x: Tensor) -> Result<Tensor> {
        let x = as_rows(x, DataType::F32)?;
        let products = times(x, &self.vectors)?;
        let affine = || products * self.gamma + self.offset;
        Ok(match self.function {
            Function::Linear => products,
            Function::Polynomial => power(affine(), self.degree),
            Function::Sigmoid => tanh(affine()),
            Function::Gaussian => exp(self.squared_distances(x)? * -self.gamma),
        })
    }

    fn squared_distances(&self, x: Tensor) -> Result<Tensor> {
        let Some(Centred { mean, squares }) = &self.centred else {
            let differences = reshape_axes(x, 2, 0, &[1]) - constant(&self.vectors);
            return Ok(squeezed(summed(differences * differences, &[1]), &[1]));
        };
        // Terms that overflowed would give NaN, and this is far enough.
        let x = clip(x - constant(mean), -1e18, 1e18);
        Ok(relu(summed(x * x, &[1]) + constant(squares) - times(x, &self.vectors)? * 2))
    }
}

#[expect(clippy::large_enum_variant, reason = "a node has one")]
enum Machine {
    Linear(Linear),
    OneVsOne(OneVsOne),
}

/// A classifier for each pair of classes, in the order (0, 1), (0, 2) and so on. A positive score votes for the first.
struct OneVsOne {
    kernel: Kernel,
    /// For each class, a row for each of its vectors, with a column for each other class.
    coefficients: Vec<TensorData>,
    rho: TensorData,
    /// The slopes and intercepts of Platt scaling, if it gives probabilities.
    platt: Option<(TensorData, TensorData)>,
    /// The classes each have a slot for each rival. These are the slots of each pair's first class, and of its second.
    slots: [TensorData; 2],
    /// Each slot's pair, and whether its class is the first of that.
    pairs: TensorData,
    is_first: TensorData,
}

impl OneVsOne {
    fn new(
        kernel: Kernel,
        counts: &[usize],
        coefficients: &TensorData,
        rho: TensorData,
        platt: Option<(TensorData, TensorData)>,
    ) -> Result<Self> {
        let (rivals, platt) = (counts.len() - 1, platt.filter(|(slopes, _)| slopes.info().elements() > 0));
        let (count, all) = (counts.len() * rivals / 2, matrix("coefficients", coefficients, rivals)?);
        ensure!(
            all.ncols() == counts.iter().sum::<usize>(),
            "`coefficients` must have a column for each support vector"
        );
        let fits = |list: &TensorData| list.shape() == [count];
        ensure!(
            fits(&rho) && platt.iter().all(|(slopes, intercepts)| fits(slopes) && fits(intercepts)),
            "`rho`, `prob_a` and `prob_b` must have {count} numbers each"
        );
        let block = |start: &mut usize, &count: &usize| {
            Some(all.slice(s![.., std::mem::replace(start, *start + count)..*start]).t().into())
        };
        let (mut slots, mut pairs) = ([Vec::new(), Vec::new()], Array1::zeros(2 * count));
        for (pair, (first, second)) in (0i64..).zip((0..rivals).flat_map(|i| (i + 1..=rivals).map(move |j| (i, j)))) {
            for (slots, slot) in slots.iter_mut().zip([first * rivals + second - 1, second * rivals + first]) {
                slots.push(slot as i64);
                pairs[slot] = pair;
            }
        }
        Ok(Self {
            kernel,
            coefficients: counts.iter().scan(0, block).collect(),
            rho,
            platt,
            slots: slots.map(|slots| Array1::from(slots).into()),
            pairs: pairs.into(),
            is_first: Array1::from_shape_fn(2 * count, |slot| slot % rivals >= slot / rivals).into(),
        })
    }

    fn classify(&self, x: Tensor, classes: &Classes, transform: Transform) -> Result<(Tensor, Tensor)> {
        let (values, mut start) = (self.kernel.of(x)?, 0);
        let terms = self.coefficients.iter().map(|block| {
            start += block.shape()[0];
            matmul(sliced(values, 1, start - block.shape()[0], block.shape()[0]), constant(block))
        });
        let terms = concatenate(&Vec::from_iter(terms), 1);
        let [first, second] = self.slots.each_ref().map(|slots| take_axis(terms, constant(slots), 1, false));
        let scores = first + second + constant(&self.rho);
        let wins = equal(greater(take_axis(scores, constant(&self.pairs), 1, false), 0), constant(&self.is_first));
        let wins = reshape_axes(converted(wins, DataType::F32), 1, 1, &[classes.count, classes.count - 1]);
        let scores = match &self.platt {
            Some((slopes, intercepts)) => {
                let chances = clip(sigmoid(-(scores * constant(slopes) + constant(intercepts))), 1e-7, 1.0 - 1e-7);
                transform.of(PairwiseCoupling { classes: classes.count }.apply(chances))
            }
            None if classes.count == 2 => transform.of_second(scores, transform != Transform::None),
            None => transform.of(scores),
        };
        Ok((classes.best(squeezed(summed(wins, &[2]), &[2])), scores))
    }
}
