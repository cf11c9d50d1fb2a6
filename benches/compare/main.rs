//! popart's worker for `scripts/compare`, whose `workers.py` says what it prints.

mod decoder;
mod models;
mod stream;
mod vision;

use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use popart::prelude::*;
use popart::{Error, Model, Result, TensorData, WeightFile};
use popart_kernels::{Isa, ThreadPool, limits};

const CHECKED_STEPS: usize = 3;
const DECODED_TOKENS: usize = 32;
const SAMPLES: usize = 2048;
/// The multiply-adds in one call that measures the machine's peak.
const PEAK_MULTIPLY_ADDS: usize = 50_000_000;

/// Does the work once, and gives its result if that is to be compared.
type Call = Box<dyn FnMut() -> Result<Option<TensorData>>>;

struct Job {
    folder: PathBuf,
    threads: usize,
    options: SessionOptions,
    inputs: Vec<TensorData>,
}

impl Job {
    fn device(&self) -> Device {
        Device::cpu().with_threads(self.threads)
    }

    fn weights(&self) -> WeightFile {
        WeightFile::new(self.folder.join("weights.safetensors"))
    }

    fn onnx(&self) -> Result<InferenceSession> {
        let model = popart::onnx::load(self.folder.join("model.onnx"))?;
        InferenceSession::builder(model, &self.device()).options(self.options.clone()).build()
    }

    fn infer(self) -> Result<Call> {
        let mut session = self.onnx()?;
        Ok(Box::new(move || session.call(&self.inputs).map(Some)))
    }

    /// A stream's model on the same inputs each time.
    fn repeat(self) -> Result<Call> {
        let mut session = self.onnx()?;
        Ok(Box::new(move || session.call(&self.inputs).map(|_: Vec<TensorData>| None)))
    }

    fn decode(self, matrices: DataType) -> Result<Call> {
        let mut session = InferenceSession::new(decoder::next_token::model(DECODED_TOKENS, matrices), &self.device())?;
        session.load_weights(self.weights().strip_prefix("transformer.").ignore("*.attn.bias"))?;
        Ok(Box::new(move || {
            session.reset_state()?;
            let (mut token, mut tokens) = (self.inputs[0].as_slice::<i64>()?[0], Array1::zeros(DECODED_TOKENS));
            for place in &mut tokens {
                token = session.call(token)?;
                *place = token as f32;
            }
            Ok(Some(tokens.into()))
        }))
    }

    fn train(self, model: Model) -> Result<Call> {
        let mut session =
            TrainingSession::builder(model, Adam::new(1e-3), &self.device()).options(self.options.clone()).build()?;
        session.load_weights(self.weights().allow_missing("*.running_*").allow_missing("*.num_batches_tracked"))?;
        Ok(Box::new(move || Ok(Some(arr0(session.step(&self.inputs)?).into()))))
    }

    fn peak(self) -> Result<Call> {
        let pool = ThreadPool::new(self.threads, Isa::best());
        Ok(Box::new(move || {
            limits::multiply_adds(&pool, PEAK_MULTIPLY_ADDS);
            Ok(None)
        }))
    }

    fn memory(self) -> Result<Call> {
        let (pool, mut result) = (ThreadPool::new(self.threads, Isa::best()), self.inputs[0].clone());
        Ok(Box::new(move || {
            let [a, b, c] = [0, 1, 2].map(|input| self.inputs[input].as_slice());
            limits::stream(&pool, [a?, b?, c?], result.as_slice_mut()?);
            Ok(None)
        }))
    }
}

/// Quick calls are timed in batches, so that the clock costs nothing.
fn median_ms(call: &mut Call, duration: Duration) -> Result<f64> {
    let (mut times, mut batch, start) = (Vec::new(), 1, Instant::now());
    while times.is_empty() || start.elapsed() < duration {
        let before = Instant::now();
        (0..batch).try_for_each(|_| call().map(|result| drop(black_box(result))))?;
        match before.elapsed().as_secs_f64() {
            ..2e-4 => batch *= 2,
            seconds => times.push(seconds * 1e3 / f64::from(batch)),
        }
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [kind, folder, threads, variant] = &arguments[..] else {
        println!("scripts/compare/run drives this benchmark");
        return Ok(());
    };
    let (folder, mut options) = (PathBuf::from(folder), SessionOptions::default());
    options.enable_bf16_products = variant == "bf16";
    options.training.mixed_precision = (variant == "mixed").then_some(DataType::BF16);
    let inputs = stream::read_inputs(&folder.join("inputs.safetensors"))?;
    let job = Job { folder, threads: threads.parse().map_err(Error::new)?, options, inputs };

    let start = Instant::now();
    let (mut call, checked_calls) = match &**kind {
        "onnx" => (job.infer()?, 1),
        "repeat" => (job.repeat()?, 1),
        "stream" => {
            let mut stream = stream::Stream::new(job.onnx()?, job.folder);
            report_first([stream.serve()?.0], start)?;
            return answer(|requests| stream.mean_ms(requests as usize));
        }
        "decode" => (job.decode(if variant == "f16" { DataType::F16 } else { DataType::F32 })?, 1),
        "mlp" => (job.train(models::mlp::model())?, CHECKED_STEPS),
        "transformer" => (job.train(models::transformer::model())?, CHECKED_STEPS),
        "convnet" => (job.train(vision::convnet::model())?, CHECKED_STEPS),
        "convnext" => (job.train(vision::convnext::model())?, CHECKED_STEPS),
        "mobile" => (job.train(vision::mobile::model())?, CHECKED_STEPS),
        "unet" => (job.train(vision::unet::model())?, CHECKED_STEPS),
        "recurrent" => (job.train(models::recurrent::model())?, CHECKED_STEPS),
        "peak" => (job.peak()?, 1),
        "memory" => (job.memory()?, 1),
        other => return Err(Error::new(format!("there is no work of kind '{other}'"))),
    };
    let results = (0..checked_calls).map(|_| call()).collect::<Result<Vec<_>>>()?;
    report_first(results.into_iter().flatten(), start)?;
    answer(|seconds| median_ms(&mut call, Duration::from_secs_f64(seconds)))
}

fn report_first(results: impl IntoIterator<Item = TensorData>, start: Instant) -> Result<()> {
    let (first_ms, mut sample) = (start.elapsed().as_secs_f64() * 1e3, Vec::<f32>::new());
    for result in results {
        sample.extend(result.as_slice::<f32>()?.iter().step_by(result.info().elements().div_ceil(SAMPLES)));
    }
    println!("{}", serde_json::json!({ "first_ms": first_ms, "result": sample, "version": env!("CARGO_PKG_VERSION") }));
    Ok(())
}

/// Takes a turn for each line of the standard input.
fn answer(mut turn: impl FnMut(f64) -> Result<f64>) -> Result<()> {
    for line in std::io::stdin().lines() {
        println!("{}", turn(line?.parse().map_err(Error::new)?)?);
    }
    Ok(())
}
