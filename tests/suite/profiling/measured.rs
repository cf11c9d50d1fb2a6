//! `profile` on the CPU. `scripts/check_profile_page.py` opens the page in a browser.

use std::time::Duration;

use popart::prelude::*;
use popart::profile::{Footprint, Op};
use popart::{Profile, Result, Session};
use serde_json::Value;

use super::{WEIGHTS, chosen, classify, dense, loss, rows};
use crate::common::assert_fails;

/// Sleeps for as many milliseconds as its input says, and fails if that is negative.
#[custom_op(signature = (x: f32[]) -> f32[], no_grad)]
struct Nap;

impl Compute for Nap {
    fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
        let milliseconds = x.as_slice::<f32>()?[0];
        let time = Duration::try_from_secs_f32(milliseconds / 1e3).map_err(popart::Error::other)?;
        (milliseconds > 0.0).then(|| std::thread::sleep(time));
        y.as_slice_mut()?[0] = milliseconds;
        Ok(())
    }
}

graph! {
    fn napping(x: f32[]) -> f32[] {
        exp(repeat(3, x, |x| nap(x)))
    }

    fn collatz(start: i64[]) -> i64[] {
        while_loop(start, |n| n != 1, |n| cond(n % 2 == 0, || n / 2, || n * 3))
    }

    fn placed(x: f32[n, 32], y: f32[n, 4]) -> f32[] {
        #[ipu(0)]
        let hidden = relu(dense(x, 16) as "first");
        #[ipu(1)]
        let scores = dense(hidden, 4) as "second";
        mse_loss(scores, y)
    }

    fn from_layers(x: f32[n, 32]) -> f32[n, 4] {
        nn::linear(x, 4) as "head"
    }

    fn nested(x: f32[4, 4]) -> f32[4, 4] {
        repeat(2, x, |x| softmax(repeat(5, x, |x| tanh(x @ x))))
    }
}

/// A session's profile, once its parts have been found to add up.
fn checked(session: &mut Session) -> Result<Profile> {
    let profile = session.profile()?;
    let (measured, memory) = (profile.measured.as_ref().unwrap(), &profile.memory);
    assert_eq!(profile.ops.iter().map(|op| op.nanoseconds).sum::<u64>(), measured.nanoseconds);
    assert_eq!(profile.seconds(), measured.nanoseconds as f64 / 1e9);
    // Each step's mean is rounded down.
    let [steps, runs] =
        [0, 1].map(|more| profile.steps.iter().map(|it| (it.nanoseconds + more) * it.runs).sum::<u64>());
    assert!((steps..runs).contains(&measured.nanoseconds));
    assert!(profile.steps.windows(2).all(|pair| pair[0].start + pair[0].nanoseconds <= pair[1].start));
    assert!(
        profile
            .loops
            .iter()
            .all(|it| it.start <= it.first_round_end && it.first_round_end <= it.end && it.end <= measured.nanoseconds)
    );

    assert_eq!(
        (memory.total_bytes, memory.always_live_bytes),
        (measured.bytes.total(), measured.bytes.total() - measured.bytes.arena)
    );
    assert!(profile.steps.iter().all(|it| (memory.always_live_bytes..=memory.total_bytes).contains(&it.live_bytes)));
    let peak = profile.steps.iter().map(|it| it.live_bytes).max().unwrap();
    assert_eq!(memory.peak_step.map_or(memory.always_live_bytes, |step| profile.steps[step].live_bytes), peak);
    assert_eq!(memory.alive_at_peak.iter().map(|it| it.bytes).sum::<usize>(), peak - measured.bytes.scratch);
    assert_eq!(Profile::from_json(&profile.to_json())?, profile);
    Ok(profile)
}

fn bytes(profile: &Profile) -> Footprint {
    profile.measured.as_ref().unwrap().bytes
}

fn op<'a>(profile: &'a Profile, name: &str) -> Option<&'a Op> {
    profile.ops.iter().find(|op| op.name == name)
}

#[test]
fn a_call_has_its_ops_by_layer_and_line_with_what_was_fused() -> Result<()> {
    let mut session = InferenceSession::new(classify::model(), &Device::cpu())?;
    session.call::<Array2<f32>>(rows(2, 32))?;
    session.call::<Array2<f32>>(rows(8, 32))?;
    let profile = checked(&mut session)?;
    let line = 1 + include_str!("mod.rs").lines().position(|line| line.contains("x @ w + b")).unwrap();
    assert!(
        profile.ops.iter().all(|op| op.source.contains(&format!("mod.rs:{line}:")) && op.runs == 1 && !op.backward)
    );
    let ops =
        Vec::from_iter(profile.ops.iter().map(|op| format!("{} in {}: {}", op.name, op.layer, op.fused.join(" "))));
    assert_eq!(ops, ["matmul in body.up: add relu", "matmul in body.down: add tanh", "matmul in head: add"]);

    // Packings have taken the place of the matrices, and are padded.
    let (found, biases) = (bytes(&profile), 64 + 16 + 4);
    assert_eq!((found.weights, found.optimizer_state, found.inputs_and_outputs), (4 * biases, 0, 4 * 8 * (32 + 4)));
    assert!(found.packed >= 4 * (WEIGHTS - biases));
    let in_arena = Vec::from_iter(profile.steps.iter().map(|it| it.live_bytes - profile.memory.always_live_bytes));
    assert_eq!(in_arena, [4 * 8 * 64, 4 * 8 * (64 + 16), 4 * 8 * 16]);
    assert!(profile.memory.variables.iter().any(|it| it.name.starts_with("body.up.w, packed")));
    Ok(())
}

#[test]
fn a_ready_made_layer_has_the_line_that_calls_it() -> Result<()> {
    let mut session = InferenceSession::new(from_layers::model(), &Device::cpu())?;
    session.call::<Array2<f32>>(rows(2, 32))?;
    let product = op(&checked(&mut session)?, "matmul").unwrap().clone();
    assert!(product.source.contains("measured.rs") && product.layer == "head", "{product:?}");
    Ok(())
}

#[test]
fn a_step_has_its_passes_apart_and_asking_changes_nothing() -> Result<()> {
    let new = || TrainingSession::new(loss::model(), Adam::new(0.01), &Device::cpu());
    let (mut asked, mut left_alone, batch) = (new()?, new()?, (rows(8, 32), rows(8, 4)));
    for _ in 0..3 {
        assert_eq!(asked.step((&batch.0, &batch.1))?, left_alone.step((&batch.0, &batch.1))?);
        assert_eq!(checked(&mut asked)?, checked(&mut asked)?);
        asked.summary()?;
    }
    assert_eq!((asked.read_weights()?, asked.step_count()), (left_alone.read_weights()?, 3));

    let profile = checked(&mut asked)?;
    for (layer, backward) in ["body.up", "body.down", "head"].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        assert!(profile.ops.iter().any(|op| op.name == "matmul" && op.layer == layer && op.backward == backward));
    }
    assert_eq!(bytes(&profile).weights, 4 * WEIGHTS);
    // Adam's two moments, and a few scalars.
    assert!((8 * WEIGHTS..8 * WEIGHTS + 200).contains(&bytes(&profile).optimizer_state));
    let text = profile.to_string();
    assert!(
        ["%  forward", "%  backward", "%  update", "By layer", "By source"].iter().all(|part| text.contains(part)),
        "{text}"
    );

    asked.evaluate((&batch.0, &batch.1))?;
    assert!(checked(&mut asked)?.ops.iter().all(|op| !op.backward && op.name != "update"));
    Ok(())
}

#[test]
fn a_users_op_is_timed_in_every_run_and_a_failed_run_has_no_profile() -> Result<()> {
    let mut session = InferenceSession::new(napping::model(), &Device::cpu())?;
    assert_fails(session.profile(), &["measured", "`call`"]);
    session.prepare_device()?;
    assert_fails(session.profile(), &["measured", "`call`"]);
    (0..20).try_for_each(|_| session.call::<f32>(arr0(0f32)).map(drop))?;
    session.call::<f32>(arr0(2f32))?;
    let nap = op(&checked(&mut session)?, "nap").unwrap().clone();
    // A sleep is never short.
    assert!(nap.runs == 3 && nap.nanoseconds >= 3 * 2_000_000, "{nap:?}");
    assert_fails(session.fork()?.profile(), &["measured"]);
    assert!(session.call::<f32>(arr0(-1f32)).is_err());
    assert_fails(session.profile(), &["succeeded"]);
    Ok(())
}

#[test]
fn loops_and_branches_are_counted_as_they_went_in_the_last_run() -> Result<()> {
    let mut session = InferenceSession::new(collatz::model(), &Device::cpu())?;
    for halvings in [10, 3, 0, 40] {
        session.call::<i64>(arr0(1i64 << halvings))?;
        let profile = checked(&mut session)?;
        let halved = profile.ops.iter().filter(|op| op.name.contains("div")).map(|op| op.runs).sum::<u64>();
        assert_eq!((halved, profile.loops.iter().map(|it| it.rounds).sum::<f64>()), (halvings, halvings as f64));
        assert!(op(&profile, "multiply").is_none());
        assert!(profile.ops.iter().all(|op| !op.source.contains("control.rs")), "{profile}");
    }
    let mut session = InferenceSession::new(nested::model(), &Device::cpu())?;
    session.call::<Array2<f32>>(rows(4, 4))?;
    let profile = checked(&mut session)?;
    assert_eq!(["matmul", "softmax"].map(|name| op(&profile, name).unwrap().runs), [10, 2]);
    assert_eq!(Vec::from_iter(profile.loops.iter().map(|it| it.rounds)), [5.0, 2.0]);
    assert!(profile.ops.iter().all(|op| op.source.contains("measured.rs")), "{profile}");
    Ok(())
}

#[test]
fn a_model_whose_shapes_depend_on_data_has_all_its_programs() -> Result<()> {
    let mut session = InferenceSession::new(chosen::model(), &Device::cpu())?;
    for keep in [[true, false, true], [false, true, false], [true, false, true]] {
        session.call::<Array2<f32>>((rows(3, 32), Array1::from_vec(keep.into())))?;
        let profile = checked(&mut session)?;
        assert!(
            ["nonzero", "matmul"].iter().all(|name| op(&profile, name).is_some_and(|op| op.runs == 1)),
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn runs_of_several_batches_replicas_and_pipelines_have_profiles() -> Result<()> {
    for (replicas, enable_pipelining) in [(1, false), (2, false), (1, true)] {
        let mut options = SessionOptions::default();
        (options.replicas, options.enable_pipelining) = (Replicas::new(replicas), enable_pipelining);
        options.training.accumulation_factor = 4;
        let mut session =
            TrainingSession::builder(placed::model(), Sgd::new(0.1), &Device::cpu()).options(options).build()?;
        let leading = if replicas > 1 { vec![4, replicas, 8] } else { vec![4, 8] };
        let [x, y] = [32, 4].map(|width| ArrayD::<f32>::ones([&leading[..], &[width]].concat()));
        session.run(StepIo::new().input("x", &x).input("y", &y))?;
        let profile = checked(&mut session)?;
        assert!(profile.ops.iter().any(|op| op.backward) && op(&profile, "update").is_some(), "{profile}");
    }
    Ok(())
}

#[test]
fn no_report_of_a_measurement_speaks_of_the_ipu() -> Result<()> {
    let mut options = SessionOptions::default();
    options.report_options.extend(["showExecutionSteps", "showVarStorage"].map(|key| (key.into(), "true".into())));
    let mut session = InferenceSession::builder(classify::model(), &Device::cpu()).options(options).build()?;
    session.call::<Array2<f32>>(rows(8, 32))?;
    let profile = session.profile()?;
    let (text, trace) = (profile.to_string(), profile.to_chrome_trace());
    assert!(["Execution steps", "head.b: f32[4]", "measured µs"].iter().all(|part| text.contains(part)), "{text}");
    for report in [&text, &trace, &profile.to_json(), &profile.to_html()] {
        for word in ["tile", "cycle", "ipu", "estimate"] {
            assert!(!report.to_lowercase().contains(word), "{word} is in {report}");
        }
    }

    let trace: Value = serde_json::from_str(&trace).unwrap();
    let events = |kind| trace["traceEvents"].as_array().unwrap().iter().filter(move |event| event["ph"] == kind);
    let ops = Vec::from_iter(events("X").filter(|event| event["name"] == "matmul"));
    assert_eq!(Vec::from_iter(ops.iter().map(|it| &it["args"]["layer"])), ["body.up", "body.down", "head"]);
    let nanoseconds: f64 = ops.iter().map(|it| (it["dur"].as_f64().unwrap() * 1e3).round()).sum();
    assert_eq!(nanoseconds, profile.measured.unwrap().nanoseconds as f64);
    let levels = events("C").map(|it| it["args"].as_object().unwrap().values().flat_map(Value::as_u64).sum::<u64>());
    assert!(levels.eq(profile.steps.iter().map(|step| step.live_bytes as u64)));
    Ok(())
}

#[test]
fn a_stored_measurement_opens_and_a_damaged_one_is_refused() -> Result<()> {
    let stored = include_str!("../formats/profile-v2.json");
    let found = Profile::from_json(stored)?;
    assert_eq!((op(&found, "matmul").unwrap().runs, found.loops.len(), bytes(&found).inputs_and_outputs), (10, 2, 128));
    assert!(found.to_string().contains("Measured on the CPU") && found.to_chrome_trace().contains("5 rounds"));
    assert_fails(Profile::from_json(&stored.replacen("\"op\":0", "\"op\":99", 1)), &["doesn't have"]);
    assert_fails(Profile::from_json(&stored.replacen("\"version\":2", "\"version\":1", 1)), &["version 1"]);
    Ok(())
}

#[test]
fn the_optimisers_own_ops_are_updates_and_no_op_names_a_line_of_the_library() -> Result<()> {
    for mixed_precision in [None, Some(DataType::F16)] {
        let mut options = SessionOptions::default();
        options.training.mixed_precision = mixed_precision;
        let schedule = Schedule::cosine(10, 0.1);
        let optimizer = Adam::new(0.01).clip_norm(1).moving_average(0.9).schedule(schedule).keep_gradients("x");
        let model = popart::lora::Lora::new(2, ["*.w"]).dropout(0.1).adapt(loss::model())?;
        let mut training = TrainingSession::builder(model, optimizer, &Device::cpu()).options(options).build()?;
        training.step((rows(8, 32), rows(8, 4)))?;
        let ops = training.profile()?.ops;
        let strays = Vec::from_iter(ops.iter().filter(|op| op.source.contains("popart-core")));
        assert!(strays.is_empty(), "{strays:?}");
        assert!(ops.iter().any(|op| (&*op.name, &*op.source) == ("update", "the optimiser")));
    }
    Ok(())
}
