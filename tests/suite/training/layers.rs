//! The ops of real networks. The expected numbers are PyTorch's.

use popart::ops::{Attention, BinaryCrossEntropyWithLogits, CrossEntropy, CtcLoss, Embedding, HuberLoss, Rotary};
use popart::{GradientCheck, Patterns};

use super::*;
use crate::common::{assert_fails, devices};

/// `sin(1.7 i + phase)` for element number `i`.
fn wave(shape: &[usize], phase: f32) -> ArrayD<f32> {
    let elements = (0..shape.iter().product()).map(|i: usize| (i as f32 * 1.7 + phase).sin());
    ArrayD::from_shape_vec(shape, elements.collect()).unwrap()
}

/// One number that every element bears on.
fn digest(y: Tensor) -> Tensor {
    sum(y * popart::constant(wave(&y.shape(), 0.5)))
}

fn model(inputs: &[ArrayD<f32>], body: impl Fn(&[Tensor]) -> Tensor) -> Result<Model> {
    let mut builder = Builder::new();
    let declare =
        |(i, x): (usize, &ArrayD<f32>)| builder.input(&format!("x{i}"), TensorInfo::new(DataType::F32, x.shape()));
    let tensors: Vec<_> = inputs.iter().enumerate().map(declare).collect();
    builder.output("y", body(&tensors));
    builder.finish()
}

/// Checks values on both devices, with patterns on and off, and then gradients.
#[track_caller]
fn check(inputs: &[ArrayD<f32>], expected: &[f32], body: impl Fn(&[Tensor]) -> Tensor) {
    let model = model(inputs, body).unwrap();
    for (device, patterns) in
        devices().iter().flat_map(|device| [(device, Patterns::default()), (device, Patterns::none())])
    {
        let mut options = SessionOptions::default();
        options.patterns = patterns;
        let mut session = InferenceSession::builder(&model, device).options(options).build().unwrap();
        assert_near(floats(&session.call(inputs).unwrap()), expected, 2e-5);
    }
    GradientCheck::new(model).run(inputs).unwrap();
}

#[test]
fn group_and_rms_norm() {
    let inputs = [wave(&[2, 4, 2], 0.), wave(&[4], 1.), wave(&[4], 2.), wave(&[2], 1.)];
    check(&inputs[..3], &[1.2724], |x| digest(group_norm(x[0], x[1], x[2], 2)));
    check(&inputs, &[6.98241], |x| digest(rms_norm(x[0], x[3])));
    assert_fails(model(&inputs, |x| group_norm(x[0], x[1], x[2], 3)), &["4 channels", "3 equal groups"]);
}

#[test]
fn losses() {
    let inputs = [wave(&[2, 3], 0.) * 3., wave(&[2, 3], 1.) * 0.5 + 0.5];
    check(&inputs, &[1.59589], |x| ops::l1_loss(x[0], x[1]));
    check(&inputs, &[8.54931], |x| HuberLoss::new().delta(1.5).reduction("sum").apply((x[0], x[1])));
    check(&inputs, &[0.795268], |x| ops::binary_cross_entropy(sigmoid(x[0]), x[1]));
    check(&inputs, &[29.8832], |x| BinaryCrossEntropyWithLogits::new().pos_weight(2.0).apply((x[0] * 40, x[1])));
    let smoothed = || CrossEntropy::new().ignore_index(-100).label_smoothing(0.1);
    check(&inputs[..1], &[3.66344], |x| smoothed().apply((x[0], popart::constant(array![2, -100]))));
}

#[test]
fn ctc_with_repeats_padding_and_an_empty_target() {
    let loss = |logits, reduction: &str| {
        let targets = popart::constant(array![[1, 1, 2], [3, 2, -7], [9, 9, 9]]);
        let [times, labels] = [array![5, 4, 2], array![3, 2, 0]].map(popart::constant);
        CtcLoss::new().reduction(reduction).apply((log_softmax(logits), targets, times, labels))
    };
    let inputs = [wave(&[5, 3, 4], 0.) * 2.];
    check(&inputs, &[6.22296, 1.97517, 1.76136], |x| loss(x[0], "none"));
    check(&inputs, &[1.60775], |x| loss(x[0], "mean"));
}

#[test]
fn ctc_posteriors_add_up_to_one_over_a_long_input() {
    let inputs = [wave(&[2000, 1, 30], 0.)];
    let model = model(&inputs, |x| {
        let (targets, log_probs) = (popart::constant(array![[1, 2, 3, 1]]), log_softmax(x[0]));
        let [times, labels] = [array![2000], array![4]].map(popart::constant);
        grad(CtcLoss::new().reduction("sum").apply((log_probs, targets, times, labels)), log_probs)
    });
    let mut session = InferenceSession::new(model.unwrap(), &Device::cpu()).unwrap();
    let gradient: Array3<f32> = session.call(&inputs[0]).unwrap();
    assert!(gradient.outer_iter().all(|time| (time.sum() + 1.0).abs() < 1e-5));
}

#[test]
fn attention_with_grouped_heads_and_masks() {
    let inputs = [wave(&[2, 4, 3, 4], 0.), wave(&[2, 2, 3, 4], 1.), wave(&[2, 2, 3, 4], 2.), wave(&[3, 3], 3.)];
    let attend = |op: Attention, x: &[Tensor], mask| digest(op.apply((x[0], x[1], x[2], mask, None)));
    check(&inputs[..3], &[3.50517], |x| attend(Attention::new(), x, None));
    check(&inputs[..3], &[0.969839], |x| attend(Attention::new().causal(true).scale(0.3), x, None));
    check(&inputs, &[3.0219], |x| attend(Attention::new(), x, Some(x[3])));
    let sees = array![[true, false, true], [false, false, false], [false, true, true]];
    check(&inputs[..3], &[2.11588], |x| attend(Attention::new(), x, Some(popart::constant(&sees))));
}

#[test]
fn rotary_positions_in_both_layouts() {
    let inputs = [wave(&[2, 4, 3, 4], 0.)];
    let positions = || Some(popart::constant(array![5, 0, 2]));
    check(&inputs, &[26.6382], |x| digest(Rotary::new().base(100.0).apply((x[0], positions()))));
    check(&inputs, &[22.1722], |x| digest(Rotary::new().interleaved(true).apply((x[0], None))));
}

#[test]
fn an_embeddings_padding_row_gets_no_gradient() -> Result<()> {
    let table = [wave(&[3, 1], 0.)];
    let rows = |table| Embedding::new().padding_idx(1).apply((table, popart::constant(array![2, 1, 2, 0])));
    let mut session = InferenceSession::new(model(&table, |x| grad(rows(x[0]), x[0]))?, &Device::cpu())?;
    assert_eq!(floats(&session.call(&table)?), [1., 0., 2.]);
    Ok(())
}

#[test]
fn batch_norm_follows_the_mode_and_evaluating_changes_nothing() -> Result<()> {
    graph! {
        fn normed(x: f32[2, 4, 2]) -> f32[] {
            var weight: f32[4] = wave(&[4], 1.);
            var bias: f32[4] = wave(&[4], 2.);
            buffer centre: f32[4] = init::zeros();
            buffer spread: f32[4] = init::ones();
            digest(batch_norm(x, centre, spread, weight, bias))
        }
    }
    let x = wave(&[2, 4, 2], 0.);
    for device in devices() {
        let mut training = TrainingSession::new(normed::model(), Sgd::new(0), &device)?;
        assert_near(&[training.step(&x)?, training.evaluate(&x)?], &[0.103418, 1.0907], 2e-5);
        let weights = training.read_weights()?;
        assert_near(floats(&weights["centre"]), &[0.0561892, -0.0572938, 0.0545939, -0.0482688], 2e-6);
        assert_near(floats(&weights["spread"]), &[0.920536, 0.91853, 0.923364, 0.933776], 2e-6);
    }
    GradientCheck::new(normed::model()).run(&x)
}

#[test]
fn dropout_follows_the_mode_and_the_seed_and_its_gradient_has_its_mask() -> Result<()> {
    graph! {
        fn dropped() -> (f32[], f32[4000], f32[4000]) {
            var w: f32[4000] = init::ones();
            let y = dropout(w, 0.2);
            (sum(y), y.named("y"), grad(y, w).named("slope"))
        }
    }
    for device in devices() {
        let draws = |seed| {
            let mut training = session(dropped::model(), Sgd::new(0), &device, |options| options.seed = seed).unwrap();
            [(); 2].map(|()| {
                assert_eq!(training.evaluate(()).unwrap(), 4000.);
                training.step(()).unwrap();
                let [y, slope] = ["y", "slope"].map(|name| training.metric::<Array1<f32>>(name).unwrap());
                assert!(y == slope && y.iter().all(|y| [0., 1.25].contains(y)) && (y.sum() - 4000.).abs() < 150.);
                y
            })
        };
        let [first, second] = draws(0);
        assert!(first != second && draws(1)[0] != first && draws(0) == [first, second]);
    }
    Ok(())
}
