//! The timeline in Chrome's trace event format.

use serde_json::{Value, json};

use super::{Profile, VERSION};

/// The threads of a chip's process.
const TRACKS: [&str; 5] = ["ops", "phases", "IO tiles", "loops", "pipeline stages"];

impl Profile {
    /// The timeline as a Chrome trace, which [Perfetto](https://ui.perfetto.dev) opens. Each chip is a process.
    pub fn to_chrome_trace(&self) -> String {
        let time = |cycles: u64| self.machine.microseconds(cycles);
        let span = |name: &str, ipu: usize, track: usize, start: u64, cycles: u64, args: Value| {
            let (ts, dur) = (time(start), time(cycles));
            json!({ "ph": "X", "name": name, "pid": ipu, "tid": track, "ts": ts, "dur": dur, "args": args })
        };
        let mut events = Vec::new();
        for ipu in 0..self.machine.ipus {
            events.push(
                json!({ "ph": "M", "name": "process_name", "pid": ipu, "args": { "name": format!("IPU {ipu}") } }),
            );
            for (track, name) in TRACKS.into_iter().enumerate() {
                events.push(
                    json!({ "ph": "M", "name": "thread_name", "pid": ipu, "tid": track, "args": { "name": name } }),
                );
            }
        }
        for step in self.steps.iter().filter(|step| step.runs > 0) {
            let (op, mut start) = (&self.ops[step.op], step.start);
            let args =
                json!({ "step": step.name, "source": op.source, "cycles": step.cycles.total, "tiles": step.tiles });
            events.push(span(
                &op.label(),
                step.ipu,
                if step.on_io_tiles { 2 } else { 0 },
                start,
                step.cycles.total,
                args,
            ));
            if !step.on_io_tiles {
                let memory = json!({ "bytes": step.max_tile_bytes });
                events.push(
                    json!({ "ph": "C", "name": "fullest tile", "pid": step.ipu, "ts": time(start), "args": memory }),
                );
                for (name, cycles) in step.cycles.parts().into_iter().filter(|&(_, cycles)| cycles > 0) {
                    events.push(span(name, step.ipu, 1, start, cycles, json!({ "cycles": cycles })));
                    start = start.saturating_add(cycles);
                }
            }
        }
        for repeat in &self.loops {
            let name = format!("{} rounds, of which the first is shown", repeat.rounds);
            events.push(span(&name, 0, 3, repeat.start, repeat.end.saturating_sub(repeat.start), json!({})));
        }
        for run in &self.stages {
            let (name, args) = (format!("stage {}", run.stage), json!({ "micro-batch": run.micro_batch }));
            events.push(span(&name, run.ipu, 4, run.start, run.end - run.start, args));
        }
        json!({ "traceEvents": events, "displayTimeUnit": "ns", "otherData": { "version": VERSION } }).to_string()
    }
}
