//! Writing a model to its file and, if that can't hold its weights, to a data file beside it.

use std::io::{self, Write};
use std::path::Path;

use prost::Message;

use crate::onnx::file::{self, MODEL};
use crate::onnx::proto;
use crate::onnx::tensors::{self, Class};
use crate::session::{StagedFile, keep_from_nan};
use crate::types::{Result, TensorData, ensure};

/// The largest message that Protocol Buffers' readers accept.
pub const MAX_MESSAGE: usize = i32::MAX as usize;
/// Smaller tensors stay in the model, where tools that infer shapes can read them.
pub const MIN_EXTERNAL_BYTES: usize = 1 << 10;

pub fn encode(model: &proto::Model) -> Result<Vec<u8>> {
    let fits = model.encoded_len() <= MAX_MESSAGE;
    ensure!(fits, "the model takes more than 2 GB, which ONNX allows only for weights in a file");
    Ok(model.encode_to_vec())
}

/// Weights go to a data file if the model would otherwise be longer than `limit`. Both are written before either
/// replaces anything.
pub fn save(mut model: proto::Model, path: &Path, limit: usize) -> Result<()> {
    let weights = model.graph.iter().flat_map(|graph| &graph.initializer);
    let weights = weights.filter(|tensor| Class::noted(tensor).is_some_and(|class| class != Class::Constant));
    keep_from_nan(path, weights.filter_map(|it| Some((&*it.fields.name, it.raw_data.as_ref()?.as_ref().ok()?))))?;

    let data_path = path.with_added_extension("data");
    let location = data_path.file_name().unwrap_or_default().to_str();
    let (is_split, mut files) = (model.encoded_len() > limit, Vec::new());
    let is_stale = !is_split && data_path.is_file() && location.is_some_and(|location| refers_to(path, location));
    if is_split {
        ensure!(location.is_some(), "a model with a data file needs a name that is UTF-8");
        let write = |file: &mut io::BufWriter<&_>| move_data(&mut model, location.unwrap_or_default(), file);
        files.push(StagedFile::with_access_of(&data_path, path, write)?);
    }
    let bytes = encode(&model)?;
    files.push(StagedFile::new(path, |file| file.write_all(&bytes))?);
    StagedFile::commit_all(&files)?;
    if is_stale {
        std::fs::remove_file(data_path)?;
    }
    Ok(())
}

/// Whether the model at `path` keeps data at `location`. A data file that it doesn't use may be another model's.
fn refers_to(path: &Path, location: &str) -> bool {
    let graph = file::read::<proto::Model>(path, MODEL).ok().and_then(|model| model.graph);
    graph.is_some_and(|graph| graph.initializer.iter().any(|tensor| tensors::location(tensor) == Some(location)))
}

/// Writes the larger initializers' data to the file at `location`, and leaves references in their place.
fn move_data(model: &mut proto::Model, location: &str, file: &mut impl Write) -> io::Result<()> {
    let mut end = 0_usize;
    for tensor in model.graph.iter_mut().flat_map(|graph| &mut graph.initializer) {
        let is_large =
            |data: &mut Result<TensorData>| data.as_ref().is_ok_and(|it| it.bytes().len() >= MIN_EXTERNAL_BYTES);
        let Some(Ok(data)) = tensor.raw_data.take_if(is_large) else { continue };
        // Runtimes map these into memory: at a page, or on Windows at a multiple of 64 KiB, if that wastes little.
        let length = data.bytes().len();
        let offset = end.next_multiple_of(if length < 1 << 20 { 1 << 12 } else { 1 << 16 });
        file.write_all(&vec![0; offset - end])?;
        file.write_all(data.bytes())?;
        end = offset + length;
        let entries = [("location", location.into()), ("offset", offset.to_string()), ("length", length.to_string())];
        tensor.fields.external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
        tensor.fields.is_external = true;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use ndarray::Array1;

    use super::super::export;
    use super::*;
    use crate::devices::Device;
    use crate::ops::{cast, greater};
    use crate::session::InferenceSession;
    use crate::trace::{Builder, Values, cond, constant};
    use crate::types::{DataType, TensorInfo};

    const LENGTH: usize = 3001;

    /// `x * scale + 7` for a positive `x`, with a weight and a table of integers that a branch reads.
    fn model(scale: f32) -> Result<proto::Model> {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::I8, []));
        let table = constant(Array1::from_elem(LENGTH, 7i8));
        let offsets = cond(greater(x, 0), || table * x / x, || table - x);
        let y = cast(x, DataType::F32) * builder.weight("w", Array1::from_elem(LENGTH, scale));
        builder.output("y", y + cast(offsets, DataType::F32));
        export("main", builder.ir()?.main_graph(), &Values::default())
    }

    fn result(path: &Path) -> Result<f32> {
        let y: Array1<f32> = InferenceSession::new(crate::onnx::load(path)?, &Device::cpu())?.call(3i8)?;
        Ok(y[LENGTH - 1])
    }

    #[test]
    fn floats_and_integers_beyond_the_limit_go_to_a_data_file_at_whole_pages() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.onnx");
        save(model(2.0)?, &path, 0)?;
        assert_eq!(result(&path)?, 13.0);
        assert!(path.metadata()?.len() < LENGTH as u64);
        let graph = file::read::<proto::Model>(&path, MODEL)?.graph.expect("it has a graph");
        let entries = graph.initializer.iter().flat_map(|tensor| &tensor.fields.external_data);
        let offsets: Vec<_> = entries.filter(|entry| entry.key == "offset").map(|entry| &entry.value).collect();
        assert!(
            offsets.len() > 1 && offsets.iter().all(|offset| offset.parse::<usize>().is_ok_and(|it| it % 4096 == 0))
        );
        Ok(())
    }

    #[test]
    fn a_failure_keeps_the_earlier_data_file() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [path, moved] = ["model.onnx", "moved.onnx"].map(|name| folder.path().join(name));
        save(model(2.0)?, &path, 0)?;
        fs::rename(&path, &moved)?;
        fs::create_dir(&path)?;
        assert!(save(model(5.0)?, &path, 0).is_err());
        assert_eq!((result(&moved)?, fs::read_dir(&folder)?.count()), (13.0, 3));
        Ok(())
    }

    #[test]
    fn a_data_file_goes_with_the_model_that_used_it_and_with_no_other() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [path, moved] = ["model.onnx", "moved.onnx"].map(|name| folder.path().join(name));
        save(model(2.0)?, &path, 0)?;
        save(model(5.0)?, &path, MAX_MESSAGE)?;
        assert_eq!((result(&path)?, fs::read_dir(&folder)?.count()), (22.0, 1));
        save(model(2.0)?, &path, 0)?;
        fs::rename(&path, &moved)?;
        save(model(5.0)?, &path, MAX_MESSAGE)?;
        assert_eq!(result(&moved)?, 13.0);
        Ok(())
    }
}
