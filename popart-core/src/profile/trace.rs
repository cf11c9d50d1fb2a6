//! The timeline in Chrome's trace event format.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Footprint, Measured, Profile, Step};

/// The threads of a process.
const TRACKS: [&str; 6] = ["ops", "phases", "IO tiles", "loops", "pipeline stages", "layers"];

/// Its times are whole nanoseconds. Perfetto rounds a start and a duration separately, so finer ones would overlap.
struct Interval {
    name: String,
    start: u64,
    end: u64,
    args: Value,
}

impl Profile {
    /// The timeline as a Chrome trace, which [Perfetto](https://ui.perfetto.dev) opens. Each chip, or the CPU, is a process.
    pub fn to_chrome_trace(&self) -> String {
        let gigahertz = if self.measured.is_some() { 1.0 } else { self.machine.gigahertz };
        let nanoseconds = |time: u64| (time as f64 / gigahertz).round() as u64;
        let mut tracks = BTreeMap::<_, Vec<_>>::new();
        let mut add = |name: String, ipu: usize, track: usize, start: u64, length: u64, args: Value| {
            let [start, end] = [start, start.saturating_add(length)].map(nanoseconds);
            tracks.entry((ipu, track)).or_default().push(Interval { name, start, end, args });
        };
        let names = self.measured.iter().map(|it| format!("Measured on {}", it.device));
        let names = names.chain((0..self.machine.ipus).map(|ipu| format!("IPU {ipu}")));
        let mut events = Vec::new();
        let inputs = Vec::from_iter(self.inputs.iter().map(|input| format!("{}: {}", input.name, input.info())));
        let title = format!("{}({})", self.model, inputs.join(", "));
        for (pid, name) in names.enumerate() {
            events.push(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } }));
            if !self.model.is_empty() {
                events.push(json!({ "ph": "M", "name": "process_labels", "pid": pid, "args": { "labels": title } }));
            }
        }
        for step in self.steps.iter().filter(|step| step.runs > 0) {
            let (op, mut start) = (&self.ops[step.op], step.start);
            let (length, args, counter, bytes) = match &self.measured {
                Some(Measured { bytes, .. }) => {
                    let args = json!({ "step": step.name, "source": op.source, "layer": op.layer, "runs": step.runs });
                    let in_use =
                        Footprint { arena: step.live_bytes.saturating_sub(self.memory.always_live_bytes), ..*bytes };
                    add(op.pass().into(), 0, 1, start, step.nanoseconds, json!({}));
                    (step.nanoseconds, args, "bytes in use", Value::from_iter(in_use.parts()))
                }
                None => {
                    let cycles = step.cycles.total;
                    let args = json!({
                        "step": step.name, "source": op.source, "layer": op.layer, "cycles": cycles, "tiles": step.tiles,
                    });
                    (cycles, args, "fullest tile", json!({ "bytes": step.max_tile_bytes }))
                }
            };
            add(op.label(), step.ipu, if step.on_io_tiles { 2 } else { 0 }, start, length, args);
            if !step.on_io_tiles {
                let ts = microseconds(nanoseconds(start));
                events.push(json!({ "ph": "C", "name": counter, "pid": step.ipu, "ts": ts, "args": bytes }));
                for (name, cycles) in step.cycles.parts().into_iter().filter(|&(_, cycles)| cycles > 0) {
                    add(name.into(), step.ipu, 1, start, cycles, json!({ "cycles": cycles }));
                    start = start.saturating_add(cycles);
                }
            }
        }
        for (layer, ipu, start, end) in self.layer_spans() {
            add(layer.into(), ipu, 5, start, end - start, json!({}));
        }
        for repeat in &self.loops {
            let name = format!("{} rounds, of which the first is shown", repeat.rounds);
            add(name, 0, 3, repeat.start, repeat.end.saturating_sub(repeat.start), json!({}));
        }
        for run in &self.stages {
            let (name, args) = (format!("stage {}", run.stage), json!({ "micro-batch": run.micro_batch }));
            add(name, run.ipu, 4, run.start, run.end - run.start, args);
        }
        for ((ipu, track), spans) in tracks {
            for (lane, spans) in lanes(spans).into_iter().enumerate() {
                let (tid, args) = (track + lane * TRACKS.len(), json!({ "name": TRACKS[track] }));
                events.push(json!({ "ph": "M", "name": "thread_name", "pid": ipu, "tid": tid, "args": args }));
                events.extend(spans.into_iter().map(|Interval { name, start, end, args }| {
                    let (ts, dur) = (microseconds(start), microseconds(end.saturating_sub(start)));
                    json!({ "ph": "X", "name": name, "pid": ipu, "tid": tid, "ts": ts, "dur": dur, "args": args })
                }));
            }
        }
        let about = json!({ "version": self.version, "model": self.model, "inputs": inputs.join(", ") });
        json!({ "traceEvents": events, "displayTimeUnit": "ns", "otherData": about }).to_string()
    }

    /// Each stretch of one layer's steps that follow one another without a gap: its name, chip, start and end.
    fn layer_spans(&self) -> Vec<(&str, usize, u64, u64)> {
        let is_shown = |step: &&Step| step.runs > 0 && !step.on_io_tiles && !self.ops[step.op].layer.is_empty();
        let mut spans = Vec::<(&str, usize, u64, u64)>::new();
        for step in self.steps.iter().filter(is_shown) {
            let layer = self.ops[step.op].block();
            let end = step.start.saturating_add(step.cycles.total.max(step.nanoseconds));
            match spans.last_mut() {
                Some(last) if (last.0, last.1, last.3) == (layer, step.ipu, step.start) => last.3 = end,
                _ => spans.push((layer, step.ipu, step.start, end)),
            }
        }
        spans
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

/// Divides a track into threads whose spans nest, outer ones first, because Perfetto drops a span that crosses another.
/// Loops on several chips may cross, and so may the steps of a condition's two branches.
fn lanes(mut spans: Vec<Interval>) -> Vec<Vec<Interval>> {
    spans.sort_by_key(|span| (span.start, Reverse(span.end)));
    // Each lane's spans, and the ends of those that are still open.
    let mut lanes = Vec::<(Vec<Interval>, Vec<u64>)>::new();
    for span in spans {
        let fitting = lanes.iter_mut().position(|(_, open)| {
            open.retain(|&end| end > span.start);
            open.last().is_none_or(|&end| span.end <= end)
        });
        let (placed, open) = match fitting {
            Some(lane) => &mut lanes[lane],
            None => lanes.push_mut(Default::default()),
        };
        open.push(span.end);
        placed.push(span);
    }
    lanes.into_iter().map(|(placed, _)| placed).collect()
}
