//! `popart bench`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;

use super::inputs::{Files, Lengths, Loaded, completed};
use super::outputs::{in_file, print};
use super::runtime::Runtime;
use crate::{Error, InferenceSession, Result, TensorData};

/// How many calls are timed by default, if all have the same shapes.
const RUNS: u32 = 20;
/// How many of the slowest nodes the text lists.
const SLOWEST: usize = 10;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    lengths: Lengths,
    /// How many calls to time, after the first [default: 20, or one for each further length of a range]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Also time each op, in further calls. Ops that are fused count as one of them
    #[arg(long)]
    per_op: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    runtime: Runtime,
}

#[derive(Serialize)]
struct Report {
    /// From the file to the first result.
    load_ms: f64,
    /// Of the later calls, with their compiles.
    mean_ms: f64,
    /// Without those.
    median_ms: f64,
    min_ms: f64,
    max_ms: f64,
    runs: u32,
    /// How many of them compiled, and for how long in all.
    compiles: usize,
    compile_ms: f64,
    /// Those of the first call.
    inputs: BTreeMap<String, String>,
    /// The slowest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ops: Vec<OpTime>,
}

#[derive(Serialize)]
struct OpTime {
    op: String,
    node: String,
    /// The mean for one call.
    ms: f64,
}

/// How long a call took, and how much of that it spent compiling.
struct CallTime {
    ms: f64,
    compile_ms: f64,
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let started = Instant::now();
        let read = self.files.read()?;
        let reading = started.elapsed();
        let Loaded { model, ipus, inputs: given, .. } = self.files.with_inputs(read)?;
        let steps = u32::try_from(self.lengths.steps()).unwrap_or(u32::MAX);
        let runs = self.runs.unwrap_or(if steps == 0 { RUNS } else { steps });
        let started = Instant::now();
        let mut session = self.runtime.session(model, ipus).build()?;
        let (model, building) = (session.model().clone(), started.elapsed());
        let inputs_at = |share| completed(given.clone(), self.lengths.infos_at(share, &model, &given)?);
        let first = inputs_at(0.0)?;
        let later = |run| if steps == 0 { Ok(first.clone()) } else { inputs_at(f64::from(run) / f64::from(runs)) };
        let describe = |(spec, data): (&crate::TensorSpec, &Option<TensorData>)| {
            Some((spec.name.clone(), data.as_ref()?.info().to_string()))
        };

        let started = Instant::now();
        time_call(&mut session, &first).map_err(in_file(&self.files.model))?;
        let load_ms = milliseconds(reading + building + started.elapsed());
        let calls = (1..=runs).map(|run| time_call(&mut session, &later(run)?)).collect::<Result<Vec<_>>>()?;
        let mut times: Vec<_> = calls.iter().map(|call| call.ms - call.compile_ms).collect();
        times.sort_by(f64::total_cmp);
        let report = Report {
            load_ms,
            mean_ms: calls.iter().map(|call| call.ms).sum::<f64>() / f64::from(runs),
            median_ms: times[times.len() / 2].midpoint(times[(times.len() - 1) / 2]),
            min_ms: times[0],
            max_ms: times[times.len() - 1],
            runs,
            compiles: calls.iter().filter(|call| call.compile_ms > 0.0).count(),
            compile_ms: calls.iter().map(|call| call.compile_ms).sum(),
            inputs: model.inputs().iter().zip(&first).filter_map(describe).collect(),
            ops: if self.per_op { Self::time_ops(&mut session, runs, later)? } else { Vec::new() },
        };
        print(&if self.json { serde_json::to_string_pretty(&report).map_err(Error::other)? } else { report.text() })
    }

    fn time_ops(
        session: &mut InferenceSession,
        runs: u32,
        inputs: impl Fn(u32) -> Result<Vec<Option<TensorData>>>,
    ) -> Result<Vec<OpTime>> {
        let mut totals = BTreeMap::<_, Duration>::new();
        for run in 1..=runs {
            time_call(session, &inputs(run)?)?;
            for op in session.host_profile()?.ops {
                *totals.entry((op.name, op.source)).or_default() += Duration::from_nanos(op.nanoseconds);
            }
        }
        let mean = |((op, node), total): (_, Duration)| OpTime { op, node, ms: milliseconds(total / runs) };
        let mut ops: Vec<_> = totals.into_iter().map(mean).collect();
        ops.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        Ok(ops)
    }
}

impl Report {
    fn text(&self) -> String {
        let Self { load_ms, mean_ms, median_ms, min_ms, max_ms, runs, compiles, compile_ms, inputs, ops } = self;
        let mut lines: Vec<_> = inputs.iter().map(|(name, info)| format!("input {name}: {info}")).collect();
        lines.push(format!("file to first result: {load_ms:.3} ms"));
        lines.push(format!("one call: {median_ms:.3} ms (median of {runs}, from {min_ms:.3} to {max_ms:.3})"));
        if *compiles > 0 {
            lines.push(format!("compiles, apart from that: {compiles}, of {compile_ms:.3} ms in all"));
            lines.push(format!("one call with its compile: {mean_ms:.3} ms (mean of {runs})"));
        }
        if !ops.is_empty() {
            let (total, mut kinds) = (ops.iter().map(|op| op.ms).sum::<f64>(), BTreeMap::<_, f64>::new());
            ops.iter().for_each(|op| *kinds.entry(&op.op).or_default() += op.ms);
            let mut kinds: Vec<_> = kinds.into_iter().collect();
            kinds.sort_by(|a, b| b.1.total_cmp(&a.1));
            let line = |ms: f64, label: &str| format!("{ms:10.3} ms {:5.1}%  {label}", 100.0 * ms / total);
            lines.push("\nby op:".into());
            lines.extend(kinds.iter().map(|(op, ms)| line(*ms, op)));
            lines.push("\nslowest nodes:".into());
            lines.extend(ops.iter().take(SLOWEST).map(|op| line(op.ms, &format!("{}, {}", op.op, op.node))));
        }
        lines.join("\n")
    }
}

fn time_call(session: &mut InferenceSession, inputs: &[Option<TensorData>]) -> Result<CallTime> {
    let (compiled, started) = (session.compile_time(), Instant::now());
    let _results: Vec<TensorData> = session.call(inputs)?;
    Ok(CallTime { ms: milliseconds(started.elapsed()), compile_ms: milliseconds(session.compile_time() - compiled) })
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
