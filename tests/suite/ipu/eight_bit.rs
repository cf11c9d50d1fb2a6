//! Products of 8-bit floats: their values on every device, and what they take on the C600.

use popart::DataType::{F8E4M3FN, F8E4M3FNUZ, F8E5M2FNUZ, F16, F32};
use popart::half::f16;
use popart::ndarray::{Array2, Array4, ArrayD};
use popart::ops::{cast, conv2d, matmul, transpose};
use popart::prelude::*;
use popart::{Builder, Chip, IpuModel, Model, Profile, Result};

use super::{model, product_options, profile, session};
use crate::common::assert_fails;

fn ipu(chip: Chip, tiles: usize) -> Device {
    Device::ipu(IpuModel::new(chip).with_tiles(tiles))
}

/// Whole numbers from -3 to 3, which both formats have.
fn small(shape: &[usize], seed: u64) -> ArrayD<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    ArrayD::from_shape_simple_fn(shape, || f32::from(random.i8(-3..=3)))
}

fn matrix(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    small(&[rows, columns], seed).into_dimensionality().unwrap()
}

fn multiplies_bytes(profile: &Profile) -> bool {
    profile.codelets.iter().any(|codelet| codelet.name.starts_with("Amp<f8e"))
}

graph! {
    fn mixed(a: f32[rows, depth], b: f32[columns, depth]) -> f16[rows, columns] {
        (a as f8e4m3fnuz) @ transpose(b as f8e5m2fnuz)
    }

    fn filtered(x: f32[2, 5, 6, 6], w: f32[7, 5, 3, 3]) -> f16[2, 7, 4, 4] {
        conv2d(x as f8e4m3fnuz, w as f8e4m3fnuz, None)
    }
}

#[test]
fn products_give_halves_on_every_device() -> Result<()> {
    let ((a, b), x, w) = ((matrix(9, 100, 1), matrix(20, 100, 2)), small(&[2, 5, 6, 6], 3), small(&[7, 5, 3, 3], 4));
    let convolved = Array4::from_shape_fn([2, 7, 4, 4], |(image, filter, row, column)| {
        let taps = (0..45).map(|tap| (tap / 9, tap / 3 % 3, tap % 3));
        taps.map(|(channel, i, j)| x[[image, channel, row + i, column + j]] * w[[filter, channel, i, j]]).sum::<f32>()
    });
    for (device, is_c600) in
        [(Device::cpu(), false), (ipu(Chip::Gc200, 8), false), (ipu(Chip::C600, 1), true), (ipu(Chip::C600, 64), true)]
    {
        let mut product = InferenceSession::new(mixed::model(), &device)?;
        assert_eq!(product.call::<Array2<f16>>((&a, &b))?.mapv(f16::to_f32), a.dot(&b.t()));
        let mut convolution = InferenceSession::new(filtered::model(), &device)?;
        assert_eq!(convolution.call::<Array4<f16>>((&x, &w))?.mapv(f16::to_f32), convolved);
        for session in [&mut product, &mut convolution].into_iter().filter(|_| device.is_ipu_model()) {
            assert_eq!(multiplies_bytes(&session.profile()?), is_c600);
        }
    }
    Ok(())
}

#[test]
fn scales_are_applied_before_the_sums_can_overflow() {
    let (a, b) = (matrix(8, 64, 5), matrix(64, 16, 6));
    for (data_type, scale, passes) in [(F16, 1. / 64., 0), (F32, 1. / 64., 0), (F32, 3. / 64., 1)] {
        let scaled = model(F32, &[&[8, 64], &[64, 16]], |x| {
            let [a, b] = [0, 1].map(|side| cast(cast(x[side] * 64.0, F8E4M3FNUZ), data_type));
            vec![cast(matmul(a * scale, b / 64.0), F32)]
        });
        let mut session = session(&scaled, &ipu(Chip::C600, 4), product_options(&[("partialsType", "half")]));
        assert_eq!(session.call::<Array2<f32>>((&a, &b)).unwrap(), a.dot(&b) * (scale * 64.) as f32);
        // The unit scales by powers of two alone.
        let found = session.profile().unwrap();
        assert!(multiplies_bytes(&found));
        assert_eq!(found.steps.iter().filter(|step| step.name == "Mul<f16>").count(), passes);
    }
}

#[test]
fn operands_that_are_widened_to_f32_are_summed_in_it() {
    let widened = model(F32, &[&[4, 4]], |x| {
        let x = cast(cast(x[0], F8E4M3FNUZ), F32);
        vec![matmul(x, x)]
    });
    let mut session = session(&widened, &ipu(Chip::C600, 4), SessionOptions::default());
    let found: Array2<f32> = session.call(Array2::from_elem((4, 4), 240f32)).unwrap();
    assert_eq!(found, Array2::from_elem((4, 4), 4. * 240. * 240.));
}

#[test]
fn gradients_pass_straight_through_the_rounding() {
    let (a, b, weights) = (matrix(4, 6, 9), matrix(5, 6, 10), matrix(4, 5, 11));
    let gradients = model(F32, &[&[4, 6], &[5, 6], &[4, 5]], |x| {
        let product = matmul(cast(x[0], F8E4M3FNUZ), transpose(cast(x[1], F8E5M2FNUZ)));
        popart::grad(popart::ops::sum(cast(product, F32) * x[2]), x[..2].to_vec())
    });
    for device in [Device::cpu(), ipu(Chip::C600, 4)] {
        let mut session = session(&gradients, &device, SessionOptions::default());
        let found: (Array2<f32>, Array2<f32>) = session.call((&a * 1.01, &b, &weights)).unwrap();
        assert_eq!(found, (weights.dot(&b), weights.t().dot(&a)));
    }
}

#[test]
fn gradients_pass_through_a_loop_that_carries_8_bit_floats() {
    let (x, weights) = (matrix(4, 4, 12), matrix(4, 4, 13));
    let gradient = model(F32, &[&[4, 4], &[4, 4]], |x| {
        let turned = popart::repeat(3, cast(x[0], F8E4M3FNUZ), transpose);
        vec![popart::grad(popart::ops::sum(cast(turned, F32) * x[1]), x[0])]
    });
    for device in [Device::cpu(), ipu(Chip::C600, 4)] {
        let mut session = session(&gradient, &device, SessionOptions::default());
        assert_eq!(session.call::<Array2<f32>>((&x, &weights)).unwrap(), weights.t());
    }
}

#[test]
fn the_c600_takes_half_the_cycles_and_the_bytes() {
    let on = |chip, data_type| {
        let product = model(data_type, &[&[600, 256], &[256, 64]], |x| vec![matmul(x[0], x[1])]);
        profile(
            &product,
            &ipu(chip, 1),
            product_options(&[("partialsType", "half"), ("availableMemoryProportion", "1")]),
        )
    };
    let (bytes, halves) = (on(Chip::C600, F8E4M3FNUZ), on(Chip::C600, F16));
    // The published peaks are 128 and 64 multiply-adds a cycle.
    for (found, peak) in [(&bytes, 128), (&halves, 64)] {
        let least = 600 * 256 * 64 / peak;
        assert!((least..least * 12 / 10).contains(&found.cycles.compute), "{found}");
    }
    assert_eq!(bytes.memory.tiles[0].temporaries, 600 * 256 + 256 * 64 + 2 * 600 * 64);
    for others in [on(Chip::Bow, F8E4M3FNUZ), on(Chip::C600, F8E4M3FN)] {
        assert!(!multiplies_bytes(&others) && others.cycles.compute > halves.cycles.compute);
    }
}

#[test]
fn a_file_that_was_exported_multiplies_bytes_too() -> Result<()> {
    let (a, b, path) = (matrix(9, 40, 7), matrix(20, 40, 8), tempfile::tempdir()?);
    let path = path.path().join("mixed.onnx");
    let inputs = [[9, 40], [20, 40]].map(|shape| TensorInfo::new(F32, shape));
    InferenceSession::new(mixed::model(), &Device::cpu())?.export_onnx(&path, &inputs)?;
    let mut loaded = InferenceSession::new(popart::onnx::load(&path)?, &ipu(Chip::C600, 4))?;
    assert_eq!(loaded.call::<Array2<f16>>((&a, &b))?.mapv(f16::to_f32), a.dot(&b.t()));
    assert!(multiplies_bytes(&loaded.profile()?));
    Ok(())
}

#[test]
fn an_8_bit_float_is_not_multiplied_by_another_kind_of_number() {
    let product = |right| -> Result<Model> {
        let mut builder = Builder::new();
        let a = builder.input("a", TensorInfo::new(F8E5M2FNUZ, [2, 2]));
        let b = builder.input("b", TensorInfo::new(right, [2, 2]));
        builder.output("y", matmul(a, b));
        builder.finish()
    };
    assert_fails(product(F16).map(drop), &["element types differ", "f8e5m2fnuz", "f16"]);
}
