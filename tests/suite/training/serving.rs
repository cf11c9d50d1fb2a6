//! Decoding with a key-value cache, on several threads, and what is never compiled twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use popart::ProgressLogger;
use popart::ndarray::s;

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    fn projected(tokens: i32[n]) -> f32[2, n, 4] {
        var table: f32[10, 8] = init::normal(0.0, 1.0);
        swapaxes(reshape(embedding(table, tokens), [n, 2, 4]), 0, 1)
    }

    fn at_once(tokens: i32[n]) -> f32[2, n, 4] {
        let x = projected(tokens);
        attention(x, x, x, causal = true)
    }

    fn cached(tokens: i32[n], room: usize) -> f32[2, n, 4] {
        state cache: f32[2, room, 4] = init::zeros();
        state filled: i32[] = init::zeros();
        let (x, start) = (projected(tokens), filled);
        cache[.., start..start + n] = x;
        filled += n;
        attention(x, cache, cache, None, start, causal = true)
    }
}

/// Makes options count compilations.
fn counted(options: &mut SessionOptions, compilations: &Arc<AtomicUsize>) {
    let compilations = compilations.clone();
    let count = move |done, _| _ = compilations.fetch_add(usize::from(done == 0), Ordering::Relaxed);
    options.compilation_progress_logger = Some(ProgressLogger::new(count));
}

fn decode(session: &mut InferenceSession, tokens: &Array1<i32>, expected: &Array3<f32>) {
    for at in 0..tokens.len() {
        let found: TensorData = session.call(tokens.slice(s![at..=at])).unwrap();
        assert_near(floats(&found), &Vec::from_iter(expected.slice(s![.., at, ..]).iter().copied()), 1e-5);
    }
}

#[test]
fn forks_decode_token_after_token_with_one_program_and_caches_of_their_own() -> Result<()> {
    for device in devices() {
        let (mut options, compilations) = (SessionOptions::default(), Arc::default());
        counted(&mut options, &compilations);
        let mut session = InferenceSession::builder(cached::model(5), &device).options(options).build()?;
        let mut whole = InferenceSession::new(at_once::model(), &device)?;
        let texts = [array![3, 1, 4, 1, 5], array![9, 2, 6, 5, 3], array![0, 0, 7, 8, 0]];
        let expected = texts.each_ref().map(|tokens| whole.call::<Array3<f32>>(tokens).unwrap());
        decode(&mut session, &texts[0], &expected[0]);
        assert_fails(session.call::<TensorData>(array![0]), &["serving.rs"]);
        std::thread::scope(|scope| {
            for (tokens, expected) in texts.iter().zip(&expected) {
                let mut fork = session.fork().unwrap();
                scope.spawn(move || decode(&mut fork, tokens, expected));
            }
        });
        session.reset_state()?;
        decode(&mut session, &texts[1], &expected[1]);
        assert_eq!(compilations.load(Ordering::Relaxed), 1);
    }
    Ok(())
}

#[test]
fn a_cache_is_updated_in_place() -> Result<()> {
    graph! {
        fn remembered(x: f32[1, 1024], at: i32[]) -> f32[] {
            state cache: f32[1024, 1024] = init::zeros();
            cache[at..at + 1] = x;
            sum(cache)
        }
    }
    let mut options = SessionOptions::default();
    options.memory_budget = Some(5 << 20);
    let mut session = InferenceSession::builder(remembered::model(), &Device::cpu()).options(options).build()?;
    let x = Array2::<f32>::ones((1, 1024));
    assert_eq!([session.call::<f32>((&x, 3))?, session.call((&x, 900))?], [1024., 2048.]);
    Ok(())
}

#[test]
fn schedules_and_changed_hyperparameters_compile_nothing() -> Result<()> {
    let (optimizer, compilations) = (Adam::new(0.1).clip_norm(1).schedule(Schedule::linear(4, 0.)), Arc::default());
    let mut training = session(loss::model(), optimizer, &Device::cpu(), |options| counted(options, &compilations))?;
    for name in ["learning_rate", "beta1", "eps", "weight_decay", "clip_norm"] {
        training.step(batch(4, 0))?;
        training.set_hyperparameter(name, 0.25)?;
    }
    training.step(batch(4, 0))?;
    assert_eq!(compilations.load(Ordering::Relaxed), 1);
    Ok(())
}
