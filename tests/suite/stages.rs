//! What leads to a size that depends on data runs once.

use std::sync::atomic::{AtomicUsize, Ordering};

use popart::prelude::*;
use popart::{Result, WeightFile};

use crate::common::{assert_fails, counting_compiles, devices};

/// One for each test, since they run side by side.
static RUNS: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

/// The identity, which counts its runs.
#[custom_op(signature = (x: f32[n]) -> f32[n])]
struct Counted {
    counter: usize,
}

impl Compute for Counted {
    fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
        RUNS[self.counter].fetch_add(1, Ordering::Relaxed);
        y.as_slice_mut::<f32>()?.copy_from_slice(x.as_slice()?);
        Ok(())
    }
}

graph! {
    impl Grad for Counted {
        fn grad(&self, _x: f32[n], _y: f32[n], gradient: f32[n]) -> f32[n] {
            gradient
        }
    }

    /// The sum of the squares of `x * w` that lie between 0 and 9, by two masks in a row.
    fn sieve(x: f32[n], counter: usize) -> f32[] {
        var w: f32[] = init::ones();
        let features = counted(x * w, counter).named("features");
        let positive = features[features > 0.0];
        let squares = counted(positive * positive, counter);
        sum(squares[squares < 9.0])
    }

    /// What it needs of its first stage depends on how many elements that has found.
    fn choosy(x: f32[n]) -> f32[] {
        let (sines, cubes) = (sin(x), x * x * x);
        let found = x[sines + cubes > 0.0];
        if found.dim(0) % 2 == 0 { sum(sines) } else { sum(cubes) + sum(found) }
    }
}

fn batches() -> [Array1<f32>; 6] {
    [
        array![1., -1., 2., 5.],
        array![1., 2., 2., 1.],
        array![1., -1., 2., 5.],
        array![-1., -1., 4.],
        array![-1.],
        array![2., 1.],
    ]
}

fn sieved(x: &Array1<f32>, w: f32) -> f32 {
    (x * w).iter().filter(|x| (0.0..3.0).contains(*x)).map(|x| x * x).sum()
}

/// How often the two counted ops have run since this was last asked.
fn runs(counter: usize) -> usize {
    RUNS[counter].swap(0, Ordering::Relaxed)
}

#[test]
fn in_inference() -> Result<()> {
    let mut session = InferenceSession::new(sieve::model(0), &Device::cpu())?;
    for x in batches() {
        assert_eq!((session.call::<f32>(&x)?, runs(0)), (sieved(&x, 1.), 2), "{x}");
    }
    Ok(())
}

#[test]
fn with_anchors() -> Result<()> {
    let flow = DataFlow::new(1).anchor("features", AnchorReturnType::All).anchor("output_0", AnchorReturnType::All);
    let mut session = InferenceSession::builder(sieve::model(1), &Device::cpu()).data_flow(flow).build()?;
    for x in batches() {
        let results = session.run(StepIo::new().input("x", &x))?;
        assert_eq!(results["features"].as_slice::<f32>()?, x.to_vec());
        assert_eq!((results["output_0"].as_slice::<f32>()?[0], runs(1)), (sieved(&x, 1.), 2), "{x}");
    }
    Ok(())
}

#[test]
fn in_training() -> Result<()> {
    let (mut session, mut w) = (TrainingSession::new(sieve::model(2), Sgd::new(0.01), &Device::cpu())?, 1f32);
    for x in batches() {
        let loss = sieved(&x, w);
        assert!((session.step(&x)? - loss).abs() < 1e-5, "{x}");
        assert_eq!(runs(2), 2, "{x}");
        // The loss is a multiple of the square of `w`.
        w -= 0.01 * 2. * loss / w;
    }
    assert!((session.read_weights()?["w"].as_slice::<f32>()?[0] - w).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_stage_keeps_what_each_trace_needs() -> Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(choosy::model(), &device)?;
        for count in [2, 1, 3, 2, 0, 1, 4] {
            let x = Array1::from_shape_fn(4, |place| if place < count { 1.5f32 } else { -2. });
            let expected = if count % 2 == 0 { x.sin().sum() } else { x.powi(3).sum() + 1.5 * count as f32 };
            let found: f32 = session.call(&x)?;
            assert!((found - expected).abs() < 1e-5, "{found} isn't {expected}");
            assert_eq!(found, InferenceSession::new(choosy::model(), &device)?.call::<f32>(&x)?);
        }
    }
    Ok(())
}

#[test]
fn weights_that_are_loaded_before_any_trace_reach_the_stages() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let loaded = |name: &str| {
        graph! {
            /// No made-up count of elements lets it be traced, so its weights are found only by a call.
            fn third(x: f32[n]) -> f32[] {
                var w: f32[] = init::ones();
                let y = x * w;
                y[y > 3.0][2]
            }

            fn holder(name: String) -> f16[] {
                var w: f16[] = init::constant(2.0);
                let other = { var w: f16[] = init::zeros(); w } as "{name}";
                w + other
            }
        }
        let path = folder.path().join("weights.safetensors");
        InferenceSession::new(holder::model(name.into()), &Device::cpu())?.save_weights(&path)?;
        let mut session = InferenceSession::new(third::model(), &Device::cpu())?;
        session.load_weights(WeightFile::new(path).ignore("ignored.*")).map(|()| session)
    };
    let x = array![1f32, 2., 3., -1., 4., 5.];
    assert_eq!(loaded("ignored")?.call::<f32>(&x)?, 8.);
    assert_fails(loaded("surplus").and_then(|mut session| session.call::<f32>(&x)), &["surplus.w"]);
    Ok(())
}

#[test]
fn weights_can_be_read_before_the_first_call() -> Result<()> {
    let weights = InferenceSession::new(sieve::model(3), &Device::cpu())?.read_weights()?;
    assert_eq!(weights["w"].as_slice::<f32>()?, [1.]);
    Ok(())
}

#[test]
fn a_size_inside_a_branch_is_guarded_and_not_the_data_behind_it() -> Result<()> {
    graph! {
        fn branched(x: f32[n]) -> f32[] {
            cond(sum(x) > 0.0, || mean(x[x > 0.0]), || sum(x))
        }
    }
    let (options, compiles) = counting_compiles();
    let mut session = InferenceSession::builder(branched::model(), &Device::cpu()).options(options).build()?;
    for step in [2f32, 3., 4.] {
        assert_eq!(session.call::<f32>(array![step, -1., 3. * step])?, 2. * step);
        assert_eq!(session.call::<f32>(array![step, -100., 1.])?, step - 99.);
    }
    assert_eq!((compiles(), session.call::<f32>(array![6f32, -1., -1.])?), (1, 6.));
    Ok(())
}
