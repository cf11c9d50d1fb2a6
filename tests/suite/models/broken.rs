//! Broken files, each of which the command refuses by name and cause.

use popart::Result;
use popart::prelude::*;

use super::command::{Folder, identity, npy};
use super::message::{Message, graph, hollow, model, node, tensor};
use super::session;
use crate::common::assert_fails;

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n";

/// Gives each content to the command as the file `name`, in a folder that also has `m.onnx`, `pointer` and 8 bytes of `data`.
#[track_caller]
fn assert_refused(arguments: &str, name: &str, cases: &[(&dyn AsRef<[u8]>, &str)]) -> Result<()> {
    let folder = Folder::new()?;
    folder.write("m.onnx", identity())?;
    folder.write("data", [0; 8])?;
    folder.write("pointer", LFS_POINTER)?;
    for (content, cause) in cases {
        folder.write(name, content)?;
        assert_fails(folder.popart(&format!("{arguments} {name}")), &[name, cause]);
    }
    Ok(())
}

/// Tensors that are wrong in a model and in a file of their own.
fn tensors() -> Vec<(Message, &'static str)> {
    let pair = || hollow("w", "f32", &[2]);
    let at = |location, offset| pair().stored_at(&[("location", location), ("offset", offset)]);
    vec![
        (pair(), "takes 8 bytes, but there are 0"),
        (pair().bytes(9, [0; 9]), "takes 8 bytes, but there are 9"),
        (hollow("w", "f32", &[1 << 40]).bytes(9, [0; 4]), "but there are 4"),
        (hollow("w", "f32", &[1 << 32, 1 << 32]), "too large"),
        (hollow("w", "f32", &[-1]), "negative length"),
        (hollow("w", "f32", &[1; 17]).bytes(9, [0; 4]), "the limit is 16"),
        (hollow("w", "u8", &[]).int(5, 256), "256 doesn't fit u8"),
        (pair().int(2, 99), "unknown element type 99"),
        (pair().stored_at(&[]), "no location"),
        (at("absent", "0"), "external data 'absent'"),
        (at(".", "0"), "a folder"),
        (at("pointer", "0"), "Git LFS pointer"),
        (at("data", "1"), "too few"),
        (at("data", "18446744073709551615"), "too few"),
        (at("data", "-1"), "isn't a count"),
        (at("../data", "0"), "must stay inside"),
        (at("inner/../data", "0"), "must stay inside"),
        (at(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"), "0"), "must stay inside"),
        (hollow("w", "f32", &[1 << 40]).stored_at(&[("location", "data")]), "too few"),
    ]
}

fn adding(weight: Message) -> Message {
    model(graph(&[], [node("y = Add(w, w)")], &["y"]).holding(weight))
}

#[test]
fn what_is_no_model() -> Result<()> {
    let whole = adding(tensor("w", Array1::<f32>::ones(100)));
    assert_refused(
        "run",
        "bad.onnx",
        &[
            (b"", "it is empty"),
            (&&whole.as_ref()[..200], "truncated"),
            (&LFS_POINTER, "Git LFS pointer"),
            (b"PK\x03\x04", "zip archive"),
            (b"\x02\0\0\0\0\0\0\0{\"", "safetensors"),
            (b"\x14\0\0\0ORTM", "onnxruntime's own format"),
            (&npy("<f4", false, "(0,)", &[]), "NumPy"),
            (&"Some text.\n", "not an ONNX model"),
            (&tensor("w", array![1f32]), "not an ONNX model"),
            (b"\x3a\xff\xff\xff\xff\xff\xff\xff\xff\x7f", "truncated"),
        ],
    )?;
    let folder = Folder::new()?;
    assert_fails(folder.popart("inspect absent.onnx"), &["absent.onnx"]);
    assert_fails(folder.popart("inspect ."), &["a folder"]);
    Ok(())
}

#[test]
fn no_part_of_a_model_loads() {
    let whole = adding(tensor("w", array![1f32, 2.]));
    assert!(session(&whole).is_ok());
    for length in 0..whole.as_ref().len() {
        assert!(popart::onnx::from_bytes(&whole.as_ref()[..length]).is_err(), "{length} bytes");
    }
}

#[test]
fn graphs_that_make_no_sense() -> Result<()> {
    let of = |nodes: &[&str]| model(graph(&["x"], nodes.iter().copied().map(node), &["y"]));
    let calling = || of(&["y = local.F0(x)"]);
    let twice =
        |level| ["t = local.F_(x)", "y = local.F_(t)"].map(|text| node(&text.replace('_', &format!("{}", level + 1))));
    let doubling =
        (0..40).fold(calling(), |file, level| file.defining(&format!("y = local.F{level}(x)"), twice(level)));
    let looking_out = || graph(&[], [node("z = Neg(y)")], &["z"]);
    let choice = node("y = If(x)").with("then_branch", looking_out()).with("else_branch", looking_out());
    let w = || tensor("w", array![1f32]);
    assert_refused(
        "run",
        "bad.onnx",
        &[
            (&of(&["y = Add(x, y)"]), "cycle"),
            (&of(&["a = Neg(y)", "y = Neg(a)"]), "cycle"),
            (&model(graph(&["x"], [choice], &["y"])), "cycle"),
            (&of(&["y = Neg(x)", "y = Abs(x)"]), "'y' is defined twice"),
            (&of(&["x = Neg(x)"]), "'x' is defined twice"),
            (&model(graph(&["x", "x"], [], &["x"])), "'x' is defined twice"),
            (&model(graph(&["x"], [node("w = Neg(x)")], &["w"]).holding(w())), "'w' is defined twice"),
            (&of(&["y = Neg(ghost)"]), "'ghost' is used, but nothing defines it"),
            (&of(&[]), "'y' is used, but nothing defines it"),
            (&of(&["y = Add(x)"]), "at least 2 inputs"),
            (&model(graph(&["x"], [], &[])), "no outputs"),
            (&calling().defining("y = local.F0(x)", [node("y = local.F0(x)")]), "'F0' calls itself"),
            (&calling().defining("y = local.F0(x)", twice(0)).defining("y = local.F1(x)", twice(-1)), "calls itself"),
            (&calling().defining("y = local.F0(x)", []).defining("y = local.F0(x)", []), "'F0' is defined twice"),
            (&doubling, "expand to more than"),
        ],
    )
}

#[test]
fn results_too_large_to_hold() -> Result<()> {
    let filled = |length: i64| {
        model(graph(&[], [node("y = ConstantOfShape(n)")], &["y"]).holding(tensor("n", array![length, length])))
    };
    assert_refused("run", "big.onnx", &[(&filled(1 << 20), "no room"), (&filled(1 << 40), "too large")])
}

#[test]
fn tensors_in_a_model_or_alone() -> Result<()> {
    for (tensor, cause) in tensors() {
        assert_refused("run m.onnx --input", "bad.pb", &[(&tensor, cause)])?;
        assert_refused("run", "bad.onnx", &[(&adding(tensor), cause)])?;
    }
    assert_refused(
        "run m.onnx --input",
        "bad.pb",
        &[
            (b"", "it is empty"),
            (&&tensor("w", array![1f32, 2.]).as_ref()[..12], "truncated"),
            (&LFS_POINTER, "Git LFS pointer"),
            (&identity(), "not a TensorProto"),
        ],
    )
}

#[test]
fn numpy_arrays() -> Result<()> {
    let shaped = |shape| npy("<f4", false, shape, &[0; 8]);
    assert_refused(
        "run m.onnx --input",
        "bad.npy",
        &[
            (b"", "it is empty"),
            (&LFS_POINTER, "Git LFS pointer"),
            (b"PK\x03\x04", "zip archive"),
            (&identity(), "not a NumPy array"),
            (&&shaped("(2,)")[..7], "truncated"),
            (&&shaped("(2,)")[..40], "truncated"),
            (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "too long"),
            (&shaped("(3,)"), "truncated"),
            (&shaped("(1,)"), "damaged"),
            (&shaped("(-2,)"), "header is damaged"),
            (&shaped("(1099511627776,)"), "truncated"),
            (&shaped("(4294967296, 4294967296, 2)"), "truncated"),
            (&shaped("(36893488147419103232,)"), "header is damaged"),
            (&shaped(&"(".repeat(5000)), "header is damaged"),
            (&shaped(&format!("({}2)", "1, ".repeat(16))), "the limit is 16"),
            (&npy("<f4", true, "(0, 4294967296, 4294967296)", &[]), "too large"),
            (&npy("|O", false, "(1,)", &[0; 8]), "unsupported"),
            (&npy("<c8", false, "(1,)", &[0; 8]), "unsupported"),
        ],
    )
}

#[test]
fn numpy_archives() -> Result<()> {
    let whole = include_bytes!("../formats/inputs.npz");
    let mut flipped = *whole;
    flipped[100] ^= 1;
    assert_refused(
        "run m.onnx --input",
        "bad.npz",
        &[
            (b"", "not a NumPy archive"),
            (&&whole[..300], "truncated"),
            (&flipped, "'b.npy'"),
            (whole, "there is no input 'b'"),
        ],
    )
}
