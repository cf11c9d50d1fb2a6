//! `finetune` on a tiny model: what it reads, and what it may replace.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use embed::output::{MODEL, Output};
use popart::prelude::*;
use tempfile::TempDir;

const MOODS: &str = "good\ta a b a\nbad\tb\ngood\ta\nbad\tb b\n";
const TOKENIZER: &str = r#"{
    "pre_tokenizer": { "type": "Whitespace" },
    "model": { "type": "WordLevel", "vocab": { "?": 0, "a": 1, "b": 2 }, "unk_token": "?" }
}"#;

graph! {
    fn body(input_ids: i64[1, 4], attention_mask: i64[1, 4], token_type_ids: i64[1, 4]) -> f32[1, 4, 2] {
        nn::embedding(input_ids * attention_mask + token_type_ids, 3, 2) as "words"
    }
}

/// A working folder with the model `base`, and two files of examples.
fn workspace() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let base = folder.path().join("base");
    fs::create_dir(&base).unwrap();
    fs::write(base.join("tokenizer.json"), TOKENIZER).unwrap();
    let mut session = InferenceSession::new(body::model(), &Device::cpu()).unwrap();
    session.export_onnx(base.join("model.onnx"), &vec![TensorInfo::new(DataType::I64, [1, 4]); 3]).unwrap();
    fs::write(folder.path().join("moods.tsv"), MOODS).unwrap();
    fs::write(folder.path().join("sizes.tsv"), MOODS.replace("good", "big").replace("bad", "wee")).unwrap();
    folder
}

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name().into(), fs::read(it.path()).unwrap())).collect()
}

/// Gives the error, if there is one.
fn finetune(folder: &TempDir, arguments: &str) -> Result<(), String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_finetune"));
    command.current_dir(folder).args(arguments.split(' '));
    let output = command.args("--model base --steps 2 --batch 1 --tokens 4".split(' ')).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[track_caller]
fn refuse(folder: &TempDir, arguments: &str, output: &str, fragment: &str) {
    let before = files(&folder.path().join(output));
    let error = finetune(folder, arguments).unwrap_err();
    assert!(error.contains(fragment), "{error}");
    assert!(files(&folder.path().join(output)) == before);
}

#[test]
fn an_earlier_result_is_replaced_only_if_it_is_named() {
    let folder = workspace();
    let labels = || fs::read_to_string(folder.path().join("tuned/labels.txt")).unwrap();
    finetune(&folder, "moods.tsv").unwrap();
    assert_eq!(labels(), "bad\ngood\n");
    refuse(&folder, "sizes.tsv", "tuned", "earlier result");
    finetune(&folder, "sizes.tsv --output tuned").unwrap();
    assert_eq!(labels(), "big\nwee\n");
    assert_eq!(files(&folder.path().join("tuned")).len(), 3);
}

#[test]
fn inputs_and_other_models_are_never_replaced() {
    let folder = workspace();
    let path = |name| folder.path().join(name);
    refuse(&folder, "moods.tsv --output base/../base", "base", "is an input");

    finetune(&folder, "moods.tsv").unwrap();
    fs::copy(path("moods.tsv"), path("tuned/labels.txt")).unwrap();
    refuse(&folder, "tuned/labels.txt --output tuned", "tuned", "is an input");

    fs::create_dir(path("other")).unwrap();
    fs::copy(path("base/model.onnx"), path("other/model.onnx")).unwrap();
    refuse(&folder, "moods.tsv --output other", "other", "isn't from finetune");
}

#[test]
fn a_failed_write_leaves_the_earlier_result() {
    let folder = workspace();
    finetune(&folder, "moods.tsv").unwrap();
    let tuned = folder.path().join("tuned");
    let before = files(&tuned);
    let outcome = Output::open(Some(tuned.clone()), &[]).unwrap().write(|staged| {
        fs::write(staged.join(MODEL), "half")?;
        anyhow::bail!("the disk is full")
    });
    assert!(outcome.is_err() && files(&tuned) == before);
}

#[test]
fn files_from_windows_give_the_same_result_even_when_joined() {
    let folder = workspace();
    let windows = format!("\u{feff}{}", MOODS.replace('\n', "\r\n"));
    let [unix, windows] = [("unix", MOODS), ("windows", &windows)].map(|(name, text)| {
        fs::write(folder.path().join("joined.tsv"), text.repeat(3)).unwrap();
        finetune(&folder, &format!("joined.tsv --output {name}")).unwrap();
        files(&folder.path().join(name))
    });
    assert!(unix == windows);
}

#[test]
fn a_cause_is_printed_once() {
    let folder = workspace();
    fs::remove_file(folder.path().join("base/model.onnx")).unwrap();
    let error = finetune(&folder, "moods.tsv").unwrap_err();
    assert_eq!(error.matches("(os error").count(), 1, "{error}");
}
