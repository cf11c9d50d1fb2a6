//! Weights in safetensors files, whole and broken.

use std::fs;
use std::path::Path;

use popart::{ErrorKind, WeightFile};
use serde_json::{Value, json};
use tempfile::tempdir;

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    fn affine(x: f32[2]) -> f32[2] {
        var w: f32[2] = init::ones();
        buffer b: f32[] = init::zeros();
        x * w + b
    }

    fn nested(x: f32[2]) -> f32[2] {
        affine(x) as "h"
    }
}

/// A file as the format's definition gives it.
fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A file of these names, types, shapes and bytes, whose data starts at an odd offset.
fn unaligned(arrays: &[(&str, &str, &[usize], &[u8])]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for &(name, dtype, shape, bytes) in arrays {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string();
    file(&format!("{header:0$}", header.len() | 1), &data)
}

const F16_2_AND_3: &[u8] = &[0, 0x40, 0, 0x42];
const BF16_HALF: &[u8] = &[0, 0x3f];

fn after_loading(file: impl Into<WeightFile>) -> Result<Array1<f32>> {
    let mut session = InferenceSession::new(nested::model(), &Device::cpu())?;
    session.load_weights(file)?;
    session.call(array![1f32, 10.])
}

#[test]
fn saved_weights_load_into_a_session_that_has_run() -> Result<()> {
    let folder = tempdir()?;
    let (path, (x, labels)) = (folder.path().join("new folder/poids été.SAFETENSORS"), batch(4, 0));
    for device in devices() {
        let mut training = TrainingSession::new(loss::model(), Adam::new(0.1), &device)?;
        training.step((&x, &labels))?;
        training.save_weights(&path)?;
        let mut session = InferenceSession::new(loss::model(), &device)?;
        let before: f32 = session.call((&x, &labels))?;
        session.load_weights(&path)?;
        assert_eq!(session.read_weights()?, training.read_weights()?);
        assert!(session.call::<f32>((&x, &labels))? < before);
    }
    Ok(())
}

#[test]
fn a_saved_file_is_what_the_format_defines() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("arrays.safetensors");
    let mut arrays = Arrays::from_iter([("flags", array![true, false, true])]);
    arrays.insert("empty", Array2::<f16>::default((0, 3)));
    arrays.insert("wide", array![[1i64], [-2]]);
    arrays.save(&path)?;
    let bytes = fs::read(&path)?;
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header: Value = serde_json::from_slice(header).unwrap();
    assert_eq!(header["wide"], json!({"dtype": "I64", "shape": [2, 1], "data_offsets": [0, 16]}));
    assert_eq!(data, [&1i64.to_le_bytes()[..], &(-2i64).to_le_bytes(), &[1, 0, 1]].concat());
    assert_eq!(WeightFile::new(&path).read()?, arrays);
    Ok(())
}

#[test]
fn halves_unaligned_data_prefixes_other_names_and_extras_load() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    let arrays: [(_, _, &[usize], &[u8]); 3] = [
        ("net.h.gamma", "F16", &[2], F16_2_AND_3),
        ("net.h.mask", "U8", &[1], &[7]),
        ("net.h.b", "BF16", &[], BF16_HALF),
    ];
    fs::write(&path, unaligned(&arrays))?;
    let file = WeightFile::new(folder.path()).strip_prefix("net.").rename(|name| name.replace("gamma", "w"));
    assert_eq!(after_loading(file.clone().ignore("*.mask"))?, array![2.5, 30.5]);
    assert_eq!(after_loading(file.clone().ignore("*.mask").ignore("h.b").allow_missing("*.b"))?, array![2., 30.]);
    assert_fails(after_loading(file.rename(|_| "same".into())), &["both become 'same'"]);
    assert_fails(after_loading(&path), &["'net.h.b' is unexpected; strip the prefix 'net.'?"]);
    Ok(())
}

#[test]
fn shards_load_through_their_index_and_through_links() -> Result<()> {
    let folder = tempdir()?;
    let (blob, snapshot) = (folder.path().join("blob"), folder.path().join("snapshot"));
    fs::create_dir(&snapshot)?;
    fs::write(&blob, unaligned(&[("h.w", "F16", &[2], F16_2_AND_3)]))?;
    #[cfg(unix)]
    std::os::unix::fs::symlink("../blob", snapshot.join("1.safetensors"))?;
    #[cfg(not(unix))]
    fs::copy(&blob, snapshot.join("1.safetensors"))?;
    fs::write(snapshot.join("2.safetensors"), unaligned(&[("h.b", "BF16", &[], BF16_HALF)]))?;
    let with_b_in = |shard: &str| {
        let index = json!({"metadata": {"total_size": 6}, "weight_map": {"h.w": "1.safetensors", "h.b": shard}});
        fs::write(snapshot.join("model.safetensors.index.json"), index.to_string())?;
        after_loading(&snapshot)
    };
    assert_eq!(with_b_in("2.safetensors")?, array![2.5, 30.5]);
    assert_fails(with_b_in("3.safetensors"), &["index.json", "3.safetensors"]);
    assert_fails(with_b_in("1.safetensors"), &["lists 'h.b'", "doesn't have"]);
    assert_fails(with_b_in("../blob"), &["outside its folder"]);
    assert_fails(after_loading(folder.path()), &["has neither model.safetensors"]);
    Ok(())
}

#[test]
fn one_error_lists_every_fault_and_nothing_is_loaded() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("wrong.safetensors");
    let mut session = InferenceSession::new(classify::model(), &Device::cpu())?;
    let before = session.read_weights()?;
    let mut wrong = Arrays::from_iter([("hidden.b", Array1::<f32>::ones(8)), ("scores.bb", Array1::ones(3))]);
    wrong.insert("hidden.w", Array2::<f32>::ones((8, 4)));
    wrong.insert("scores.w", Array2::<i32>::ones((8, 3)));
    wrong.save(&path)?;
    let faults = [
        "wrong.safetensors",
        "'hidden.w' must be f32[4, 8], but is f32[8, 4]",
        "'scores.w' must be f32[8, 3], but is i32[8, 3]",
        "'scores.bb' is unexpected; did you mean 'scores.b'?",
        "'scores.b' is missing: f32[3]",
    ];
    assert_fails(session.load_weights(&path), &faults);
    assert_eq!(session.read_weights()?, before);
    Ok(())
}

#[test]
fn weights_whose_shapes_follow_the_inputs_are_checked_by_the_first_run() -> Result<()> {
    let folder = tempdir()?;
    let (path, x) = (folder.path().join("dense.safetensors"), array![[1f32, 2., 3.]]);
    let mut session = InferenceSession::new(dense::model(1), &Device::cpu())?;
    let mut arrays =
        Arrays::from_iter([("w", Array2::from_elem((3, 1), f16::ONE)), ("extra", Array2::default((1, 1)))]);
    arrays.save(&path)?;
    session.load_weights(&path)?;
    assert_fails(session.call::<f32>(&x), &["dense.safetensors", "'extra' is unexpected", "'b' is missing"]);
    arrays.remove("extra");
    arrays.insert("b", array![4f64]);
    arrays.save(&path)?;
    session.load_weights(&path)?;
    assert_eq!(session.call::<f32>(&x)?, 10.);
    Ok(())
}

#[test]
fn broken_files_are_refused_by_name_and_cause() -> Result<()> {
    let entry = |name: &str, dtype: &str, shape: &str, [start, end]: [u64; 2]| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{start},{end}]}}"#)
    };
    let of = |entries: &[String], bytes: usize| file(&format!("{{{}}}", entries.join(",")), &vec![0; bytes]);
    let whole = of(&[entry("w", "F32", "2", [0, 8])], 8);
    let cases = [
        (Vec::new(), "it is empty"),
        (whole[..5].into(), "truncated"),
        (whole[..20].into(), "truncated"),
        (whole[..whole.len() - 1].into(), "truncated"),
        ([&whole[..], &[0]].concat(), "belong to no array"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n".into(), "Git LFS pointer"),
        (b"PK\x03\x04 and the rest of an archive".into(), "such as a PyTorch checkpoint"),
        (b"\x93NUMPY\x01\x00v\x00{'descr': '<f4'}".into(), "not a safetensors file"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "header claims"),
        (file("{\"w\": 1", &[]), "header is invalid"),
        (of(&[entry("w", "F32", "1099511627776", [0, 1 << 42])], 8), "truncated"),
        (of(&[entry("w", "F32", "4294967296,4294967296", [0, 0])], 0), "header is invalid"),
        (of(&[entry("w", "F32", "0,4611686018427387904,4611686018427387904", [0, 0])], 0), "'w'"),
        (of(&[entry("w", "F32", "99999999999999999999", [0, 8])], 8), "header is invalid"),
        (of(&[entry("w", "F32", "3", [0, 8])], 8), "header is invalid"),
        (of(&[entry("w", "F32", "2", [0, 8]), entry("b", "F32", "1", [4, 8])], 8), "header is invalid"),
        (of(&[entry("w", "F32", "2", [0, 8]), entry("w", "I32", "2", [0, 8])], 8), "'w' twice"),
        (of(&[entry("w", "U8", &["1"; 17].join(","), [0, 1])], 1), "17 dimensions"),
        (of(&[entry("w", "C64", "1", [0, 8])], 8), "C64 isn't supported"),
    ];
    let folder = tempdir()?;
    let path = folder.path().join("broken.safetensors");
    let mut training = TrainingSession::new(loss::model(), Sgd::new(0.1), &Device::cpu())?;
    for (bytes, cause) in cases {
        fs::write(&path, bytes)?;
        assert_fails(training.load_weights(&path), &["broken.safetensors", cause]);
        assert_fails(training.load_checkpoint(&path), &["broken.safetensors", cause]);
    }
    assert_eq!(training.load_weights(folder.path().join("absent")).unwrap_err().kind(), ErrorKind::Io);
    assert_fails(training.save_weights(folder.path()), &["isn't a file"]);
    Ok(())
}

#[test]
fn the_stored_weight_file_opens() -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/formats/weights.safetensors");
    assert_eq!(after_loading(path)?, array![2.5, 30.5]);
    Ok(())
}

#[test]
fn a_header_may_start_with_spaces() -> Result<()> {
    let (folder, header) = (tempfile::tempdir()?, br#"  {"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#);
    let path = folder.path().join("padded.safetensors");
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], header, &[7]].concat())?;
    assert_eq!(popart::WeightFile::new(&path).read()?["w"], array![7u8].into());
    Ok(())
}

graph! {
    fn narrow(x: f16[2]) -> f16[2] {
        var w: f16[2] = init::ones();
        x * w
    }
}

#[test]
fn a_weight_that_is_too_large_for_its_type_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights.safetensors");
    let mut session = InferenceSession::new(narrow::model(), &Device::cpu())?;
    Arrays::from_iter([("w", array![1e5f32, 2.])]).save(&path)?;
    assert_fails(session.load_weights(&path), &["'w' holds 100000", "too large for f16"]);
    assert_eq!(session.read_weights()?["w"].as_slice::<f16>()?, [f16::ONE; 2]);
    Arrays::from_iter([("w", array![f32::NEG_INFINITY, 2.])]).save(&path)?;
    session.load_weights(&path)
}

#[cfg(unix)]
#[test]
fn saving_keeps_the_permissions_of_a_file() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir()?;
    let (path, mut session) = (folder.path().join("private"), InferenceSession::new(narrow::model(), &Device::cpu())?);
    session.save_weights(&path)?;
    for mode in [0o600, 0o664] {
        std::fs::set_permissions(&path, PermissionsExt::from_mode(mode))?;
        session.save_weights(&path)?;
        session.export_onnx(&path, &[TensorInfo::new(DataType::F16, [2])])?;
        assert_eq!(path.metadata()?.permissions().mode() & 0o777, mode);
    }
    Ok(())
}
