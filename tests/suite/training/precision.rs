//! Training in `f16` and `bf16`.

use popart::LossScaling;

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    /// The gradient of `w` is `x * factor`, by way of a product.
    fn product(x: f32[1, 1], factor: f32[]) -> f32[] {
        var w: f32[1, 1] = init::ones();
        sum(x @ w) * factor
    }

    fn half<T: Float>(gradient: T[n]) -> T[] {
        var w: T[n] = init::ones();
        sum(w * gradient)
    }
}

#[test]
fn mixed_precision_follows_f32_closely_but_not_exactly() -> Result<()> {
    for device in devices() {
        let [exact, halves @ ..] = [None, Some(DataType::F16), Some(DataType::BF16)].map(|precision| {
            let mut training = session(loss::model(), Sgd::new(0.3), &device, |options| {
                options.training.mixed_precision = precision;
            })?;
            let losses = (0..10).map(|step| training.step(batch(32, step))).collect::<Result<Vec<_>>>();
            assert_eq!(training.read_weights()?["hidden.w"].data_type(), DataType::F32);
            losses
        });
        let exact = exact?;
        for losses in halves {
            let losses = losses?;
            assert_near(&losses, &exact, 2e-2);
            assert_ne!(losses, exact);
        }
    }
    Ok(())
}

fn scaled(scaling: LossScaling, rate: f64, device: &Device) -> Result<TrainingSession> {
    session(product::model(), Sgd::new(rate), device, |options| {
        (options.training.mixed_precision, options.training.loss_scaling) = (Some(DataType::F16), scaling);
    })
}

#[test]
fn loss_scaling_rescues_gradients_that_f16_would_lose() -> Result<()> {
    for device in devices() {
        for (scaling, expected) in
            [(LossScaling::Off, 1.), (LossScaling::Automatic, 0.5), (LossScaling::Fixed(1024.), 0.5)]
        {
            let mut training = scaled(scaling, 2f64.powi(27), &device)?;
            training.step((array![[1f32]], 2f32.powi(-28)))?;
            assert_eq!(floats(&training.read_weights()?["w"]), [expected]);
        }
    }
    assert_fails(scaled(LossScaling::Fixed(0.), 1., &Device::cpu()), &["loss scale is 0"]);
    Ok(())
}

#[test]
fn an_overflow_skips_the_update_and_halves_the_scale_which_later_grows() -> Result<()> {
    for device in devices() {
        let mut training = scaled(LossScaling::Dynamic { initial: 131072., growth_interval: 2 }, 0.25, &device)?;
        // The largest `f16` is 65,504.
        for (scale, updates) in [(131072., 0), (65536., 0), (32768., 1), (32768., 2), (65536., 2), (32768., 3)] {
            training.step((array![[1f32]], 1f32))?;
            assert_eq!((training.metric::<f32>("loss_scale")?, training.step_count()), (scale, updates));
            assert_eq!(floats(&training.read_weights()?["w"]), [1. - 0.25 * updates as f32]);
        }
    }
    Ok(())
}

/// The mean of `f16` weights that start at 1, after 256 updates that are each a quarter of what `f16` resolves there.
fn after_small_updates(device: &Device, configure: impl FnOnce(&mut SessionOptions)) -> Result<f32> {
    let mut training = session(half::model(), Sgd::new(2f64.powi(-13)), device, configure)?;
    (0..256).try_for_each(|_| training.step(Array1::from_elem(64, f16::ONE)).map(drop))?;
    Ok(training.read_weights()?["w"].as_slice::<f16>()?.iter().map(|w| w.to_f32()).sum::<f32>() / 64.)
}

#[test]
fn master_weights_or_stochastic_rounding_keep_small_updates() -> Result<()> {
    let expected = 1. - 256. / 8192.;
    for device in devices() {
        assert_eq!(after_small_updates(&device, |_| {})?, expected);
        assert_eq!(after_small_updates(&device, |options| options.training.master_weights = false)?, 1.);
    }
    let [first, again, other] = [0, 0, 1].map(|seed| {
        after_small_updates(&Device::ipu_model(), |options| {
            (options.training.master_weights, options.seed) = (false, seed);
            options.engine_options.insert("prng.enableStochasticRounding".into(), "true".into());
        })
        .unwrap()
    });
    assert!(first == again && first != other && (first - expected).abs() < 2e-3, "{first}, {again} and {other}");
    Ok(())
}
