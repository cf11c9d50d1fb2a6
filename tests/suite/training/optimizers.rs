//! Optimisers and their settings.

use popart::{Configured, Hyperparameter, Update, UpdateRule};

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    /// Its gradients are its inputs.
    fn pulled(for_w: f32[3], for_b: f32[1]) -> f32[] {
        var w: f32[3] = array![1f32, -2., 0.5];
        var b: f32[1] = array![3f32];
        sum(w * for_w) + sum(b * for_b)
    }
}

const GRADIENTS: [[f32; 3]; 4] = [[0.5, -1., 0.], [0.25, 2., 0.], [-3., 0.125, 1.], [1., 1., -0.5]];

fn trained(optimizer: impl Optimizer, device: &Device) -> Result<Arrays> {
    let mut training = TrainingSession::new(pulled::model(), optimizer, device)?;
    for gradient in GRADIENTS {
        training.step((Array1::from_iter(gradient), array![1f32]))?;
    }
    training.read_weights()
}

/// The expected weights are PyTorch's, and for Lamb those of the paper's algorithm in NumPy.
#[test]
fn each_optimizer_follows_its_reference() -> Result<()> {
    let cases: [(Configured, [f32; 3]); 14] = [
        (Sgd::new(0.1).configured(), [1.125, -2.2125, 0.45]),
        (
            Sgd::new(0.1).momentum(0.9).dampening(0.25).weight_decay(0.1).configured(),
            [1.0564321, -2.0067735, 0.35780182],
        ),
        (Sgd::new(0.1).momentum(0.9).nesterov(true).configured(), [1.33227, -2.502165, 0.324]),
        (Adam::new(0.1).configured(), [0.8769088, -2.0159473, 0.41531923]),
        (
            Adam::new(0.1).beta1(0).beta2(0.5).eps(0.1).weight_decay(0.1).configured(),
            [0.91668415, -2.0828733, 0.38116792],
        ),
        (AdamW::new(0.1).configured(), [0.8733512, -2.0081542, 0.4133861]),
        (Adamax::new(0.1).weight_decay(0.1).configured(), [0.8578758, -1.9547963, 0.25600922]),
        (RmsProp::new(0.1).configured(), [0.22146095, -2.3629522, -0.050986685]),
        (RmsProp::new(0.1).alpha(0.9).momentum(0.5).centered(true).configured(), [0.47000885, -2.057616, 0.14847848]),
        (Adagrad::new(0.1).configured(), [0.9224465, -2.035796, 0.44472137]),
        (
            Adagrad::new(0.1).lr_decay(0.5).initial_accumulator_value(2).configured(),
            [0.98890483, -2.0091481, 0.4822265],
        ),
        (Adadelta::new(0.1).configured(), [0.9997328, -2.0003803, 0.4998923]),
        (Adadelta::new(0.1).rho(0.5).eps(0.1).weight_decay(0.1).configured(), [0.95778596, -2.0452147, 0.4770417]),
        (Lamb::new(0.1).configured(), [0.84023416, -2.162799, 0.25895658]),
    ];
    for device in devices() {
        for (optimizer, expected) in &cases {
            println!("{optimizer:?}");
            assert_near(floats(&trained(optimizer.clone(), &device)?["w"]), expected, 2e-6);
        }
    }
    Ok(())
}

#[test]
fn weights_get_their_own_settings_by_pattern() -> Result<()> {
    let device = Device::cpu();
    let weights = trained(Sgd::new(1.0).with("*", "learning_rate", 0.5).with("b", "learning_rate", 0.25), &device)?;
    assert_eq!((floats(&weights["w"]), floats(&weights["b"])), (&[1.625, -3.0625, 0.25][..], &[2.][..]));
    let weights =
        trained(Sgd::new(1.0).weight_decay(0.5).freeze("*").unfreeze("b").with("b", "weight_decay", 0), &device)?;
    assert_eq!((floats(&weights["w"]), floats(&weights["b"])), (&[1., -2., 0.5][..], &[-1.][..]));
    Ok(())
}

#[test]
fn clipping_scales_all_gradients_by_their_joint_norm() -> Result<()> {
    for device in devices() {
        let mut training = TrainingSession::new(pulled::model(), Sgd::new(1.0).clip_norm(2.5), &device)?;
        training.step((array![3f32, 0., 0.], array![4f32]))?;
        assert_eq!(training.metric::<f32>("gradient_norm")?, 5.);
        training.step((array![0f32, 1., 0.], array![0f32]))?;
        let weights = training.read_weights()?;
        assert_near(&[floats(&weights["w"]), floats(&weights["b"])].concat(), &[-0.5, -3., 0.5, 1.], 1e-6);
    }
    Ok(())
}

#[test]
fn schedules_and_changed_hyperparameters_take_effect() -> Result<()> {
    for device in devices() {
        let optimizer = Sgd::new(1.0).with("b", "learning_rate", 1).schedule(Schedule::cosine(3, 0.0).warm_up(2));
        let mut training = TrainingSession::new(pulled::model(), optimizer, &device)?;
        training.set_hyperparameter_for("b", "learning_rate", 2)?;
        let mut b = 3.;
        for factor in [0.5, 1., 1., 0.75, 0.25, 0., 0.] {
            training.set_hyperparameter("learning_rate", 0)?;
            training.step((array![1f32, 1., 1.], array![1f32]))?;
            b -= 2. * factor;
            assert_near(floats(&training.read_weights()?["b"]), &[b], 1e-6);
        }
        assert_eq!(floats(&training.read_weights()?["w"]), [1., -2., 0.5]);
        assert_eq!(training.hyperparameter("learning_rate")?, 0.);
    }
    Ok(())
}

/// Steps by the sign of the gradients' sum.
struct Majority;

impl UpdateRule for Majority {
    fn hyperparameters(&self) -> Vec<Hyperparameter> {
        vec![Hyperparameter::new("learning_rate", 0.5)]
    }

    fn update(&self, weight: Tensor, gradient: Tensor, update: &Update) -> Tensor {
        weight - ops::sign(update.state("sum", |sum| sum + gradient)) * update.get("learning_rate")
    }
}

#[test]
fn a_users_rule_is_an_optimizer() -> Result<()> {
    for device in devices() {
        let weights = trained(Majority.freeze("b"), &device)?;
        assert_eq!((floats(&weights["w"]), floats(&weights["b"])), (&[1., -3., -0.5][..], &[3.][..]));
    }
    Ok(())
}

#[test]
fn wrong_settings_are_refused() -> Result<()> {
    let device = Device::cpu();
    assert_fails(trained(Adam::new(-1.0), &device), &["Adam", "learning_rate is -1"]);
    assert_fails(trained(Adam::new(f64::NAN), &device), &["learning_rate is NaN"]);
    assert_fails(trained(AdamW::new(0.1).beta2(1), &device), &["beta2 is 1", "below 1"]);
    assert_fails(trained(Sgd::new(0.1).nesterov(true), &device), &["nesterov needs momentum"]);
    assert_fails(trained(Sgd::new(0.1).with("w", "weight_decoy", 1), &device), &["did you mean 'weight_decay'"]);
    assert_fails(trained(Sgd::new(0.1).freeze("x.*"), &device), &["'x.*' matches no weight"]);
    assert_fails(trained(Sgd::new(0.1).schedule(Schedule::from_fn(|_| f64::NAN)), &device), &["schedule gives NaN"]);
    let mut training = TrainingSession::new(pulled::model(), Majority, &device)?;
    assert_fails(training.set_hyperparameter("lr", 0.1), &["Majority has no hyper-parameter 'lr', only learning_rate"]);
    assert_fails(training.set_hyperparameter_for("w", "learning_rate", 0.1), &["wasn't built `with`"]);
    Ok(())
}
