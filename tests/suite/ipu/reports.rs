//! The summary, the JSON, the trace and the page. `scripts/check_profile_page.py` opens the page in a browser.

use std::collections::BTreeMap;
use std::ops::Range;

use popart::ops::{matmul, relu};
use popart::prelude::*;
use popart::{Builder, Chip, IpuModel, Model, Profile, VariableKind};
use serde_json::Value;

use super::{chip, engine_options, profile, session};
use crate::common::assert_fails;

const AWKWARD: &str = "</script><img src=x>";

fn layers() -> Model {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [32, 64]));
    let w =
        builder.variable(VariableKind::Weight, AWKWARD, TensorInfo::new(DataType::F32, [64, 64]), init::he_normal());
    builder.output("y", repeat(3, x, |x| relu(matmul(x, w))));
    builder.finish().unwrap()
}

#[test]
fn the_summary_has_the_sections_that_are_asked_for() {
    let sections =
        [("showExecutionSteps", "Execution steps"), ("showVarStorage", AWKWARD), ("showPerIpuMemoryUsage", "IPU 0")];
    for (key, _) in sections {
        let mut options = SessionOptions::default();
        options.report_options.insert(key.into(), "true".into());
        let text = profile(&layers(), &chip(4), options).to_string();
        assert!(["gc200", "the program fits", "matmul", "reports.rs"].iter().all(|part| text.contains(part)), "{text}");
        assert!(sections.iter().all(|&(other, heading)| text.contains(heading) == (other == key)), "{text}");
    }
}

#[test]
fn json_reads_back_and_adds_up() {
    let found = profile(&layers(), &chip(4), SessionOptions::default());
    assert_eq!(Profile::from_json(&found.to_json()).unwrap(), found);
    let json: Value = serde_json::from_str(&found.to_json()).unwrap();
    let parts = ["compute", "exchange", "sync", "host"].map(|part| json["cycles"][part].as_u64().unwrap());
    assert_eq!(json["cycles"]["total"], parts.iter().sum::<u64>());
    assert_eq!(found.ops.iter().map(|op| op.cycles.total).sum::<u64>(), found.cycles.total);
    assert_eq!(found.ops.iter().find(|op| op.name == "matmul").unwrap().runs, 3);
    assert_eq!(json["memory"]["max_tile_bytes"], found.steps.iter().map(|step| step.max_tile_bytes).max().unwrap());
}

#[test]
fn a_stored_profile_opens_and_other_files_are_refused() {
    let stored = include_str!("../formats/profile-v1.json");
    let found = Profile::from_json(stored).unwrap();
    assert_eq!((found.machine.chip, found.memory.tiles.len(), found.loops[0].rounds), (Chip::Gc200, 4, 3.));
    assert!(found.to_string().contains("matmul"));
    assert_fails(Profile::from_json(&stored.replacen("\"version\":1", "\"version\":2", 1)), &["version 2"]);
    assert_fails(Profile::from_json(&stored.replacen("\"version\":1", "\"version\":3", 1)), &["has version 3"]);
    assert_eq!((found.to_json(), &found.measured), (stored.trim_end().into(), &None));
    assert_fails(Profile::from_json(&stored.replacen("\"op\":0", "\"op\":99", 1)), &["doesn't have"]);
    assert_fails(Profile::from_json(&stored[..100]), &["no profile"]);
}

#[test]
fn auto_report_writes_the_files_that_are_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let report = |name: &str, key| {
        let directory = folder.path().join(name);
        let options = engine_options(&[(key, "true"), ("autoReport.directory", directory.to_str().unwrap())]);
        session(&layers(), &chip(4), options).prepare_device().unwrap();
        ["profile.json", "trace.json", "profile.html"].map(|file| std::fs::read_to_string(directory.join(file)).ok())
    };
    assert!(matches!(report("graph", "autoReport.outputGraphProfile"), [Some(_), None, Some(_)]));
    let [json, trace, page] = report("all/new", "autoReport.all").map(Option::unwrap);
    assert!(json.contains(AWKWARD) && !page.contains("<img") && !page.contains("http:") && !page.contains("https:"));

    let end = tracks(&trace).into_values().flatten().map(|span| span.end).max().unwrap();
    assert_eq!(end as f64, (1e9 * Profile::from_json(&json).unwrap().seconds()).round());
}

/// The spans of each process and thread, in the file's order. Perfetto rounds `ts` and `dur` to nanoseconds separately.
fn tracks(trace: &str) -> BTreeMap<[u64; 2], Vec<Range<i64>>> {
    let (trace, mut tracks) = (serde_json::from_str::<Value>(trace).unwrap(), BTreeMap::<_, Vec<_>>::new());
    for event in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X") {
        let [start, length] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round() as i64);
        tracks.entry(["pid", "tid"].map(|key| event[key].as_u64().unwrap())).or_default().push(start..start + length);
    }
    tracks
}

graph! {
    /// Each chip has a loop in a loop, and they take different times.
    fn looping(mut x: f32[8, 16], chips: usize) -> f32[] {
        for chip in 0..chips {
            #[ipu(chip)]
            {
                x = rounds(x, chip) as "{chip}";
            }
        }
        mean(square(x))
    }

    fn rounds(x: f32[8, 16], chip: usize) -> f32[8, 16] {
        var w: f32[16, 16] = init::he_normal();
        repeat(2 + chip, x, |x| relu(repeat(3, x, |x| tanh(x @ w))))
    }

    fn branching(x: f32[16, 16]) -> f32[16, 16] {
        cond(ops::greater(sum(x), 0), || softmax(x, axis = 1) @ x, || tanh(x @ x) @ x)
    }
}

/// One update from six micro-batches.
fn trained(chips: usize, enable_pipelining: bool, num_io_tiles: usize) -> Profile {
    let mut options = SessionOptions::default();
    (options.enable_pipelining, options.num_io_tiles) = (enable_pipelining, num_io_tiles);
    options.training.accumulation_factor = 6;
    let device = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(64).with_ipus(chips));
    let builder = TrainingSession::builder(looping::model(chips), Adam::new(0.1), &device);
    builder.options(options).build().unwrap().profile().unwrap()
}

/// The lines under a heading of the summary.
fn section<'a>(text: &'a str, heading: &str) -> Vec<&'a str> {
    let found = text.split("\n\n").find(|section| section.starts_with(heading));
    found.unwrap_or_else(|| panic!("there is no '{heading}' in {text}")).lines().skip(1).collect()
}

#[test]
fn each_list_of_shares_adds_up_while_chips_and_io_tiles_work_at_once() {
    for profile in [trained(1, false, 0), trained(1, false, 32), trained(3, false, 0), trained(3, true, 32)] {
        let text = profile.to_string();
        for heading in ["Execution", "By op", "By layer", "By source", "Slowest ops"] {
            let row = |line: &str| {
                let mut words = line.split_once('%')?.0.split_whitespace().rev();
                Some((words.next()?.parse::<f64>().ok()?, words.next()?.replace(',', "").parse::<u64>().ok()?))
            };
            let rows = Vec::from_iter(section(&text, heading).into_iter().filter_map(row));
            let whole = profile.cycles.total * if heading == "Execution" { 1 } else { profile.machine.ipus as u64 };
            assert_eq!(rows.iter().map(|row| row.1).sum::<u64>(), whole, "{heading} in {text}");
            assert!(rows.iter().all(|&(share, cycles)| (share - 100. * cycles as f64 / whole as f64).abs() < 0.051));
        }
    }
}

#[test]
fn every_report_names_the_model_and_its_inputs() {
    let profile = trained(3, true, 0);
    let input = &profile.inputs[0];
    assert_eq!(
        (&*profile.model, &*input.name, &*input.data_type, &*input.shape),
        ("looping", "x", "f32", &[8, 16][..])
    );
    assert_eq!(Profile::from_json(&profile.to_json()).unwrap(), profile);
    assert!(profile.to_string().starts_with("Model: looping\nInput 'x': f32[8, 16]\n"));
    assert!(profile.to_chrome_trace().contains("looping(x: f32[8, 16])"));
}

graph! {
    fn tower(mut x: f32[32, 64]) -> f32[32, 64] {
        for index in 0..4 {
            x = storey(x) as "layer.{index}";
        }
        x
    }

    fn storey(x: f32[32, 64]) -> f32[32, 64] {
        nn::linear(tanh(nn::linear(x, 128) as "up"), 64) as "down"
    }
}

#[test]
fn layers_that_share_code_each_have_a_row_in_the_summary_and_spans_in_the_trace() {
    let found = profile(&tower::model(), &chip(16), SessionOptions::default());
    let (text, trace) = (found.to_string(), serde_json::from_str::<Value>(&found.to_chrome_trace()).unwrap());
    for layer in (0..4).map(|index| format!("layer.{index}")) {
        let cycles: u64 = found.ops.iter().filter(|op| op.layer.starts_with(&layer)).map(|op| op.cycles.total).sum();
        let row = section(&text, "By layer").into_iter().find(|line| line.ends_with(&layer)).unwrap();
        assert_eq!(row.split_whitespace().next().unwrap().replace(',', ""), cycles.to_string());

        let events = || trace["traceEvents"].as_array().unwrap().iter();
        let shown: f64 = events().filter(|it| it["name"] == *layer).map(|it| it["dur"].as_f64().unwrap()).sum();
        assert!((shown * 1e3 * found.machine.gigahertz / cycles as f64 - 1.).abs() < 0.01, "{shown} µs for {cycles}");
        assert!(events().any(|it| it["name"] == "matmul" && it["args"]["layer"] == format!("{layer}.up")));
    }
}

#[test]
fn the_choices_of_auto_fit_are_lines_of_rust() {
    let mut json: Value = serde_json::from_str(include_str!("../formats/profile-v1.json")).unwrap();
    let summary = |json: &Value| Profile::from_json(&json.to_string()).unwrap().to_string();
    assert!(!summary(&json).contains("auto_fit"));
    json["choices"] = serde_json::json!([
        { "code": "#[ipu(0)]", "target": "embed", "source": "node 'a\nb'" },
        { "code": "#[ipu(1)] #[recompute]", "target": "layer.0", "source": "main.rs:5:9" },
        { "code": "options.training.remote_optimizer_state = true;", "target": "", "source": "" },
    ]);
    let lines = [
        "  #[ipu(0)]              // embed (node 'a b')",
        "  #[ipu(1)] #[recompute] // layer.0 (main.rs:5:9)",
        "  options.training.remote_optimizer_state = true;",
    ];
    assert_eq!(section(&summary(&json), "Chosen by auto_fit"), lines);
}

#[test]
fn the_spans_of_a_track_nest_in_perfetto() {
    let mut branched =
        InferenceSession::builder(branching::model(), &chip(4)).data_flow(DataFlow::new(4)).build().unwrap();
    let signs = Array3::from_shape_fn((4, 16, 16), |(batch, ..)| [1f32, -1.][batch % 2]);
    branched.run(StepIo::new().input("x", &signs)).unwrap();
    let profiles = [
        ("branches", branched.profile().unwrap()),
        ("inference", profile(&layers(), &chip(4), SessionOptions::default())),
        ("stored", Profile::from_json(include_str!("../formats/profile-v1.json")).unwrap()),
        ("training", trained(1, false, 0)),
        ("IO tiles", trained(1, false, 32)),
        ("three chips", trained(3, false, 0)),
        ("pipeline", trained(3, true, 0)),
    ];
    for (name, profile) in profiles {
        assert_eq!(profile.stages.is_empty(), name != "pipeline");
        let trace = profile.to_chrome_trace();
        // Only spans that truly cross may take another thread.
        let threads = ["\"ops\"", "\"phases\""].map(|track| trace.matches(track).count());
        assert!(name == "branches" || threads == [profile.machine.ipus; 2], "{name}: {threads:?}");
        let tracks = tracks(&trace);
        assert!(tracks.values().flatten().count() > profile.steps.len() + profile.loops.len() + profile.stages.len());
        for (track, mut spans) in tracks {
            // Perfetto drops a span that outlasts the one in which it starts.
            spans.sort_by_key(|span| span.start);
            let mut open = Vec::<Range<i64>>::new();
            for span in spans {
                open.retain(|outer| outer.end > span.start);
                assert!(open.iter().all(|outer| span.end <= outer.end), "{name}, {track:?}: {span:?} leaves {open:?}");
                open.push(span);
            }
        }
    }
}
