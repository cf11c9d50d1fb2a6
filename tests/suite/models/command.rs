//! The `popart` command.

use std::fs;
use std::process::Command;

use popart::prelude::*;
use popart::{Error, Result, TensorData};
use serde_json::Value;

use super::message::{Message, graph, model, node, tensor};
use crate::common::assert_fails;

/// A folder in which the command runs.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::Builder::new().prefix("modèles et données ").tempdir()?))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.0.path().join(name), content)?)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(fs::read(self.0.path().join(name))?)
    }

    /// What the command prints, or else its refusal. On Linux it has 4 GB of address space.
    #[track_caller]
    pub fn popart(&self, arguments: &str) -> Result<String> {
        let cap =
            if cfg!(target_os = "linux") { &["sh", "-c", "ulimit -v 4194304 && exec \"$@\"", "sh"][..] } else { &[] };
        let mut words = cap.iter().copied().chain([env!("CARGO_BIN_EXE_popart")]).chain(arguments.split_whitespace());
        let output = Command::new(words.next().unwrap()).args(words).current_dir(&self.0).output()?;
        let [printed, refusal] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        match output.status.code() {
            Some(0) => Ok(printed),
            Some(1) if !refusal.contains("panicked") => Err(Error::new(refusal)),
            _ => panic!("`{arguments}` ended with {}: {refusal}", output.status),
        }
    }
}

/// A file of the format's first version, laid out as NumPy does it.
pub fn npy(descr: &str, is_fortran: bool, shape: &str, elements: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let header = format!("{:117}\n", format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}"));
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
}

fn floats(shape: &str, values: &[f32]) -> Vec<u8> {
    npy("<f4", false, shape, &Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())))
}

pub fn identity() -> Message {
    model(graph(&["x"], [node("y = Identity(x)")], &["y"]))
}

/// `m.onnx` gives `a @ w - b` and `a`.
fn folder() -> Result<Folder> {
    let nodes = [node("product = MatMul(a, w)").bytes(3, "multiply"), node("y = Sub(product, b)")];
    let main = graph(&["w: f32[2, 2]", "a: f32[batch, 2]", "b: f32[2]"], nodes, &["y: f32[batch, 2]", "a"]);
    let folder = Folder::new()?;
    folder.write("m.onnx", model(main.holding(tensor("w", array![[1f32, 2.], [3., 4.]]))))?;
    folder.write("a.npy", floats("(1, 2)", &[1., 10.]))?;
    folder.write("b.pb", tensor("", array![1f32, 2.]))?;
    Ok(folder)
}

#[test]
fn run_takes_inputs_in_order_or_by_name() -> Result<()> {
    let folder = folder()?;
    folder.write("x=é.NPY", floats("(2, 2)", &[1., 0., 0., 1.]))?;
    for (arguments, y) in [
        ("--input a.npy --input b.pb", [30., 40.]),
        ("--input b=b.pb --input a.npy --device ipu-model", [30., 40.]),
        ("--input b.pb --input a=a.npy --patterns none --threads 1", [30., 40.]),
        ("--input a.npy --input w=x=é.NPY --input b.pb", [0., 8.]),
    ] {
        let printed = folder.popart(&format!("run m.onnx {arguments} --output-dir new/folder"))?;
        assert!(printed.contains("output_0.npy: y f32[1, 2]"), "{printed}");
        assert_eq!(folder.read("new/folder/output_0.npy")?, floats("(1, 2)", &y));
        assert_eq!(folder.read("new/folder/output_1.npy")?, folder.read("a.npy")?);
    }
    folder.popart("run m.onnx --input a.npy --input b.pb --output-format pb")?;
    assert_eq!(folder.read("output_0.pb")?, tensor("y", array![[30f32, 40.]]).as_ref());
    Ok(())
}

#[test]
fn arrays_of_any_order_and_byte_order_are_read() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("m.onnx", identity())?;
    let shorts = npy("<i2", false, "(2, 1, 3)", &[1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 1]);
    let second_version = [b"\x93NUMPY\x02\x00", &shorts[8..10], &[0, 0], &shorts[10..]].concat();
    for (given, expected) in [
        (npy(">i2", false, "(2, 1, 3)", &[0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 1, 6]), Some(&shorts)),
        (npy("<i2", true, "(2, 1, 3)", &[1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6, 1]), Some(&shorts)),
        (npy(">i2", true, "(2L, 1L, 3L)", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 6]), Some(&shorts)),
        (second_version, Some(&shorts)),
        (npy("|b1", false, "(2,)", &[0, 1]), None),
        (npy("<f2", false, "()", &[0, 0x3C]), None),
        (npy("<u8", false, "(0, 3)", &[]), None),
    ] {
        folder.write("x", &given)?;
        folder.popart("run m.onnx --input x")?;
        assert_eq!(&folder.read("output_0.npy")?, expected.unwrap_or(&given));
    }
    Ok(())
}

/// The file is from `numpy.savez_compressed(file, b=np.array([1, 2]), a=np.array([[1.0, 10.0]]))`.
#[test]
fn archives_are_read_and_written() -> Result<()> {
    let folder = folder()?;
    folder.write("both.npz", include_bytes!("../formats/inputs.npz"))?;
    folder.write("y.onnx", model(graph(&["y"], [node("z = Identity(y)")], &["z"])))?;
    for arguments in ["--input both.npz", "--input a=both.npz --input b.pb"] {
        let printed = folder.popart(&format!("run m.onnx {arguments} --output-format npz"))?;
        assert!(printed.contains("outputs.npz: y f32[1, 2]"), "{printed}");
        folder.popart("run y.onnx --input y=outputs.npz")?;
        assert_eq!(folder.read("output_0.npy")?, floats("(1, 2)", &[30., 40.]));
    }
    assert_fails(folder.popart("run m.onnx --input w=both.npz"), &["no array 'w'"]);
    Ok(())
}

#[test]
fn an_array_is_converted_if_no_value_changes_or_it_is_f64() -> Result<()> {
    let folder = Folder::new()?;
    let run = |data_type: &str, given: TensorData| {
        folder.write("m.onnx", model(graph(&[&format!("x: {data_type}[n]")], [node("y = Identity(x)")], &["y"])))?;
        folder.write("x.pb", tensor("", given))?;
        folder.popart("run m.onnx --input x.pb --output-format pb").and_then(|_| folder.read("output_0.pb"))
    };
    assert_eq!(run("f32", array![0.1, f64::INFINITY].into())?, tensor("y", array![0.1, f32::INFINITY]).as_ref());
    assert_eq!(run("i32", array![-3i64, 7].into())?, tensor("y", array![-3, 7]).as_ref());
    assert_eq!(run("i64", array![2f64].into())?, tensor("y", array![2i64]).as_ref());
    assert_eq!(run("bool", array![0i64, 1].into())?, tensor("y", array![false, true]).as_ref());
    for (data_type, given, cause) in [
        ("f32", TensorData::from(array![1e300]), "f32 can't hold its 1e300"),
        ("f16", array![0.1f32].into(), "f16 can't hold"),
        ("i64", array![0.5].into(), "0.5"),
        ("i64", array![f64::NAN].into(), "NaN"),
        ("u64", array![-1i64].into(), "-1"),
        ("bool", array![2u8].into(), "2"),
        ("f64", array![(1i64 << 60) + 1].into(), "its 1152921504606846977"),
        ("f32", array![i64::MAX].into(), "its 9223372036854775807"),
        ("f64", array![u64::MAX].into(), "its 18446744073709551615"),
        ("i64", array![2f64.powi(63)].into(), "can't hold"),
    ] {
        assert_fails(run(data_type, given), &["input 'x'", cause]);
    }
    Ok(())
}

#[test]
fn a_sequence_is_an_archive_a_message_or_the_rows_of_an_array() -> Result<()> {
    let folder = Folder::new()?;
    let main = graph(&["xs: seq f32[n]", "x: f32[m]"], [node("ys = SequenceInsert(xs, x)")], &["ys: seq f32[k]"]);
    folder.write("m.onnx", model(main))?;
    folder.write("rows.npy", floats("(2, 1)", &[1., 2.]))?;
    folder.write("x.npy", floats("(2,)", &[3., 4.]))?;
    let printed = folder.popart("run m.onnx --input rows.npy --input x.npy --output-dir first")?;
    assert!(printed.contains("output_0.npz: ys [f32[1], f32[1], f32[2]]"), "{printed}");
    folder.popart("run m.onnx --input xs=first/output_0.npz --input x.npy --output-dir second --output-format pb")?;
    let unnamed = |it: &[f32]| Message::default().int(1, it.len() as i64).int(2, 1).bytes(9, &floats("", it)[128..]);
    let elements = [&[1f32][..], &[2.], &[3., 4.], &[3., 4.]].map(unnamed);
    assert_eq!(
        folder.read("second/output_0.pb")?,
        Message::default().bytes(1, "ys").int(2, 1).each(3, elements).as_ref()
    );
    assert!(folder.popart("run m.onnx --input second/output_0.pb --input x.npy")?.contains("f32[2], f32[2], f32[2]]"));
    folder.popart("bench m.onnx --input rows.npy --runs 1")?;
    assert_fails(folder.popart("bench m.onnx --input second/output_0.pb"), &["only `popart run`"]);
    Ok(())
}

#[test]
fn mistakes_are_refused() -> Result<()> {
    let folder = folder()?;
    for (arguments, cause) in [
        ("run m.onnx --input a.npy", "input 'b' is missing"),
        ("run m.onnx --input b.pb --input a.npy", "input 'a' must be f32[batch, 2], but is f32[2]"),
        ("run m.onnx --input a.npy --input b.pb --input b.pb", "b.pb has no input to go to"),
        ("run m.onnx --input a=a.npy --input a=a.npy", "input 'a' is given twice"),
        ("run m.onnx --input c=a.npy", "no input 'c'"),
        ("run m.onnx --input a.npy --input b.pb --output-dir a.npy", "a.npy: "),
        ("run m.onnx --input a.npy --input b.pb --threads 0", "thread"),
        ("run m.onnx --device gpu", "ipu-model"),
        ("bench m.onnx --runs 0", "--runs"),
        ("bench m.onnx --dim length=3", "no input has a dimension 'length'"),
        ("bench m.onnx --dim batch=1000000000000", "no room"),
        ("profile m.onnx --target gc3", "gc200"),
        ("inspcet m.onnx", "'inspect'"),
    ] {
        assert_fails(folder.popart(arguments), &[cause]);
    }
    Ok(())
}

fn json(printed: &str) -> Value {
    serde_json::from_str(printed).expect("it prints JSON and nothing else")
}

#[test]
fn bench_makes_up_inputs_and_times_each_op() -> Result<()> {
    let folder = folder()?;
    let report = json(&folder.popart("bench m.onnx --runs 3 --dim batch=5 --per-op --json")?);
    assert!(report["load_ms"].as_f64() > Some(0.0) && report["median_ms"].as_f64() > Some(0.0));
    assert_eq!((&report["runs"], &report["inputs"]["a"]), (&3.into(), &"f32[5, 2]".into()));
    assert!(report["ops"].as_array().unwrap().iter().any(|op| op["op"] == "MatMul" && op["node"] == "node 'multiply'"));
    let text = folder.popart("bench m.onnx --input a.npy --per-op --device ipu-model")?;
    assert!(["input a: f32[1, 2]", "median of 20", "MatMul"].iter().all(|part| text.contains(part)), "{text}");
    Ok(())
}

#[test]
fn bench_times_a_range_of_lengths_and_its_compiles_apart() -> Result<()> {
    let folder = folder()?;
    let report = json(&folder.popart("bench m.onnx --dim batch=3..40 --json")?);
    assert_eq!((&report["runs"], &report["inputs"]["a"]), (&37.into(), &"f32[3, 2]".into()));
    assert!(report["compiles"].as_u64() > Some(0) && report["compile_ms"].as_f64() > Some(0.0), "{report}");
    assert!(report["mean_ms"].as_f64() > report["min_ms"].as_f64(), "{report}");
    assert!(folder.popart("bench m.onnx --dim batch=9..2 --runs 2")?.contains("compiles, apart from that: 2,"));
    assert_eq!(json(&folder.popart("bench m.onnx --dim batch=3 --json")?)["compiles"], 0);
    assert_fails(folder.popart("inspect m.onnx --program --dim batch=3..40"), &["only `popart bench`"]);
    Ok(())
}

#[test]
fn profile_reports_cycles_and_memory() -> Result<()> {
    let folder = folder()?;
    for target in ["gc2", "gc200", "bow", "c600"] {
        let report = json(&folder.popart(&format!("profile m.onnx --target {target} --partials half --json"))?);
        let count = |group: &str, name: &str| report[group][name].as_u64().unwrap();
        let parts = ["compute", "exchange", "sync", "host"].map(|part| count("cycles", part));
        assert!(parts[0] > 0 && parts[3] > 0 && count("cycles", "total") == parts.iter().sum::<u64>());
        assert!((1..=count("memory", "total_bytes")).contains(&count("memory", "max_tile_bytes")));
    }
    assert!(folder.popart("profile m.onnx --input a.npy --html page.html")?.contains("cycles"));
    assert!(String::from_utf8_lossy(&folder.read("page.html")?).contains("multiply"));
    Ok(())
}

#[test]
fn inspect_describes_even_what_cannot_be_loaded() -> Result<()> {
    let folder = folder()?;
    let text = folder.popart("inspect m.onnx --weights")?;
    for part in [
        "ai.onnx 21",
        "a: f32[batch, 2]",
        "y: f32[batch, 2]",
        "1 MatMul",
        "w: f32[2, 2], read by node 'multiply'",
        "unsupported: none",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    folder.write("custom.onnx", include_bytes!("../formats/export-v1.onnx"))?;
    assert!(folder.popart("inspect custom.onnx")?.contains("unknown op com.example.Cube"));
    assert_fails(
        folder.popart("bench custom.onnx"),
        &["custom.onnx", "unknown op com.example.Cube", "export the model without it"],
    );
    assert!(!folder.popart("inspect custom.onnx")?.contains("crate"));
    Ok(())
}

#[test]
fn inspect_prints_the_program() -> Result<()> {
    let folder = folder()?;
    let text = folder.popart("inspect m.onnx --program --dim batch=3")?;
    let task = text.lines().find(|line| line.contains("= Sub(MatMul<packed>(%a: f32[3, 2], "));
    assert!(task.is_some_and(|task| task.contains("// node 'multiply', ")), "{text}");
    for (flags, part) in [
        ("--without pack_weights", "$0 = MatMul<unpacked>(%a: f32[1, 2], %w: f32[2, 2])"),
        ("--patterns none", "= MatMul<unpacked>("),
        ("--device ipu-model --input a.npy", "= MatMul(%a: f32[1, 2], %w: f32[2, 2])"),
    ] {
        let text = folder.popart(&format!("inspect m.onnx --program {flags}"))?;
        assert!(text.contains(part), "{flags}: {text}");
    }
    // A shape that depends on data needs a run, and a name stays on its line.
    let nodes = [node("at = NonZero(a)"), node("y = Neg(at)").bytes(3, "two\nlines")];
    folder.write("data.onnx", model(graph(&["a: f32[1, 2]"], nodes, &["y"])))?;
    let text = folder.popart("inspect data.onnx --program --input a.npy")?;
    assert!(text.contains("(%y: i64[2, 2])") && text.contains("node 'two\\nlines'"), "{text}");
    assert_fails(folder.popart("inspect m.onnx --dim batch=3"), &["--program"]);
    assert_fails(folder.popart("inspect m.onnx --program --without winograt"), &["did you mean 'winograd'"]);
    Ok(())
}

#[test]
fn help_lists_the_flags() -> Result<()> {
    let folder = Folder::new()?;
    for (command, flag) in [("", "inspect"), ("run", "--output-dir"), ("bench", "--runs"), ("profile", "--html")] {
        assert!(folder.popart(&format!("{command} --help"))?.contains(flag));
    }
    Ok(())
}

#[test]
fn no_command_writes_over_what_it_reads() -> Result<()> {
    let folder = folder()?;
    let before = folder.read("m.onnx")?;
    for (arguments, cause) in [
        ("profile m.onnx --html m.onnx", "would overwrite"),
        ("profile m.onnx --trace new/../m.onnx", "would overwrite"),
        ("profile m.onnx --input a.npy --html a.npy", "would overwrite"),
        ("profile m.onnx --html page --trace ./page", "two outputs"),
    ] {
        assert_fails(folder.popart(arguments), &[cause]);
    }
    folder.write("output_1.npy", floats("(1, 2)", &[3., 4.]))?;
    assert_fails(folder.popart("run m.onnx --input output_1.npy --input b.pb"), &["output_1.npy", "would overwrite"]);
    assert_eq!((folder.read("m.onnx")?, folder.read("output_1.npy")?), (before, floats("(1, 2)", &[3., 4.])));

    let stored = super::message::hollow("w", "f32", &[1]).stored_at(&[("location", "data")]);
    folder.write("split.onnx", model(graph(&[], [node("y = Neg(w)")], &["y"]).holding(stored)))?;
    folder.write("data", [0; 4])?;
    assert_fails(folder.popart("profile split.onnx --html data"), &["would overwrite"]);
    Ok(())
}

#[test]
fn a_run_leaves_all_its_outputs_and_no_others_or_else_none() -> Result<()> {
    let folder = folder()?;
    folder.popart("run m.onnx --input a.npy --input b.pb")?;
    let first = folder.read("output_0.npy")?;
    folder.write(
        "narrow.onnx",
        model(graph(&["x"], [node("y = Neg(x)"), node("z = Cast(x)").with("to", 16)], &["y", "z"])),
    )?;
    assert_fails(folder.popart("run narrow.onnx --input a.npy"), &["NumPy has no bf16"]);
    assert_eq!(folder.read("output_0.npy")?, first);

    folder.write("one.onnx", identity())?;
    folder.write("output_1.txt", "notes")?;
    folder.popart("run one.onnx --input a.npy")?;
    assert!(folder.read("output_1.npy").is_err() && folder.read("output_1.txt").is_ok());
    Ok(())
}

#[test]
fn a_file_of_another_kind_is_told_what_is_wanted() -> Result<()> {
    let folder = folder()?;
    folder.write("table.csv", "1.0,2.0\n3.0,4.0\n")?;
    folder.write("cat.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")?;
    assert_fails(folder.popart("run m.onnx --input table.csv --input b.pb"), &["table.csv", ".npy", ".pb"]);
    assert_fails(folder.popart("run m.onnx --input cat.png --input b.pb"), &["PNG", ".npy", ".pb"]);
    assert_fails(folder.popart("inspect ."), &["folder", "such as ./m.onnx"]);
    Ok(())
}

#[test]
fn a_cause_is_printed_once() -> Result<()> {
    let folder = Folder::new()?;
    let cause = fs::metadata(folder.0.path().join("absent.onnx")).unwrap_err();
    assert_eq!(assert_fails(folder.popart("run absent.onnx"), &[]), format!("error: absent.onnx: {cause}\n"));
    Ok(())
}
