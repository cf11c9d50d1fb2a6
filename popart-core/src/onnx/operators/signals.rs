//! Fourier transforms, windows and the mel scale. A signal's last axis holds a real part, and maybe an imaginary one.

use std::f64::consts::TAU;

use num_integer::gcd;

use super::prelude::*;

const FLOAT: Code = Code(DataType::F32);

operators! {
    DFT 17 (x, length: Option<usize>) [axis: i64 = 1, inverse: bool = false, onesided: bool = false] => {
        transformed(x, axis, length, inverse, onesided)?
    };
    DFT 20 (x, length: Option<usize>, axis: Option<i64>) [inverse: bool = false, onesided: bool = false] => {
        transformed(x, axis.unwrap_or(-2), length, inverse, onesided)?
    };
    STFT 17 (x, step: usize, window: Option<Tensor>, length: Option<usize>) [onesided: bool = true] => {
        let x = if x.rank() == 2 { reshape_axes(x, 2, 0, &[1]) } else { x };
        let [_, total, _] = lengths("signal", x)?;
        let length = length.or(window.map(|window| window.dim(0))).unwrap_or(total);
        ensure!(step > 0 && length <= total, "frames of {length}, {step} apart, don't fit {}", x.info());
        expect_shape("window", window, &[length])?;
        // Frames are gathered in the longest runs that both they and their steps are made of.
        let (count, run) = ((total - length) / step + 1, if total > length { gcd(step, length) } else { length.max(1) });
        let runs = reshape_axes(sliced(x, 1, 0, total - total % run), 1, 1, &[total / run, run]);
        let places = iota(DataType::I64, count, 1) * (step / run) + iota(DataType::I64, length / run, 0);
        let frames = reshape_axes(take_axis(runs, places, 1, false), 2, 2, &[length]);
        transformed(window.map_or(frames, |window| frames * reshaped(window, &[length, 1])), 2, None, false, onesided)?
    };

    HannWindow 17 (size: usize) [output_datatype: Code = FLOAT, periodic: bool = true] => {
        cosine_sum(size, periodic, output_datatype, &[0.5, -0.5])
    };
    HammingWindow 17 (size: usize) [output_datatype: Code = FLOAT, periodic: bool = true] => {
        cosine_sum(size, periodic, output_datatype, &[25.0 / 46.0, -21.0 / 46.0])
    };
    HammingWindow 29 (size: usize) [output_datatype: Code = FLOAT, periodic: bool = true, alpha: f64 = 0.54, beta: f64 = 0.46] => {
        cosine_sum(size, periodic, output_datatype, &[alpha, -beta])
    };
    BlackmanWindow 17 (size: usize) [output_datatype: Code = FLOAT, periodic: bool = true] => {
        cosine_sum(size, periodic, output_datatype, &[0.42, -0.5, 0.08])
    };
    MelWeightMatrix 17 (bands: usize, length: usize, rate: f64, lowest: f64, highest: f64) [output_datatype: Code = FLOAT] => {
        // The scale's constant factor cancels.
        let [low, high] = [lowest, highest].map(|hertz| (hertz / 700.0).ln_1p());
        let hertz = |point: usize| 700.0 * (low + point as f64 * (high - low) / (bands as f64 + 2.0)).exp_m1();
        constant_from_fn(TensorInfo::new(output_datatype.0, [length / 2 + 1, bands]), |index| {
            let [left, centre, right] = [0, 1, 2].map(|at| ((length as f64 + 1.0) * hertz(index % bands + at) / rate).floor());
            match (index / bands) as f64 {
                bin if bin == centre => 1.0,
                bin if bin < centre => ((bin - left) / (centre - left)).max(0.0),
                bin => ((right - bin) / (right - centre)).max(0.0),
            }
        })
    };
}

fn cosine_sum(size: usize, is_periodic: bool, data_type: Code, weights: &[f64]) -> Tensor {
    let period = size as f64 - if is_periodic { 0.0 } else { 1.0 };
    let term = |at: usize, harmonic: usize| weights[harmonic] * (TAU * (harmonic * at) as f64 / period).cos();
    constant_from_fn(TensorInfo::new(data_type.0, [size]), |at| {
        (0..weights.len()).map(|harmonic| term(at, harmonic)).sum()
    })
}

/// One-sided, the transform gives only the half of the spectrum that a real signal needs, and the inverse takes that.
fn transformed(x: Tensor, axis: i64, length: Option<usize>, is_inverse: bool, is_onesided: bool) -> Result<Tensor> {
    let (axis, last) = (resolve_axis(x, axis), x.rank() - 1);
    ensure!(axis < last && matches!(x.dim(-1), 1 | 2), "{} isn't a signal along axis {axis}", x.info());
    let (given, is_halved) = (x.dims()[axis], is_inverse && is_onesided);
    let length = length.unwrap_or(if is_halved { 2 * given.saturating_sub(1) } else { given });
    let half = length.min(length / 2 + 1);
    let part = |at: usize| {
        let line = swapped(squeezed(sliced(x, last, at, 1), &[last]), axis, last - 1);
        let line = fitted(line, last - 1, if is_halved { half } else { length }, 0.0);
        if !is_halved {
            return line;
        }
        // A real signal's spectrum is conjugate-symmetric, which gives the missing half.
        let mirrored = flipped(sliced(line, last - 1, 1, length - half), &[last - 1]);
        concatenate(&[line, if at == 0 { mirrored } else { -mirrored }], last - 1)
    };
    let (real, imaginary) = Fft::new().inverse(is_inverse).apply((part(0), (x.dim(-1) == 2).then(|| part(1))));
    let parts = [real, imaginary].map(|part| swapped(part, axis, last - 1));
    let y = Stack::new().axis(last).apply(parts[..if is_halved { 1 } else { 2 }].to_vec());
    Ok(if is_onesided && !is_inverse { sliced(y, axis, 0, half) } else { y })
}
