//! A model's inputs, from files or made up.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use popart_core::onnx::{Summary, load_and_inspect, read_tensor};

use super::npy;
use crate::{
    Dimension, Element, Error, InferenceSession, InputShapeInfo, Model, Result, TensorData, TensorInfo, TensorSpec,
    with_type,
};

#[derive(Args)]
pub struct Files {
    /// The ONNX file
    pub model: PathBuf,
    /// A .npy or TensorProto .pb file. Those without a name go to the inputs in order, skipping any with an initializer
    #[arg(long = "input", value_name = "[NAME=]FILE")]
    inputs: Vec<OsString>,
}

/// What a command's files hold.
pub struct Loaded {
    pub model: Model,
    /// How many IPUs the model is placed on.
    pub ipus: usize,
    /// How many outputs it has.
    pub outputs: usize,
    /// What is given for each of the model's inputs.
    pub inputs: Vec<Option<TensorData>>,
    /// Every file that was read.
    pub paths: Vec<PathBuf>,
}

impl Files {
    pub fn load(&self) -> Result<Loaded> {
        self.with_inputs(load_and_inspect(&self.model)?)
    }

    /// Reads the inputs of a model that has been loaded.
    pub fn with_inputs(&self, (model, summary): (Model, Summary)) -> Result<Loaded> {
        let given = self.paths(&model)?;
        let inputs = given.iter().map(|path| path.map(read_array).transpose()).collect::<Result<_>>()?;
        let paths =
            given.into_iter().flatten().chain([&*self.model]).map(PathBuf::from).chain(summary.data_files).collect();
        Ok(Loaded { model, ipus: summary.ipus, outputs: summary.outputs.len(), inputs, paths })
    }

    /// The file for each of the model's inputs.
    fn paths(&self, model: &Model) -> Result<Vec<Option<&Path>>> {
        let specs = model.inputs();
        let (mut paths, mut unnamed) = (vec![None; specs.len()], Vec::new());
        for argument in &self.inputs {
            match named(argument, specs)? {
                Some((at, _)) if paths[at].is_some() => {
                    return Err(Error::new(format!("input '{}' is given twice", specs[at].name)));
                }
                Some((at, path)) => paths[at] = Some(path),
                None => unnamed.push(Path::new(argument)),
            }
        }
        let mut free = paths.iter_mut().zip(specs).filter(|(path, it)| path.is_none() && !it.is_optional);
        for path in unnamed {
            let surplus = || Error::new(format!("{} has no input to go to: {}", path.display(), listing(specs)));
            *free.next().ok_or_else(surplus)?.0 = Some(path);
        }
        Ok(paths)
    }
}

fn read_array(path: &Path) -> Result<TensorData> {
    const WANTED: &str = "an input is an array, in a .npy file from `numpy.save` or in a TensorProto .pb file";
    if npy::is_npy(path) {
        return npy::read(path);
    }
    let is_named_so = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pb"));
    read_tensor(path).map_err(|error| {
        if is_named_so || !path.exists() { error } else { error.reworded(|error| format!("{error}; {WANTED}")) }
    })
}

/// Refuses inputs that lack one which the model needs.
pub fn check_all_given(model: &Model, given: &[Option<TensorData>]) -> Result<()> {
    let specs = model.inputs();
    match specs.iter().zip(given).find(|(spec, data)| data.is_none() && !spec.is_optional) {
        Some((it, _)) => {
            Err(Error::new(format!("input '{}' is missing; give it with --input: {}", it.name, listing(specs))))
        }
        None => Ok(()),
    }
}

/// The input that an argument names, and its file. A name or a path may have an `=` of its own.
fn named<'a>(argument: &'a OsString, specs: &[TensorSpec]) -> Result<Option<(usize, &'a Path)>> {
    let Some(text) = argument.to_str() else { return Ok(None) };
    let file = |spec: &TensorSpec| text.strip_prefix(&spec.name)?.strip_prefix('=').map(Path::new);
    match (specs.iter().enumerate().find_map(|(at, spec)| Some((at, file(spec)?))), text.split_once('=')) {
        (None, Some((name, _))) if !Path::new(text).exists() => {
            Err(Error::new(format!("there is no file '{text}', and no input '{name}': {}", listing(specs))))
        }
        (found, _) => Ok(found),
    }
}

fn listing(specs: &[TensorSpec]) -> String {
    let needed: Vec<_> = specs.iter().filter(|it| !it.is_optional).map(|it| format!("{}: {it}", it.name)).collect();
    format!("the model takes ({})", needed.join(", "))
}

#[derive(Args)]
pub struct Lengths {
    /// The length of a named dimension, for inputs that are made up [default: that of a given input, or 1]. `bench`
    /// also takes FIRST..LAST
    #[arg(long = "dim", value_name = "NAME=N", value_parser = name_and_lengths)]
    dims: Vec<(String, [usize; 2])>,
}

fn name_and_lengths(text: &str) -> Result<(String, [usize; 2]), &'static str> {
    let pair = text.rsplit_once('=').and_then(|(name, lengths)| {
        let (first, last) = lengths.split_once("..").unwrap_or((lengths, lengths));
        Some((name.into(), [first.parse().ok()?, last.parse().ok()?]))
    });
    pair.ok_or("expected a name, '=', and a length or a range such as 8..128")
}

impl Lengths {
    /// How many lengths the widest range has after its first.
    pub fn steps(&self) -> usize {
        self.dims.iter().map(|(_, [first, last])| first.abs_diff(*last)).max().unwrap_or(0)
    }

    /// The type and shape of each input that is given or needed.
    pub fn infos(&self, model: &Model, given: &[Option<TensorData>]) -> Result<Vec<Option<TensorInfo>>> {
        match self.steps() {
            0 => self.infos_at(0.0, model, given),
            _ => Err(Error::new("only `popart bench` takes a range of lengths")),
        }
    }

    /// The same, a `share` of the way through every range.
    pub fn infos_at(&self, share: f64, model: &Model, given: &[Option<TensorData>]) -> Result<Vec<Option<TensorInfo>>> {
        let mut lengths = BTreeMap::new();
        for (spec, data) in model.inputs().iter().zip(given) {
            for (axis, dimension) in spec.shape.iter().flatten().enumerate() {
                if let Dimension::Open(name) = dimension {
                    let length =
                        data.as_ref().filter(|_| !name.is_empty()).and_then(|it| it.shape().get(axis).copied());
                    lengths.entry(name.as_str()).and_modify(|known| *known = length.or(*known)).or_insert(length);
                }
            }
        }
        for (name, [first, last]) in &self.dims {
            let unknown = || Error::new(format!("no input has a dimension '{name}': {}", listing(model.inputs())));
            *lengths.get_mut(name.as_str()).ok_or_else(unknown)? =
                Some(first.saturating_add_signed(((*last as f64 - *first as f64) * share + 0.5).floor() as isize));
        }
        let length = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => *length,
            Dimension::Open(name) => lengths[name.as_str()].unwrap_or(1),
            _ => 1,
        };
        let info = |(it, data): (&TensorSpec, &Option<TensorData>)| match (data, it.data_type, &it.shape) {
            (Some(data), ..) => Ok(Some(data.info().clone())),
            _ if it.is_optional => Ok(None),
            (_, Some(data_type), Some(shape)) => {
                Ok(Some(TensorInfo::new(data_type, Vec::from_iter(shape.iter().map(length)))))
            }
            _ => Err(Error::new(format!("input '{}' is {it}, too open to make up: give it a file", it.name))),
        };
        model.inputs().iter().zip(given).map(info).collect()
    }
}

/// The inputs that are given, and made-up ones for the others that have a type and shape.
pub fn completed(given: Vec<Option<TensorData>>, infos: Vec<Option<TensorInfo>>) -> Result<Vec<Option<TensorData>>> {
    given.into_iter().zip(infos).map(|(data, info)| data.map(Ok).or_else(|| info.map(made_up)).transpose()).collect()
}

/// Lets a session compile for these inputs before it has any data.
pub fn declared(model: &Model, infos: &[Option<TensorInfo>]) -> InputShapeInfo {
    let known = model.inputs().iter().zip(infos).filter_map(|(input, info)| Some((&input.name, info.clone()?)));
    known.fold(InputShapeInfo::new(), |shapes, (name, info)| shapes.with(name, info))
}

/// Runs a model to learn what only data can show, and makes up the inputs that aren't given.
pub fn run_once(
    session: &mut InferenceSession,
    given: Vec<Option<TensorData>>,
    infos: Vec<Option<TensorInfo>>,
) -> Result<()> {
    let is_made_up = given.iter().zip(&infos).any(|(data, info)| data.is_none() && info.is_some());
    let hint = if is_made_up { "with inputs made up for want of --input: " } else { "" };
    let results = session.call::<Vec<TensorData>>(completed(given, infos)?);
    results.map(drop).map_err(|error| error.reworded(|error| format!("{hint}{error}")))
}

/// Floats are spread evenly from 0 to 1. The rest are zero, which is a valid index.
fn made_up(info: TensorInfo) -> Result<TensorData> {
    const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
    let mut data = TensorData::zeros(info)?;
    if data.data_type().is_float() {
        with_type!(data.data_type(), T in [half::f16, half::bf16, f32, f64] => data.as_slice_mut::<T>().map(|elements| {
            elements.iter_mut().zip(1u64..).for_each(|(x, i)| *x = T::from_f64((i as f64 * GOLDEN_RATIO).fract()))
        }))?;
    }
    Ok(data)
}
