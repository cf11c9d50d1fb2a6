//! Stated limits, large graphs, and what a run allocates. `benches/limits.rs` measures the same at full size.

use popart::prelude::*;

use crate::common::assert_fails;

graph! {
    fn dense(x: f32[batch, inputs], width: usize) -> f32[batch, width] {
        var w: f32[inputs, width] = init::he_normal();
        x @ w
    }

    fn scores(x: f32[batch, 32]) -> f32[batch, 4] {
        dense(gelu(dense(x, 64) as "hidden"), 4) as "scores"
    }

    fn loss(x: f32[batch, 32], labels: i32[batch]) -> f32[] {
        cross_entropy(scores(x), labels)
    }
}

#[test]
fn a_warm_step_allocates_nothing_and_a_warm_call_only_its_result() -> popart::Result<()> {
    let (x, labels) = (Array2::<f32>::ones((16, 32)), Array1::<i32>::zeros(16));
    let mut training = TrainingSession::new(loss::model(), Adam::new(1e-3), &Device::cpu())?;
    let mut inference = InferenceSession::new(scores::model(), &Device::cpu())?;
    let mut both = || {
        let step = allocation_counter::measure(|| _ = training.step((&x, &labels)).unwrap());
        let call = allocation_counter::measure(|| _ = inference.call::<Array2<f32>>(&x).unwrap());
        (step.count_total, call.count_total)
    };
    both();
    assert_eq!(both(), (0, 1));
    Ok(())
}

#[test]
fn a_long_chain_is_differentiated_on_a_small_stack() {
    let run = || {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, []));
        builder.output("dx", grad((0..5000).fold(x, |y, _| y + x), x));
        InferenceSession::new(builder.finish()?, &Device::cpu())?.call::<f32>(0.5f32)
    };
    let worker = std::thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap();
    assert_eq!(worker.join().unwrap().unwrap(), 5001.);
}

#[test]
fn the_rank_is_at_most_sixteen() -> popart::Result<()> {
    let doubled = |rank| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, vec![1; rank]));
        builder.output("y", transpose(x) * 2);
        InferenceSession::new(builder.finish()?, &Device::cpu())?.call::<f32>(ArrayD::<f32>::ones(vec![1; rank]))
    };
    assert_eq!(doubled(16)?, 2.);
    assert_fails(doubled(17), &["17 dimensions", "the limit is 16"]);
    Ok(())
}

#[test]
fn the_cache_of_programs_is_bounded() -> popart::Result<()> {
    let mut options = SessionOptions::default();
    options.program_cache_bytes = 200 << 10;
    let mut session =
        InferenceSession::builder(scores::model(), &Device::cpu().with_threads(1)).options(options).build()?;
    let mut growth = |batches: std::ops::Range<usize>| {
        let call = |batch| _ = session.call::<Array2<f32>>(Array2::<f32>::ones((batch, 32))).unwrap();
        allocation_counter::measure(|| batches.rev().for_each(call)).bytes_current
    };
    growth(200..250);
    assert!(growth(1..200) < 50 << 10);
    Ok(())
}

#[test]
fn a_packed_weight_replaces_its_original_and_reads_back_the_same() -> popart::Result<()> {
    let (x, device) = (Array2::<f32>::eye(300), Device::cpu().with_threads(1));
    let w = Array2::from_shape_fn((300, 300), |(row, column)| (300 * row + column) as f32);
    for turns in [false, true] {
        let mut builder = Builder::new();
        let input = builder.input("x", TensorInfo::new(DataType::F32, [1, 300]));
        let weight = builder.weight("w", &w);
        builder.output("y", matmul(input, if turns { transpose(weight) } else { weight }));
        let (model, row) = (builder.finish()?, x.slice(popart::ndarray::s![7..8, ..]));
        // The second session finds the model's own array packed.
        for first in [true, false] {
            let mut session = InferenceSession::new(model.clone(), &device)?;
            let held = allocation_counter::measure(|| _ = session.call::<Array2<f32>>(row).unwrap()).bytes_current;
            assert!(!first || held < 100_000, "the first call kept {held} more bytes");
            assert_eq!(session.call::<Array2<f32>>(row)?.row(0), if turns { w.column(7) } else { w.row(7) });
            assert_eq!(session.read_weights()?.get("w")?, &popart::TensorData::from(&w));
        }
    }
    Ok(())
}

graph! {
    /// Each product is allocated without complaint, and all must be held at once.
    fn beyond_the_machine(x: f32[n, 1], count: usize) -> Vec<f32[n, n]> {
        (0..count).map(|index| (x + index as f32) @ transpose(x)).collect()
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_program_too_large_for_the_machine_is_an_error_with_no_budget() -> popart::Result<()> {
    let mut session = InferenceSession::new(beyond_the_machine::model(2048), &Device::cpu())?;
    let error = session.call::<Vec<popart::TensorData>>(Array2::<f32>::ones((32_768, 1))).unwrap_err();
    assert!(error.kind() == popart::ErrorKind::OutOfMemory && error.message().contains("left"), "{error}");
    session.call::<Vec<popart::TensorData>>(Array2::<f32>::ones((2, 1))).map(drop)
}
