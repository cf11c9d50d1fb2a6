//! First values for a `var`, a `buffer` or a `state`.
//!
//! A random one depends only on the session's seed and on the variable's name, type, shape and fans.
//!
//! Those that scale by fan-in and fan-out read them from the first product, convolution or recurrence that applies the
//! weight to data. So `[inputs, outputs]` in `x @ w` and `[outputs, inputs]` in `x @ transpose(w)` get the same deviation.
//! [`Init::fans`] says them outright, for a weight that is only looked up, lives in a remote buffer or goes to an op with no
//! expansion. Without that, such a matrix counts as `[inputs, outputs]`, and a tensor with more axes as `[filters, channels,
//! taps…]`. Both fans of a vector are its length.

use std::f64::consts::TAU;

use popart_kernels::random::random_bits;
use popart_kernels::{Isa, ThreadPool};

use crate::ir::{Init, Tensor};
use crate::types::{DataType, Error, Result, TensorData, TensorInfo, ensure, floats_within};

/// All zero, or all false. A `state` that starts so takes memory only where it has been written.
pub fn zeros() -> Init {
    Init::zeros()
}

/// All one, or all true.
pub fn ones() -> Init {
    Init::from_fn(|info, _| TensorData::from_fn(info.clone(), |_| 1.0))
}

/// All the same Rust number or `bool`. Floats round it, and any other element type must hold it exactly.
pub fn constant(value: impl Into<Tensor>) -> Init {
    let value = value.into().scalar();
    Init::from_fn(move |info, _| {
        let value = value.ok_or_else(|| Error::new("init::constant takes a Rust number, not a tensor"))?;
        TensorData::from_bytes(info.clone(), &value.to_data(info.data_type())?.bytes().repeat(info.elements()))
    })
}

/// A matrix with ones on its diagonal, and zeros elsewhere.
pub fn eye() -> Init {
    Init::from_fn(|info, _| {
        ensure!(info.rank() == 2, "init::eye makes a matrix, not {info}");
        let columns = info.shape()[1];
        TensorData::from_fn(info.clone(), |index| (index / columns == index % columns).into())
    })
}

/// Uniform from `low` up to `high`, which it never reaches.
pub fn uniform(low: f64, high: f64) -> Init {
    Init::from_fn(move |info, key| {
        ensure!(low <= high && (high - low).is_finite(), "init::uniform can't draw from {low} to {high}");
        let (least, most) = floats_within(info.data_type(), low, high);
        draw(info, key, |fractions| fractions.map(|fraction| (low + (high - low) * fraction).clamp(least, most)))
    })
}

/// Normal, with this mean and standard deviation.
pub fn normal(mean: f64, deviation: f64) -> Init {
    Init::from_fn(move |info, key| {
        let is_sound = mean.is_finite() && deviation.is_finite() && deviation >= 0.0;
        ensure!(is_sound, "init::normal can't draw with mean {mean} and standard deviation {deviation}");
        draw(info, key, |fractions| box_muller(fractions).map(|standard| mean + deviation * standard))
    })
}

/// Normal with variance `2 / fan_in`, which suits a layer before a ReLU. PyTorch's `kaiming_normal_`.
pub fn he_normal() -> Init {
    with_variance(box_muller, |fan_in, _| 2.0 / fan_in)
}

/// Uniform with variance `2 / fan_in`. PyTorch's `kaiming_uniform_`.
pub fn he_uniform() -> Init {
    with_variance(standard_uniform, |fan_in, _| 2.0 / fan_in)
}

/// Normal with variance `2 / (fan_in + fan_out)`, after Glorot and Bengio.
pub fn xavier_normal() -> Init {
    with_variance(box_muller, |fan_in, fan_out| 2.0 / (fan_in + fan_out))
}

/// Uniform with variance `2 / (fan_in + fan_out)`, after Glorot and Bengio.
pub fn xavier_uniform() -> Init {
    with_variance(standard_uniform, |fan_in, fan_out| 2.0 / (fan_in + fan_out))
}

/// Normal with variance `1 / fan_in`, which suits a layer before a SELU.
pub fn lecun_normal() -> Init {
    with_variance(box_muller, |fan_in, _| 1.0 / fan_in)
}

/// Uniform with variance `1 / fan_in`.
pub fn lecun_uniform() -> Init {
    with_variance(standard_uniform, |fan_in, _| 1.0 / fan_in)
}

/// Scales a distribution of mean 0 and variance 1 to `variance(fan_in, fan_out)`.
fn with_variance(standard: fn([f64; 2]) -> [f64; 2], variance: fn(f64, f64) -> f64) -> Init {
    Init::scaled(move |info, key, fans| {
        let [fan_in, fan_out] = fans.unwrap_or_else(|| match *info.shape() {
            [] | [_] => [info.elements(); 2],
            [inputs, outputs] => [inputs, outputs],
            [filters, channels, ref taps @ ..] => [channels, filters].map(|it| it * taps.iter().product::<usize>()),
        });
        let deviation = variance(fan_in as f64, fan_out as f64).sqrt();
        ensure!(deviation.is_finite() || info.elements() == 0, "a fan-in of 0 can't scale {info}");
        draw(info, key, |fractions| standard(fractions).map(|standard| deviation * standard))
    })
}

fn standard_uniform(fractions: [f64; 2]) -> [f64; 2] {
    fractions.map(|fraction| (fraction - 0.5) * 12f64.sqrt())
}

fn box_muller([first, second]: [f64; 2]) -> [f64; 2] {
    let (radius, (sine, cosine)) = ((-2.0 * first.ln()).sqrt(), (TAU * second).sin_cos());
    [radius * cosine, radius * sine]
}

/// A tensor whose elements come in pairs, each from two numbers that are uniform strictly between 0 and 1.
fn draw(info: &TensorInfo, key: u64, distribution: impl Fn([f64; 2]) -> [f64; 2]) -> Result<TensorData> {
    ensure!(info.data_type().is_float(), "a random initialiser makes floats, not {info}");
    let mut bits = TensorData::zeros(TensorInfo::new(DataType::U32, [info.elements().next_multiple_of(2)]))?;
    random_bits(&ThreadPool::new(1, Isa::best()), [key, 0], bits.bytes_mut()?);
    let fraction = |word: u32| (f64::from(word) + 0.5) / (1u64 << u32::BITS) as f64;
    let (pairs, mut pair) = (bits.as_slice::<u32>()?.as_chunks::<2>().0, [0.0; 2]);
    TensorData::from_fn(info.clone(), |index| {
        if index % 2 == 0 {
            pair = distribution(pairs[index / 2].map(fraction));
        }
        pair[index % 2]
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Variable, VariableKind};
    use crate::types::Origin;

    fn value(init: Init, data_type: DataType, shape: &[usize], seed: u64) -> Result<TensorData> {
        let info = TensorInfo::new(data_type, shape);
        Variable { name: "w".into(), kind: VariableKind::Weight, info, init, origin: Origin::here("") }
            .initial_value(seed)
    }

    #[test]
    fn random_values_have_their_moments() {
        let (matrix, filters) = (&[200, 100][..], &[100, 20, 3, 3][..]);
        // A normal distribution's kurtosis is 3, and a uniform one's is 1.8.
        for (init, shape, mean, variance, kurtosis) in [
            (normal(3.0, 2.0), matrix, 3.0, 4.0, 3.0),
            (uniform(1.0, 7.0), matrix, 4.0, 3.0, 1.8),
            (he_normal(), matrix, 0.0, 2.0 / 200.0, 3.0),
            (he_uniform(), filters, 0.0, 2.0 / 180.0, 1.8),
            (xavier_normal(), filters, 0.0, 2.0 / 1080.0, 3.0),
            (xavier_uniform(), matrix, 0.0, 2.0 / 300.0, 1.8),
            (lecun_normal(), filters, 0.0, 1.0 / 180.0, 3.0),
            (lecun_uniform(), matrix, 0.0, 1.0 / 200.0, 1.8),
        ] {
            let values = value(init, DataType::F32, shape, 0).unwrap().to_f64s().unwrap();
            let standard = values.iter().map(|value| (value - mean) / f64::sqrt(variance));
            let moment = |power| standard.clone().map(|value| value.powi(power)).sum::<f64>() / values.len() as f64;
            assert!(moment(1).abs() < 0.03 && (moment(2) - 1.0).abs() < 0.04 && (moment(4) - kurtosis).abs() < 0.3);
        }
    }

    #[test]
    fn the_seed_decides_the_values() {
        let drawn = |seed| value(he_normal(), DataType::F16, &[3, 5], seed).unwrap();
        assert_eq!(drawn(1), drawn(1));
        assert_ne!(drawn(1), drawn(2));
    }

    #[test]
    fn constants_are_exact_or_refused() {
        let large = value(constant(u64::MAX - 1), DataType::U64, &[2], 0).unwrap();
        assert_eq!(large.as_slice::<u64>().unwrap(), [u64::MAX - 1; 2]);
        assert_eq!(value(eye(), DataType::I8, &[2, 3], 0).unwrap().as_slice::<i8>().unwrap(), [1, 0, 0, 0, 1, 0]);
        for init in [constant(0.5), he_normal(), eye()] {
            assert!(value(init, DataType::I32, &[2], 0).is_err());
        }
        assert!(value(uniform(1.0, 0.0), DataType::F32, &[2], 0).is_err());
    }
}
