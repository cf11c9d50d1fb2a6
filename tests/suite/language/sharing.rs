//! `#[shared]`, `#[evaluate]` and `#[track_caller]`.

use popart::prelude::*;

use super::build;

graph! {
    fn scaled(x: f32[n]) -> f32[n] {
        var w: f32[n] = 2.0;
        (x * w).named("product")
    }
}

#[test]
fn a_shared_call_uses_the_same_weights_and_their_gradients_add_up() {
    graph! {
        fn loss(x: f32[1]) -> f32[] {
            let a = scaled(x) as "net";
            #[shared]
            let b = scaled(a) as "net";
            let mut c = #[shared] scaled(x) as "net";
            for _ in 0..2 {
                c = #[shared] { scaled(c) as "other" };
            }
            sum(b + c)
        }
    }
    // The loss is w² x + w v² x, whose slopes are (2 w + v²) x and 2 w v x.
    let mut training = TrainingSession::new(loss::model(), Sgd::new(0.125), &Device::cpu()).unwrap();
    assert_eq!(training.step(array![1f32]).unwrap(), 12.);
    let weights = training.read_weights().unwrap();
    assert!(weights.names().eq(["net.w", "other.w"]));
    assert_eq!(weights["net.w"].as_slice::<f32>().unwrap(), [1.]);
    assert_eq!(weights["other.w"].as_slice::<f32>().unwrap(), [1.]);
}

#[test]
fn a_shared_buffer_has_what_the_first_call_wrote() {
    graph! {
        fn count() -> f32[] {
            buffer calls: f32[] = 0;
            calls += 1.0;
            calls
        }

        fn both(x: f32[1]) -> f32[1] {
            x * count() + #[shared] count()
        }
    }
    let mut session = InferenceSession::new(both::model(), &Device::cpu()).unwrap();
    assert_eq!(session.call::<Array1<f32>>(array![10f32]).unwrap(), array![12.]);
    assert_eq!(session.call::<Array1<f32>>(array![10f32]).unwrap(), array![34.]);
}

#[test]
fn sharing_is_offered_and_checked() {
    graph! {
        fn twice(x: f32[2]) -> f32[2] {
            scaled(scaled(x))
        }

        fn misfit(x: f32[2]) -> f32[2] {
            scaled(x) + #[shared] scaled(x[..1])
        }
    }
    let error = |model| build(model, &[&[2]]).unwrap_err().to_string();
    assert!(error(twice::model()).contains("mark the second `#[shared]`"));
    assert!(error(misfit::model()).contains("f32[2] first and then a var of f32[1]"), "{}", error(misfit::model()));
}

#[test]
fn a_block_in_evaluation_mode_drops_nothing_and_keeps_its_statistics_but_trains() {
    graph! {
        fn normed(x: f32[batch, 1]) -> f32[batch, 1] {
            buffer mean: f32[1] = 1.0;
            buffer variance: f32[1] = 4.0;
            var gain: f32[1] = 1.0;
            let y = dropout(batch_norm(x, mean, variance, gain, eps = 0.0), 0.5);
            let attended = attention(y[.., .., None], y[.., .., None], y[.., .., None], dropout = 0.5);
            attended[.., .., 0]
        }

        fn loss(x: f32[batch, 1]) -> f32[] {
            let frozen = #[evaluate] { normed(x) as "frozen" };
            sum(frozen) + 0.0 * sum(normed(x) as "live")
        }
    }
    let mut training = TrainingSession::new(loss::model(), Sgd::new(0.5), &Device::cpu()).unwrap();
    assert_eq!(training.step(array![[3f32], [5.], [9.], [11.]]).unwrap(), 12.);
    let weights = training.read_weights().unwrap();
    let value = |name: &str| weights[name].as_slice::<f32>().unwrap()[0];
    assert_eq!((value("frozen.mean"), value("frozen.variance"), value("frozen.gain")), (1., 4., -5.));
    assert!((value("live.mean") - 1.6).abs() < 1e-6);
}

#[test]
fn a_function_that_tracks_its_caller_blames_that_line() {
    graph! {
        #[track_caller]
        fn library(x: Tensor) -> Tensor {
            reshape(x, [7])
        }

        fn user(x: f32[2], line: &std::sync::Arc<std::sync::OnceLock<u32>>) -> Tensor {
            line.get_or_init(|| line!() + 1);
            library(x)
        }
    }
    let line = std::sync::Arc::default();
    let error = build(user::model(&line), &[&[2]]).unwrap_err();
    assert_eq!(error.location().map(|at| at.line()), line.get().copied());
}
