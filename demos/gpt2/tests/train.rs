//! `gpt2 train` on a tiny model: it resumes its own run, and harms no other's work.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use popart::Arrays;
use popart::ndarray::ArrayD;
use serde_json::json;
use tempfile::TempDir;

const TEXT: &str = "ab ba\nabba b\nbab a\n";

/// A working folder with the model `base`, and the texts `a/train.txt` and `b/train.txt`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("a/train.txt", TEXT);
        folder.write("b/train.txt", "bb aa\nbbaa a\naba b\n");
        folder.write_model("base", 0);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: impl ToString) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text.to_string()).unwrap();
    }

    /// Each character is a token.
    fn write_model(&self, name: &str, seed: u64) {
        let config = json!({ "vocab_size": 6, "n_positions": 8, "n_embd": 4, "n_head": 1, "n_layer": 0 });
        let vocab = json!({ "a": 0, "b": 1, " ": 2, "\n": 3, "\r": 4, "\u{feff}": 5 });
        let tokenizer = json!({ "model": { "type": "BPE", "vocab": vocab, "merges": [] } });
        self.write(&format!("{name}/config.json"), config);
        self.write(&format!("{name}/tokenizer.json"), tokenizer);
        let shapes = [("wte.weight", &[6, 4][..]), ("wpe.weight", &[8, 4]), ("ln_f.weight", &[4]), ("ln_f.bias", &[4])];
        let mut random = fastrand::Rng::with_seed(seed);
        let weights = shapes.map(|(name, shape)| (name, ArrayD::from_shape_simple_fn(shape, || random.f32())));
        Arrays::from_iter(weights).save(self.path(name).join("model.safetensors")).unwrap();
    }

    fn files(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = fs::read_dir(self.path(name)).unwrap().map(Result::unwrap);
        entries.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())).collect()
    }

    /// Runs `gpt2 train`, for two steps from `base` unless the arguments say otherwise.
    #[track_caller]
    fn expect(&self, arguments: &str, succeeds: bool, fragment: &str) {
        let defaults = [["--model", "base"], ["--steps", "2"]].into_iter().filter(|it| !arguments.contains(it[0]));
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpt2"));
        command.current_dir(&self.0).arg("train").args(arguments.split(' ')).args(defaults.flatten());
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() == succeeds && text.contains(fragment), "{arguments}: {text}");
    }

    #[track_caller]
    fn train(&self, arguments: &str, fragment: &str) {
        self.expect(arguments, true, fragment);
    }

    #[track_caller]
    fn refuse(&self, arguments: &str, output: &str, fragment: &str) {
        let before = self.files(output);
        self.expect(arguments, false, fragment);
        assert!(self.files(output) == before, "{arguments} has changed {output}");
    }
}

#[test]
fn another_run_does_not_take_the_checkpoint() {
    let folder = Folder::new();
    folder.write_model("other", 1);
    folder.train("a/train.txt", "Training for 2 steps");
    let cases = [
        ("b/train.txt", "another text (what a/train.txt held then)"),
        ("b/train.txt --steps 4", "another text"),
        ("a/train.txt --model other", "another --model"),
        ("a/train.txt --model train-gpt2", "another --model"),
        ("a/train.txt --batch 3 --length 4", "--batch 2 and --length 128"),
        ("a/train.txt --learning-rate 0.1", "--learning-rate 0.0001"),
        ("a/train.txt --steps 1", "at step 2, past --steps 1"),
    ];
    for (arguments, fragment) in cases {
        folder.refuse(arguments, "train-gpt2", fragment);
    }
    folder.write("a/train.txt", TEXT.replace("abba", "baab"));
    folder.refuse("a/train.txt", "train-gpt2", "another text");
    folder.write("a/train.txt", TEXT);
    for (name, from, to) in [("tokenizer.json", r#""a":0"#, r#""c":0"#), ("config.json", r#"head":1"#, r#"head":2"#)] {
        folder.write_model("base", 0);
        let path = format!("base/{name}");
        folder.write(&path, fs::read_to_string(folder.path(&path)).unwrap().replace(from, to));
        folder.refuse("a/train.txt", "train-gpt2", "another --model");
    }
}

#[test]
fn the_same_run_resumes_wherever_its_files_lie() {
    let folder = Folder::new();
    folder.train("a/train.txt", "Training for 2 steps");
    let finished = folder.files("train-gpt2");
    // As if it had been killed after its last checkpoint.
    fs::remove_file(folder.path("train-gpt2/model.safetensors")).unwrap();
    folder.train("a/train.txt", "No steps are left");
    assert!(folder.files("train-gpt2") == finished);

    folder.write("c/train.txt", TEXT);
    folder.write_model("moved", 0);
    folder.train("c/train.txt --model moved --steps 5 --save-every 2", "Resuming from step 2");
}

#[test]
fn a_checkpoint_of_unknown_origin_resumes_on_request() {
    let folder = Folder::new();
    folder.train("a/train.txt", "");
    fs::remove_file(folder.path("train-gpt2/checkpoint.json")).unwrap();
    folder.refuse("a/train.txt --steps 3", "train-gpt2", "--force-resume");
    folder.train("a/train.txt --steps 3 --force-resume", "Resuming from step 2");
    folder.train("a/train.txt --steps 4", "Resuming from step 3");

    folder.refuse("b/train.txt --steps 1 --force-resume", "train-gpt2", "past --steps");
    folder.train("b/train.txt --steps 5 --force-resume", "Resuming from step 4");
    folder.refuse("a/train.txt --steps 6", "train-gpt2", "b/train.txt");
}

#[test]
fn a_model_without_a_checkpoint_is_never_replaced() {
    let folder = Folder::new();
    for arguments in ["a/train.txt --output base", "a/train.txt --output base --force-resume"] {
        folder.refuse(arguments, "base", "would replace");
    }
    folder.train("a/train.txt", "");
    fs::remove_file(folder.path("train-gpt2/checkpoint.safetensors")).unwrap();
    folder.refuse("b/train.txt", "train-gpt2", "would replace");
}

#[test]
fn a_folder_is_held_only_while_it_is_in_use_or_has_work() {
    let folder = Folder::new();
    // A run that has saved nothing yet.
    folder.write("train-gpt2/checkpoint.json", "{}");
    let record = File::open(folder.path("train-gpt2/checkpoint.json")).unwrap();
    record.lock().unwrap();
    folder.expect("b/train.txt", false, "another process");
    record.unlock().unwrap();
    folder.train("b/train.txt", "Training for 2 steps");
}

#[test]
fn a_text_from_windows_trains_the_same_weights() {
    let folder = Folder::new();
    folder.write("windows.txt", format!("\u{feff}{}", TEXT.replace('\n', "\r\n")));
    let [unix, windows, other] = ["a/train.txt", "windows.txt", "b/train.txt"].map(|text| {
        folder.train(&format!("{text} --output {text}.tuned"), "");
        fs::read(folder.path(&format!("{text}.tuned/model.safetensors"))).unwrap()
    });
    assert!(unix == windows && unix != other);
}
