//! `#[evaluate]` and `#[shared]`, where they meet the rest of training.

use popart::lora::Lora;
use popart::{Quantization, SharedWeights, Subgraph, TensorInfo, onnx};

use super::*;
use crate::common::{assert_fails, devices};

/// Doubles its input in training mode.
#[custom_op(signature = (x: f32[n, 4]) -> f32[n, 4])]
struct Moody;

graph! {
    impl Expand for Moody {
        fn expand(&self, x: Tensor) -> Tensor {
            select(popart::training(), x * 2.0, x)
        }
    }

    fn both_moods(x: f32[n, 4]) -> f32[] {
        var w: f32[] = 1.0;
        let x = x * w;
        let calm = #[evaluate] { moody(x) };
        sum(calm) + 10.0 * sum(moody(x))
    }

    fn normed(x: f32[n, 4]) -> f32[n, 3] {
        let hidden = nn::batch_norm(nn::linear(x, 64) as "in") as "norm";
        nn::linear(dropout(tanh(nn::linear(hidden, 64) as "middle"), 0.5), 3) as "out"
    }

    fn around(x: f32[n, 4], labels: i32[n], body: &Model) -> f32[] {
        let scores = #[evaluate] #[recompute] { body(x = x) as "body" };
        cross_entropy(scores[0], labels)
    }

    fn twice(x: f32[n, 4], labels: i32[n], body: &Model) -> f32[] {
        let first = #[evaluate] { body(x = x) as "body" };
        let second = #[evaluate] #[shared] { body(x = x) as "body" };
        cross_entropy((first[0] + second[0]) / 2.0, labels)
    }

    fn recorded_before(x: f32[n, 4]) -> f32[] {
        var w: f32[] = 1.0;
        let drops = Subgraph::new("drops", &[x.info()], |inputs| vec![dropout(inputs[0], 0.5)]);
        let kept = #[evaluate] { drops.call(&[x]) };
        sum(kept[0] * w)
    }
}

/// The loss of one step, and the weights after it.
fn stepped(model: Model, device: &Device, configure: impl FnOnce(&mut SessionOptions)) -> Result<(f32, Arrays)> {
    let mut training = session(model, Sgd::new(0.5), device, configure)?;
    let (before, loss) = (training.evaluate(batch(8, 0))?, training.step(batch(8, 0))?);
    assert_near(&[loss], &[before], 1e-5);
    Ok((loss, training.read_weights()?))
}

fn exported() -> Result<Model> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.onnx");
    InferenceSession::new(normed::model(), &Device::cpu())?
        .export_onnx(&path, &[TensorInfo::new(DataType::F32, [8, 4])])?;
    onnx::load(&path)
}

#[test]
fn an_op_that_reads_the_mode_has_that_of_its_block() -> Result<()> {
    let mut training = TrainingSession::new(both_moods::model(), Sgd::new(1), &Device::cpu())?;
    assert_eq!(training.step(array![[1f32, 0., 0., 0.]])?, 21.);
    assert_eq!(floats(&training.read_weights()?["w"]), [-20.]);
    Ok(())
}

#[test]
fn a_model_of_any_kind_evaluates_in_a_step_and_can_be_shared() -> Result<()> {
    let adapted = |model| Lora::new(2, ["middle*"]).dropout(0.5).adapt(model);
    for body in [normed::model(), exported()?, adapted(normed::model())?, adapted(exported()?)?] {
        for device in devices() {
            let (once, weights) = stepped(around::model(&body), &device, |_| ())?;
            let (again, others) = stepped(twice::model(&body), &device, |_| ())?;
            assert_near(&[again], &[once], 1e-5);
            let of_floats = |all: Arrays| all.into_iter().filter(|it| it.1.data_type().is_float()).collect();
            assert_weights_near(&of_floats(others), &of_floats(weights), 1e-5);
        }
    }
    Ok(())
}

#[test]
fn a_server_follows_adapters_that_train_over_quantised_weights_which_are_used_twice() -> Result<()> {
    let (weights, cpu) = (SharedWeights::new(), Device::cpu());
    let model = twice::model(&Lora::new(2, ["middle.weight"]).adapt(normed::model())?);
    let mut options = SessionOptions::default();
    options.quantization = Some(Quantization::int8());
    let server = InferenceSession::builder(&model, &cpu).options(options.clone()).share_weights(&weights).build()?;
    options.training.accumulation_factor = 2;
    let optimizer = Adam::new(0.05).moving_average(0.5);
    let mut training =
        TrainingSession::builder(&model, optimizer, &cpu).options(options).share_weights(&weights).build()?;
    let (mut fork, mut losses) = (server.fork()?, Vec::new());
    for _ in 0..7 {
        let served: f32 = fork.call(batch(8, 0))?;
        training.evaluate_averaged(batch(8, 0))?;
        assert!(training.step((Array2::from_elem((8, 4), f32::NAN), batch(8, 0).1)).is_err());
        assert_near(&[*losses.push_mut(training.step(batch(8, 0))?)], &[served], 1e-5);
    }
    assert!(losses[6] < losses[0], "{losses:?}");
    Ok(())
}

#[test]
fn a_gradient_flows_through_a_recurrent_layer_that_evaluates() -> Result<()> {
    graph! {
        fn tagged(x: f32[n, 4], labels: i32[n], drops: f64) -> f32[] {
            let (y, _, _) = nn::lstm(x[.., None, ..], 3, num_layers = 2, dropout = drops) as "lstm";
            cross_entropy(y[.., 0, ..], labels)
        }

        fn calm(x: f32[n, 4], labels: i32[n]) -> f32[] {
            #[evaluate]
            {
                tagged(x, labels, 0.5)
            }
        }
    }
    for device in devices() {
        let (_, expected) = stepped(tagged::model(0.0), &device, |_| ())?;
        assert_weights_near(&stepped(calm::model(), &device, |_| ())?.1, &expected, 1e-6);
    }
    Ok(())
}

#[test]
fn a_subgraph_that_was_recorded_for_training_is_refused() -> Result<()> {
    let mut training = TrainingSession::new(recorded_before::model(), Sgd::new(1), &Device::cpu())?;
    assert_fails(training.step(batch(8, 0).0), &["recorded for training mode", "modes.rs"]);
    Ok(())
}
