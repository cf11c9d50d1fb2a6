//! Each file in `tests/mistakes` has several mistakes, and the snapshot beside it has one error for each.
//! `SNAPSHOTS=overwrite cargo test mistakes` writes the snapshots anew.
//!
//! rustc checks the files against the library that Cargo built for this test. trybuild would build it all again.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

fn json_lines(output: &[u8]) -> impl Iterator<Item = Value> {
    serde_json::Deserializer::from_slice(output).into_iter().map(Result::unwrap)
}

/// The arguments that give rustc popart and its dependencies.
fn library() -> Vec<String> {
    let profile = if cfg!(debug_assertions) { "--profile=test" } else { "--release" };
    let mut cargo = Command::new(env!("CARGO"));
    let built = cargo.args(["test", "--test=suite", "--no-run", "--message-format=json", profile]).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));

    let mut arguments = Vec::new();
    for artifact in json_lines(&built.stdout) {
        let Some(file) = artifact["filenames"][0].as_str() else { continue };
        arguments.push(format!("-Ldependency={}", Path::new(file).parent().unwrap().display()));
        if artifact["target"]["name"] == "popart" && artifact["target"]["kind"][0] == "lib" {
            arguments.push(format!("--extern=popart={file}"));
        }
    }
    arguments.sort();
    arguments.dedup();
    arguments
}

/// The first line of an error or a warning, and the tokens that it blames. The notes after that quote popart's source.
fn summary(diagnostic: &Value) -> Option<String> {
    let span = diagnostic["spans"].as_array()?.iter().find(|span| span["is_primary"] == true)?;
    let (first_line, source) = (diagnostic["rendered"].as_str()?.lines().next()?, &span["text"][0]);
    let (start, end) = (source["highlight_start"].as_u64()? as usize, source["highlight_end"].as_u64()? as usize);
    let (line, text, carets) = (span["line_start"].as_u64()?, source["text"].as_str()?, "^".repeat(end - start));
    Some(format!("{first_line}\n{line:3} | {text}\n    |{:start$}{carets}\n", ""))
}

fn errors(source: &Path, library: &[String]) -> String {
    let directory = tempfile::tempdir().unwrap();
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.env("CARGO_CRATE_NAME", "mistakes");
    rustc.args(["--edition=2024", "--emit=metadata", "--error-format=json", "-Adead_code"]).args(library);
    let checked = rustc.arg("--out-dir").arg(directory.path()).arg(source).output().unwrap();
    Vec::from_iter(json_lines(&checked.stderr).filter_map(|diagnostic| summary(&diagnostic))).join("\n")
}

#[test]
fn each_mistake_is_one_error_on_its_token() {
    let files = fs::read_dir("tests/mistakes").unwrap().map(|entry| entry.unwrap().path());
    let (library, mut changed) = (library(), Vec::<PathBuf>::new());
    for source in files.filter(|file| file.extension().is_some_and(|extension| extension == "rs")) {
        let (errors, snapshot) = (errors(&source, &library), source.with_extension("stderr"));
        assert!(errors.contains("error"), "{} has no mistake", source.display());
        if env::var_os("SNAPSHOTS").is_some_and(|wish| wish == "overwrite") {
            fs::write(&snapshot, &errors).unwrap();
        }
        if !fs::read_to_string(&snapshot).unwrap_or_default().lines().eq(errors.lines()) {
            eprintln!("{} now gives:\n\n{errors}", source.display());
            changed.push(snapshot);
        }
    }
    assert!(changed.is_empty(), "these snapshots differ: {changed:?}");
}
