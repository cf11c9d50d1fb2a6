//! A model's inputs, from files or made up.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use popart_core::onnx::{Summary, load_and_inspect, load_in_f16};

use super::arrays::{self, Format, List};
use super::npz;
use super::outputs::in_file;
use crate::{
    Dimension, Element, Error, InputShapeInfo, Model, Result, Sequence, TensorData, TensorInfo, TensorSpec, with_type,
};

#[derive(Args)]
pub struct Files {
    /// The ONNX file
    pub model: PathBuf,
    /// A .npy, .npz or ONNX .pb file. Without a name, an .npz gives inputs by its own names, and others go in order
    #[arg(long = "input", value_name = "[NAME=]FILE")]
    inputs: Vec<OsString>,
    /// Convert the file's f32 weights, inputs and arithmetic to f16
    #[arg(long, aliases = ["fp16", "half"], conflicts_with_all = ["bf16", "quantize"])]
    f16: bool,
}

/// What a command's files hold.
pub struct Loaded<A = TensorData> {
    pub model: Model,
    /// How many IPUs the model is placed on.
    pub ipus: usize,
    /// What is given for each of the model's inputs.
    pub inputs: Vec<Option<A>>,
    /// Every file that was read.
    pub paths: Vec<PathBuf>,
}

impl Files {
    pub fn load(&self) -> Result<Loaded> {
        self.with_inputs(self.read()?)
    }

    /// The model alone.
    pub fn read(&self) -> Result<(Model, Summary)> {
        if self.f16 { load_in_f16(&self.model) } else { load_and_inspect(&self.model) }
    }

    /// Reads the inputs of a model that has been loaded. A sequence is the rows of one array.
    pub fn with_inputs(&self, read: (Model, Summary)) -> Result<Loaded> {
        let Loaded { model, ipus, inputs, paths } = self.with_lists(read)?;
        let array = |(list, spec): (Option<List>, _)| list.map(|list| arrays::as_array(list, spec)).transpose();
        let inputs = inputs.into_iter().zip(model.inputs()).map(array).collect::<Result<_>>()?;
        Ok(Loaded { model, ipus, inputs, paths })
    }

    /// The same, with a list for each input.
    pub fn with_lists(&self, (model, summary): (Model, Summary)) -> Result<Loaded<List>> {
        let (specs, mut paths) = (model.inputs(), Vec::from_iter(summary.data_files));
        let (mut sources, mut unnamed) = (Sources { specs, given: vec![None; specs.len()] }, Vec::new());
        for argument in &self.inputs {
            let (position, path) = named(argument, specs)?.unzip();
            let path = path.unwrap_or(Path::new(argument));
            match position {
                Some(position) => sources.give(position, Source::File(path))?,
                None if Format::of(path) != Format::Npz => unnamed.push((path, Source::File(path))),
                None => unnamed.extend(sources.unpack(path)?.into_iter().map(|array| (path, Source::Array(array)))),
            }
            paths.push(path.into());
        }
        let inputs = sources.fill(unnamed, self.f16)?;
        paths.push(self.model.clone());
        Ok(Loaded { model, ipus: summary.ipus, inputs, paths })
    }
}

/// Where an input comes from.
#[derive(Clone)]
enum Source<'a> {
    File(&'a Path),
    Array(TensorData),
    Elements(Vec<TensorData>),
}

struct Sources<'a> {
    specs: &'a [TensorSpec],
    given: Vec<Option<Source<'a>>>,
}

impl<'a> Sources<'a> {
    fn give(&mut self, position: usize, source: Source<'a>) -> Result<()> {
        match self.given[position].replace(source) {
            Some(_) => Err(Error::new(format!("input '{}' is given twice", self.specs[position].name))),
            None => Ok(()),
        }
    }

    /// Gives an archive's arrays to the inputs of their names, and returns those that were saved without one.
    fn unpack(&mut self, path: &Path) -> Result<Vec<TensorData>> {
        let (specs, mut unnamed) = (self.specs, Vec::new());
        for (name, array) in npz::read(path)? {
            let element = specs.iter().enumerate().find_map(|(at, spec)| Some((at, spec.element_index(&name)?)));
            match (specs.iter().position(|spec| spec.name == name), element) {
                (Some(position), _) => self.give(position, Source::Array(array))?,
                (_, Some((position, 0))) => self.give(position, Source::Elements(vec![array]))?,
                (_, Some((position, index))) => match &mut self.given[position] {
                    Some(Source::Elements(list)) if list.len() == index => list.push(array),
                    _ => {
                        return Err(in_file(path)(Error::new(format!(
                            "'{name}' doesn't follow the element before it"
                        ))));
                    }
                },
                _ if name == npz::unnamed(unnamed.len()) => unnamed.push(array),
                _ => return Err(in_file(path)(Error::new(format!("there is no input '{name}': {}", listing(specs))))),
            }
        }
        Ok(unnamed)
    }

    /// Gives the rest, each from some file, to the inputs that are left, and reads all. Optional ones get only what is spare.
    fn fill(mut self, unnamed: Vec<(&Path, Source<'a>)>, rounds: bool) -> Result<Vec<Option<List>>> {
        let free = self.given.iter_mut().zip(self.specs).filter(|(source, it)| source.is_none() && !it.has_default);
        let free = Vec::from_iter(free);
        let mut spare = free.iter().filter(|(_, spec)| !spec.is_optional).count()..unnamed.len();
        let mut free = free.into_iter().filter(|(_, spec)| !spec.is_optional || spare.next().is_some());
        for (path, source) in unnamed {
            let surplus = || Error::new(format!("{} has no input to go to: {}", path.display(), listing(self.specs)));
            *free.next().ok_or_else(surplus)?.0 = Some(source);
        }
        let read = |(source, spec): (Option<Source<'_>>, _)| {
            let list = match source {
                Some(Source::File(path)) => arrays::read(path, spec)?,
                Some(Source::Array(array)) => Some(arrays::as_list(array, spec)?),
                Some(Source::Elements(arrays)) => Some(Sequence(arrays)),
                None => None,
            };
            list.map(|list| arrays::converted(list, spec, rounds)).transpose()
        };
        self.given.into_iter().zip(self.specs).map(read).collect()
    }
}

/// Refuses inputs that lack one which the model needs.
pub fn check_all_given(model: &Model, given: &[Option<List>]) -> Result<()> {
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
    let needed: Vec<_> = specs.iter().filter(|it| !it.has_default).map(|it| format!("{}: {it}", it.name)).collect();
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
            for (axis, dimension) in (spec.is_sequence.into()..).zip(spec.shape.iter().flatten()) {
                if let Dimension::Open(name) = dimension {
                    let length = data
                        .as_ref()
                        .filter(|_| !name.is_empty())
                        .and_then(|it| it.shape().get::<usize>(axis).copied());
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
                let lengths = it.is_sequence.then_some(1).into_iter().chain(shape.iter().map(length));
                Ok(Some(TensorInfo::new(data_type, Vec::from_iter(lengths))))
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
pub fn run_once<T>(
    given: Vec<Option<TensorData>>,
    infos: Vec<Option<TensorInfo>>,
    run: impl FnOnce(Vec<Option<TensorData>>) -> Result<T>,
) -> Result<()> {
    let is_made_up = given.iter().zip(&infos).any(|(data, info)| data.is_none() && info.is_some());
    let hint = if is_made_up { "with inputs made up for want of --input: " } else { "" };
    run(completed(given, infos)?).map(drop).map_err(|error| error.reworded(|error| format!("{hint}{error}")))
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
