//! A recipe for a graph, which is traced again for each new set of input shapes.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::{Settings, attempt, contain, fail, input, or_fail, output, replay, trace};
use crate::ir::{Graph, Ir, Port, Tensor};
use crate::types::{DataType, Error, ErrorKind, Result, TensorInfo, bail, ensure, near_miss};

/// A graph for any shapes that its inputs allow. `graph!`, [`Builder`](super::Builder) and ONNX files all give one.
#[derive(Clone)]
pub struct Model(Arc<Recipe<Body>>, Option<Arc<dyn Any + Send + Sync>>);

type Body = dyn Fn(Vec<Option<Tensor>>) -> Vec<Tensor> + Send + Sync;

struct Recipe<B: ?Sized> {
    name: String,
    inputs: Vec<TensorSpec>,
    outputs: Vec<String>,
    body: B,
}

/// An input or an output of a model, as it is declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its name.
    pub name: String,
    /// Its element type, unless that is open.
    pub data_type: Option<DataType>,
    /// Its dimensions, unless even their number is open.
    pub shape: Option<Vec<Dimension>>,
    /// Whether it can be left out.
    pub is_optional: bool,
    pub(crate) rest: Option<Rest>,
}

/// A shape of any rank: `[before, ..name, after]`. The name may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rest {
    pub before: Vec<Dimension>,
    pub name: String,
    pub after: Vec<Dimension>,
}

/// A dimension of a [`TensorSpec`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// This length.
    Fixed(usize),
    /// Whatever length the input has. The name, which may be empty, is for people.
    Open(String),
}

impl TensorSpec {
    #[doc(hidden)]
    pub fn new(name: &str, data_type: Option<DataType>, shape: Option<Vec<Dimension>>, is_optional: bool) -> Self {
        Self { name: name.into(), data_type, shape, is_optional, rest: None }
    }

    /// Its dimensions when it has this shape. Those of a `..lead` are `lead_0`, `lead_1` and so on.
    pub(crate) fn dimensions(&self, given: &[usize]) -> Vec<Dimension> {
        let Some(Rest { before, name, after }) = &self.rest else { return self.shape.clone().unwrap_or_default() };
        let middle = given.get(before.len()..given.len().saturating_sub(after.len())).unwrap_or_default();
        let dimension = |(at, &length)| match name.is_empty() {
            true => Dimension::Fixed(length),
            false => Dimension::Open(format!("{name}_{at}")),
        };
        [&before[..], &Vec::from_iter(middle.iter().enumerate().map(dimension)), after].concat()
    }

    /// Its type and shape, if nothing about them is open.
    pub fn info(&self) -> Option<TensorInfo> {
        let length =
            |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { Some(*length) } else { None };
        Some(TensorInfo::new(self.data_type?, self.shape.as_ref()?.iter().map(length).collect::<Option<Vec<_>>>()?))
    }

    pub(crate) fn check(&self, given: Option<&TensorInfo>) -> Result<()> {
        let Some(given) = given else {
            ensure!(self.is_optional, "input '{}' is missing", self.name);
            return Ok(());
        };
        let fits = |(dimension, length): (&Dimension, &usize)| !matches!(dimension, Dimension::Fixed(fixed) if fixed != length);
        let all_fit = |shape: &[_]| shape.len() == given.rank() && shape.iter().zip(given.shape()).all(fits);
        let has_shape = self.shape.as_deref().is_none_or(all_fit);
        let has_type = self.data_type.is_none_or(|data_type| data_type == given.data_type());
        ensure!(has_shape && has_type, "input '{}' must be {self}, but is {given}", self.name);
        Ok(())
    }
}

/// Its type, as `graph!` spells it.
impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dimension = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => length.to_string(),
            Dimension::Open(name) => if name.is_empty() { "_" } else { name }.into(),
        };
        let shape =
            self.shape.as_ref().map_or("..".into(), |shape| shape.iter().map(dimension).collect::<Vec<_>>().join(", "));
        write!(f, "{}[{shape}]", self.data_type.map_or("_", DataType::name))
    }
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
        outputs.unwrap_or_default()
    }

    #[doc(hidden)]
    pub fn output_name(&self, index: usize) -> String {
        self.0.outputs.get(index).cloned().unwrap_or_else(|| format!("output_{index}"))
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
        self.inputs().iter().zip(inputs).try_for_each(|(input, given)| input.check(given.as_ref()))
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
        let outputs = (self.0.body)(self.inputs().iter().zip(inputs).map(declare).collect());
        outputs.into_iter().enumerate().for_each(|(index, tensor)| output(&self.output_name(index), tensor));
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
