//! The summary, the JSON, the trace and the page. `scripts/check_profile_page.py` opens the page in a browser.

use popart::ops::{matmul, relu};
use popart::{Builder, Chip, DataType, Model, Profile, SessionOptions, TensorInfo, VariableKind, init, repeat};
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

    let (found, trace) = (Profile::from_json(&json).unwrap(), serde_json::from_str::<Value>(&trace).unwrap());
    let spans = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let end = spans.map(|span| span["ts"].as_f64().unwrap() + span["dur"].as_f64().unwrap()).fold(0., f64::max);
    assert!((end - 1e6 * found.seconds()).abs() < 1e-6);
}
