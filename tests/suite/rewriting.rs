//! Built-in patterns, and users' own patterns and transforms.

use popart::ops::{Exp, Log};
use popart::prelude::*;
use popart::{Graph, Model, Pattern, Patterns, Transform};

use crate::common::{assert_fails, devices};

fn cancel_exp_log(y: Tensor) -> Option<Tensor> {
    let (_, logarithm) = y.made_by::<Exp>()?;
    Some(logarithm.made_by::<Log>()?.1)
}

/// Its result matches it again.
fn grow(y: Tensor) -> Option<Tensor> {
    y.made_by::<Exp>().map(|(_, x)| exp(x + 0.0))
}

fn double_exponentials(graph: &Graph) -> popart::Result<Graph> {
    graph.rewrite(|y| y.made_by::<Exp>().map(|_| y * 2))
}

fn drop_output(graph: &Graph) -> popart::Result<Graph> {
    let mut graph = graph.clone();
    graph.remove_output_at(0).map(|()| graph)
}

fn drop_input(graph: &Graph) -> popart::Result<Graph> {
    let mut graph = graph.clone();
    graph.remove_input_at(0).map(|()| graph)
}

popart::register!(Pattern::new("cancel_exp_log", cancel_exp_log).opt_in());
popart::register!(Pattern::new("grow", grow).opt_in());
popart::register!(Pattern::new("wrong_shape", |y| y.made_by::<Exp>().map(|_| sum(y))).opt_in());
popart::register!(Transform::new("double_exponentials", double_exponentials));
popart::register!(Transform::new("halve_everything", |graph| graph.rewrite(|y| Some(y / 2))));
popart::register!(Transform::new("drop_output", drop_output));
popart::register!(Transform::new("drop_input", drop_input));

graph! {
    fn round_trip(x: f32[2]) -> f32[2] {
        exp(log(x))
    }

    fn wasteful(x: f32[2, 3]) -> f32[2, 3] {
        let same = transpose(transpose(x * 1.0));
        sin(same) + sin(x) * sqrt(arange(3) as f32 + 1.0)
    }

    fn loss(x: f32[]) -> f32[] {
        var w: f32[] = init::zeros();
        exp(w) * x
    }
}

fn with_patterns(model: Model, device: &Device, patterns: Patterns) -> popart::Result<InferenceSession> {
    let mut options = SessionOptions::default();
    options.patterns = patterns;
    InferenceSession::builder(model, device).options(options).build()
}

fn transforming(checkpoint: &str, names: &[&str]) -> SessionOptions {
    let mut options = SessionOptions::default();
    let names = names.iter().map(|&name| name.into()).collect();
    options.experimental_settings.custom_transform_applier_settings.insert(checkpoint.into(), names);
    options
}

#[test]
fn patterns_are_chosen_by_name() -> popart::Result<()> {
    for device in devices() {
        let first = |patterns| {
            Ok::<_, popart::Error>(
                with_patterns(round_trip::model(), &device, patterns)?.call::<Array1<f32>>(array![-1f32, 1.])?[0],
            )
        };
        assert!(first(Patterns::default())?.is_nan());
        assert_eq!(first(Patterns::none().with("cancel_exp_log", true))?, -1.);
        assert!(first(Patterns::default().with("grow", true))?.is_nan());
        assert_fails(first(Patterns::none().with("wrong_shape", true)), &["pattern 'wrong_shape'", "f32[]", "f32[2]"]);
        assert_fails(first(Patterns::none().with("fold_constant", true)), &["did you mean 'fold_constants'?"]);
    }
    Ok(())
}

#[test]
fn built_in_patterns_save_work_and_keep_bits() -> popart::Result<()> {
    let x = array![[f32::NAN, -0.0, 1.5], [f32::INFINITY, 0.0, -2.0]];
    let run = |patterns| {
        let mut session = with_patterns(wasteful::model(), &Device::ipu_model(), patterns)?;
        Ok::<_, popart::Error>((session.call::<Array2<f32>>(&x)?.mapv(f32::to_bits), session.profile()?.cycles.compute))
    };
    let (bits, most) = run(Patterns::none())?;
    let (_, least) = run(Patterns::default())?;
    for name in ["fold_constants", "common_subexpressions", "merge_views", "identities"] {
        let (same, cycles) = run(Patterns::default().with(name, false))?;
        assert!(same == bits && least < cycles && cycles < most, "without {name}: {least}, {cycles}, {most}");
    }
    Ok(())
}

#[test]
fn transforms_run_at_their_checkpoints() -> popart::Result<()> {
    for device in devices() {
        let run = |checkpoint, names| {
            let builder = InferenceSession::builder(round_trip::model(), &device);
            builder
                .options(transforming(checkpoint, names))
                .build()?
                .call::<Array1<f32>>(array![1f32, 1.])
                .map(|y| y[0])
        };
        for checkpoint in ["Fwd0", "Fwd1", "Bwd0", "PreAlias"] {
            assert_eq!(run(checkpoint, &["double_exponentials", "double_exponentials"])?, 4.);
        }
        for checkpoint in ["MainLoops", "Final"] {
            assert_eq!(run(checkpoint, &["halve_everything"])?, 0.5);
        }
        assert_fails(
            run("Fwd0", &["double_exponential"]),
            &["unknown transform", "did you mean 'double_exponentials'?"],
        );
        assert_fails(run("Fwd9", &[]), &["unknown checkpoint 'Fwd9'"]);
        assert_fails(run("Fwd0", &["drop_output"]), &["transform 'drop_output'", "changes the outputs"]);
        assert_fails(run("Final", &["drop_input"]), &["transform 'drop_input'", "nothing defines"]);
    }
    Ok(())
}

#[test]
fn transforms_and_gradient_anchors_work_in_training() -> popart::Result<()> {
    for device in devices() {
        let data_flow = DataFlow::new(2).anchor("Gradient___w", AnchorReturnType::Sum);
        let builder = TrainingSession::builder(loss::model(), Sgd::new(0.0), &device).data_flow(data_flow);
        let mut training = builder.options(transforming("Fwd0", &["double_exponentials"])).build()?;
        assert_eq!(training.step(3f32)?, 6.);
        assert_eq!(training.run(StepIo::new().input("x", &array![3f32, 4.]))?["Gradient___w"], arr0(14f32).into());
    }
    Ok(())
}
