//! A recipe for a graph, which is traced again for each new set of input shapes.
//!
//! A file's input or output may be a sequence. Inputs are passed around as one list with a place for each of the model's. A
//! sequence is the rows of the array in its place, and then its part of what follows those places: see [`lists`]. Among a
//! graph's outputs, a sequence is its elements.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::{Dimension, Settings, TensorSpec, attempt, contain, fail, input, or_fail, output, replay, trace};
use crate::ir::{Graph, Ir, Port, Tensor};
use crate::types::{Error, ErrorKind, Result, TensorInfo, bail, ensure, near_miss};

/// A graph for any shapes that its inputs allow. `graph!`, [`Builder`](super::Builder) and ONNX files all give one.
#[derive(Clone)]
pub struct Model(Arc<Recipe<Body>>, Option<Arc<dyn Any + Send + Sync>>);

/// It gives the tensors of each output.
type Body = dyn Fn(Vec<Option<Tensor>>) -> Vec<Vec<Tensor>> + Send + Sync;

struct Recipe<B: ?Sized> {
    name: String,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    body: B,
}

/// The further elements of each input. They follow the inputs' own places, with `None` after those of each sequence.
pub(crate) fn lists<'a, T>(specs: &[TensorSpec], inputs: &'a [Option<T>]) -> impl Iterator<Item = &'a [Option<T>]> {
    let mut lists = inputs.get(specs.len()..).unwrap_or_default().split(Option::is_none);
    specs.iter().map(move |spec| spec.is_sequence.then(|| lists.next()).flatten().unwrap_or_default())
}

impl Model {
    /// A model whose `body` is graph code that takes a tensor for each input. Outputs beyond those named in `outputs`
    /// are called `output_0`, `output_1` and so on, by position.
    #[doc(hidden)]
    pub fn new(
        name: &str,
        inputs: Vec<TensorSpec>,
        outputs: Vec<String>,
        body: impl Fn(Vec<Option<Tensor>>) -> Vec<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let outputs = outputs.iter().map(|name| TensorSpec::new(name, None, None, false)).collect();
        Self::declared(name, inputs, outputs, move |inputs| body(inputs).into_iter().map(|it| vec![it]).collect())
    }

    /// A model whose `body` gives a list of tensors for each output: one, unless that is a sequence or optional.
    pub(crate) fn declared(
        name: &str,
        inputs: Vec<TensorSpec>,
        outputs: Vec<TensorSpec>,
        body: impl Fn(Vec<Option<Tensor>>) -> Vec<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Recipe { name: name.into(), inputs, outputs, body }), None)
    }

    /// The same, keeping what it was made from.
    pub(crate) fn with_source(self, source: impl Any + Send + Sync) -> Self {
        Self(self.0, Some(Arc::new(source)))
    }

    /// What it was made from, if that is a `T`.
    pub(crate) fn source<T: Any>(&self) -> Option<&T> {
        self.1.as_ref()?.downcast_ref()
    }

    /// Whether it was made from a file, and has no clone.
    pub(crate) fn is_unshared_file(&self) -> bool {
        self.1.is_some() && Arc::strong_count(&self.0) == 1
    }

    /// A model with the same inputs and outputs, whose graph code is `around` that of this one. It isn't its file any more.
    pub(crate) fn wrapped(
        self,
        around: impl Fn(&Body, Vec<Option<Tensor>>) -> Vec<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        let (name, inputs, outputs) = (self.name().to_owned(), self.inputs().to_vec(), self.outputs().to_vec());
        // Whoever has the new model alone has the file's arrays alone too.
        let (owns_arrays, recipe) = (self.is_unshared_file(), self.0);
        let model = Self::declared(&name, inputs, outputs, move |inputs| around(&recipe.body, inputs));
        if owns_arrays { model.with_source(()) } else { model }
    }

    /// A model with the same inputs and variables and no outputs, which stops where a shape depends on an input's value.
    pub(crate) fn declarations(&self) -> Self {
        let recipe = self.0.clone();
        Self::new(self.name(), self.inputs().to_vec(), Vec::new(), move |inputs| {
            let outcome = attempt(|| (recipe.body)(inputs));
            outcome.err().filter(|error| error.kind() != ErrorKind::NeedsValues).into_iter().map(fail).collect()
        })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its inputs, in order.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.0.inputs
    }

    /// The outputs that it declares, in order. A loaded file declares all, and `graph!` none.
    pub fn outputs(&self) -> &[TensorSpec] {
        &self.0.outputs
    }

    /// The graph that it records for inputs of these types and shapes, in order.
    pub fn ir(&self, inputs: &[TensorInfo]) -> Result<Ir> {
        Ok(self.trace(&self.spread(inputs)?, Settings::default())?.into())
    }

    /// Inputs without names, each at its position among the model's.
    pub(crate) fn spread(&self, inputs: &[TensorInfo]) -> Result<Vec<Option<TensorInfo>>> {
        let mut infos = vec![None; self.inputs().len()];
        self.positions(inputs.len())?.zip(inputs).for_each(|(position, info)| infos[position] = Some(info.clone()));
        Ok(infos)
    }

    /// Records it in the graph that is being built, on inputs that are given by name. `graph!` spells this as a call.
    #[track_caller]
    pub fn call(&self, inputs: &[(&str, Tensor)]) -> Vec<Tensor> {
        let arrange = || {
            let mut tensors = vec![None; self.inputs().len()];
            for &(name, tensor) in inputs {
                let position = self.position(name)?;
                let tensor = tensor.typed(self.inputs()[position].data_type);
                ensure!(tensors[position].replace(tensor).is_none(), "input '{name}' is given twice");
            }
            self.check(&tensors.iter().map(|tensor| tensor.map(Tensor::info)).collect::<Vec<_>>())?;
            Ok(tensors)
        };
        let outputs = or_fail(arrange()).and_then(|tensors| contain(|| (self.0.body)(tensors)));
        super::set_shape_arithmetic(None);
        outputs.unwrap_or_default().concat()
    }

    #[doc(hidden)]
    pub fn output_name(&self, index: usize) -> String {
        self.outputs().get(index).map_or_else(|| format!("output_{index}"), |output| output.name.clone())
    }

    /// For each of its outputs, how many tensors that has in a graph whose outputs have these names.
    pub(crate) fn output_lengths(&self, mut names: &[Arc<str>]) -> impl Iterator<Item = usize> {
        let mut specs = self.outputs().iter();
        std::iter::from_fn(move || {
            let length = match specs.next().filter(|spec| spec.is_sequence || spec.is_optional) {
                Some(spec) => (0..).zip(names).take_while(|(at, name)| spec.element_index(name) == Some(*at)).count(),
                None => 1,
            };
            names.split_off(..length).map(<[_]>::len)
        })
    }

    /// The position among `inputs` of a graph's input, which may be an element of a sequence.
    pub(crate) fn position_among(&self, inputs: &[Option<TensorInfo>], name: &str) -> Result<usize> {
        let mut start = self.inputs().len();
        for (spec, list) in self.inputs().iter().zip(lists(self.inputs(), inputs)).filter(|it| it.0.is_sequence) {
            match spec.element_index(name) {
                Some(index) if index < list.len() => return Ok(start + index),
                _ => start += list.len() + 1,
            }
        }
        self.position(name)
    }

    /// The position of the input of this name.
    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        let names = || self.inputs().iter().map(|input| &input.name);
        let unknown = || Error::new(format!("{} has no input '{name}'{}", self.name(), near_miss(name, names())));
        names().position(|other| other == name).ok_or_else(unknown)
    }

    /// The positions that `count` inputs without names go to: all that are needed, and as many others as are left.
    pub(crate) fn positions(&self, count: usize) -> Result<impl Iterator<Item = usize>> {
        let needed = self.inputs().iter().filter(|input| !input.is_optional).count();
        if !(needed..=self.inputs().len()).contains(&count) {
            let list = self.inputs().iter().map(|it| format!("{}: {it}", it.name)).collect::<Vec<_>>().join(", ");
            let inputs = if needed == 1 { "input" } else { "inputs" };
            bail!("{} takes {needed} {inputs} ({list}), but was given {count}", self.name());
        }
        let mut spare = 0..count - needed;
        Ok((0..self.inputs().len()).filter(move |&at| !self.inputs()[at].is_optional || spare.next().is_some()))
    }

    fn check(&self, inputs: &[Option<TensorInfo>]) -> Result<()> {
        for ((spec, given), list) in self.inputs().iter().zip(inputs).zip(lists(self.inputs(), inputs)) {
            spec.check(given.as_ref())?;
            if let Some((index, given)) = list.iter().flatten().enumerate().find(|(_, given)| !spec.admits(given)) {
                bail!("input '{}' must be {spec}, but its element {index} is {given}", spec.name);
            }
        }
        Ok(())
    }

    /// The main graph for these inputs, with `None` for each that is left out.
    pub(crate) fn trace(&self, inputs: &[Option<TensorInfo>], settings: Settings) -> Result<Graph> {
        self.check(inputs)?;
        trace(settings, || self.record(inputs))
    }

    /// As much of that graph as comes before its first error, and the error.
    pub(crate) fn trace_until_error(
        &self,
        inputs: &[Option<TensorInfo>],
        settings: Settings,
    ) -> Result<(Graph, Result<()>)> {
        let mut outcome = Ok(());
        trace(settings, || outcome = attempt(|| self.record(inputs))).map(|graph| (graph, outcome))
    }

    fn record(&self, inputs: &[Option<TensorInfo>]) {
        let declare = |(spec, info): (&TensorSpec, &Option<TensorInfo>)| Some(input(&spec.name, info.clone()?));
        let mut tensors: Vec<_> = self.inputs().iter().zip(inputs).map(declare).collect();
        for (spec, list) in self.inputs().iter().zip(lists(self.inputs(), inputs)).filter(|it| it.0.is_sequence) {
            let element = |(index, info): (usize, &TensorInfo)| Some(input(&spec.element_name(index), info.clone()));
            tensors.extend(list.iter().flatten().enumerate().map(element).chain([None]));
        }
        for (position, tensors) in (self.0.body)(tensors).into_iter().enumerate() {
            for (index, tensor) in tensors.into_iter().enumerate() {
                let name = self.outputs().get(position).map(|spec| spec.element_name(index));
                output(&name.unwrap_or_else(|| self.output_name(position)), tensor);
            }
        }
    }
}

impl TryFrom<Ir> for Model {
    type Error = Error;

    /// A model that always gives the main graph, which must pass the verifier.
    fn try_from(ir: Ir) -> Result<Self> {
        ir.verify()?;
        Ok(Self::of(ir.main_graph().clone()))
    }
}

impl Model {
    pub(crate) fn of(graph: Graph) -> Self {
        let spec = |(port, info): (&Port, TensorInfo)| {
            let shape = info.shape().iter().copied().map(Dimension::Fixed).collect();
            TensorSpec::new(&port.name, Some(info.data_type()), Some(shape), false)
        };
        let inputs = graph.inputs.iter().zip(graph.port_infos(&graph.inputs)).map(spec).collect();
        let outputs = graph.output_ids().into_iter().map(String::from).collect();
        Self::new("the model", inputs, outputs, move |inputs| {
            replay(&graph, &inputs.into_iter().flatten().collect::<Vec<_>>(), &mut |_, _| None)
        })
    }
}

impl From<&Self> for Model {
    fn from(model: &Self) -> Self {
        model.clone()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name()).field("inputs", &self.inputs()).finish_non_exhaustive()
    }
}
