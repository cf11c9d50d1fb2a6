//! Declaring a weight as its codes and scales, where its initialiser or the session's option asks for that.
//!
//! The axis of the blocks follows from a weight's uses. Those come after its declaration, and stages may have run by then. So the
//! first such declaration traces the model once more, in floats, and what is decided then holds for all the session's programs.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::Setup;
use crate::ir::{Init, Quantization, QuantizedWeight, Tensor, Variable, VariableKind, Way};
use crate::ops::quantized_weight::dequantize;
use crate::passes::{Uses, weight_uses};
use crate::trace::{self, Evaluation, Expansion, Guess, LayerKernels, Model, Settings, with_evaluator};
use crate::types::{DataType, Result, Stored, TensorInfo, ensure, lock};

/// Says of a weight whether the session trains it.
pub type Trains = dyn Fn(&Variable) -> bool + Send + Sync;

/// A weight's shape may follow the inputs, and those that are made up to find the weights mustn't decide for the real ones.
type Key = (Arc<str>, TensorInfo);

/// Decides which of a model's weights are quantised, and along which axes.
pub struct Quantizer {
    option: Option<Quantization>,
    trains: Box<Trains>,
    /// Whether the model is a file that only the session has, whose floats can go.
    owns_floats: bool,
    uses: Mutex<FxHashMap<Key, Uses>>,
    /// The first values of the parts, which are made once.
    parts: Mutex<FxHashMap<Key, [Init; 2]>>,
}

impl Quantizer {
    pub fn new(setup: &Setup, trains: Box<Trains>) -> Result<Self> {
        let (option, owns_floats) = (setup.options.quantization, setup.model.is_unshared_file());
        option.iter().try_for_each(Quantization::check)?;
        Ok(Self { option, trains, owns_floats, uses: Mutex::default(), parts: Mutex::default() })
    }

    /// The same settings, under which a trace of `model` for these inputs quantises its weights.
    pub fn apply(self: &Arc<Self>, model: &Model, inputs: &[Option<TensorInfo>], settings: Settings) -> Settings {
        let (this, model, inputs, floats) = (self.clone(), model.clone(), inputs.to_vec(), settings.clone());
        let substitute = move |variable: &Variable, name: &str| {
            let weight = this.layout(variable, || this.survey(&model, &inputs, floats.clone()))?;
            weight.map(|weight| this.declare(variable, name, weight)).transpose()
        };
        Settings { substitute: Some(Arc::new(substitute)), ..settings }
    }

    /// How a variable is held, unless that is as it is declared.
    fn layout(&self, variable: &Variable, survey: impl FnOnce() -> Result<()>) -> Result<Option<QuantizedWeight>> {
        let Variable { name, info, init, .. } = variable;
        let Some(quantization) = init.quantization.or(self.option.filter(|_| self.is_candidate(variable))) else {
            return Ok(None);
        };
        let is_asked = init.quantization.is_some();
        if is_asked {
            check_declaration(variable, quantization)?;
        }
        let key = (name.clone(), info.clone());
        if !lock(&self.uses).contains_key(&key) {
            survey()?;
        }
        let uses = *lock(&self.uses).entry(key).or_default();
        if !is_asked {
            return Ok(uses.layout(name, info, quantization));
        }
        ensure!(!uses.is_assigned, "'{name}' is quantised, and so can't be assigned");
        Ok(Some(QuantizedWeight { name: name.clone(), info: info.clone(), axis: uses.axis.unwrap_or(1), quantization }))
    }

    /// Whether the option is meant for a variable. A mask or a table of positions has to be exact.
    fn is_candidate(&self, variable @ Variable { kind, info, init, .. }: &Variable) -> bool {
        let is_learnt = *kind == VariableKind::Weight && !init.is_frozen;
        is_learnt
            && init.home.is_none()
            && init.grouping.is_none()
            && Quantization::suits(info)
            && !(self.trains)(variable)
    }

    /// Notes the uses of each weight that is new.
    fn survey(&self, model: &Model, inputs: &[Option<TensorInfo>], settings: Settings) -> Result<()> {
        let settings = Settings {
            expansion: Expansion::Preferring(Way::ON_HOST),
            layer_kernels: LayerKernels { attention: true, recurrence: true },
            evaluation: Evaluation::Staged,
            omits_names: true,
            ..settings
        };
        let mut guess = Guess::default();
        let (graph, outcome) = with_evaluator(&mut guess, || model.trace_until_error(inputs, settings))?;
        // The error may only be that of a value which was made up.
        outcome.or_else(|error| if guess.is_used { Ok(()) } else { Err(error) })?;
        let (found, mut uses) = (weight_uses(&graph), lock(&self.uses));
        for (it, _) in graph.variables() {
            uses.entry((it.name.clone(), it.info.clone())).or_insert(found.get(&*it.name).copied().unwrap_or_default());
        }
        Ok(())
    }

    /// Records a weight's parts under its `name` within the enclosing `as "…"`s, and gives its floats.
    fn declare(&self, variable: &Variable, name: &str, weight: QuantizedWeight) -> Result<Tensor> {
        let (inits, suffixes, infos) = (self.first_values(variable, &weight)?, weight.suffixes(), weight.infos());
        let Quantization { bits, allows_int8, .. } = weight.quantization;
        Ok(trace::with_origin(variable.origin.clone(), || {
            let [codes, scales] = [0, 1].map(|part| {
                trace::variable(
                    VariableKind::Buffer,
                    &format!("{name}{}", suffixes[part]),
                    infos[part].clone(),
                    inits[part].clone(),
                )
            });
            let floats = dequantize(codes, scales, weight.axis, weight.depth(), bits, allows_int8);
            trace::offer_name(floats, name);
            floats
        }))
    }

    fn first_values(&self, variable: &Variable, weight: &QuantizedWeight) -> Result<[Init; 2]> {
        let (key, mut parts) = ((weight.name.clone(), weight.info.clone()), lock(&self.parts));
        if let Some(known) = parts.get(&key) {
            return Ok(known.clone());
        }
        let weight = Arc::new(weight.clone());
        let inits = variable.initial_parts(&weight)?;
        if self.owns_floats {
            let [codes, scales] = inits.clone();
            let part = |init: &Init| init.data().expect("an array's parts are arrays").get();
            let rounded = move || weight.dequantize(&[part(&codes)?, part(&scales)?]);
            variable.init.give_up_array(Stored::computed(variable.info.clone(), rounded));
        }
        Ok(parts.entry(key).or_insert(inits).clone())
    }
}

fn check_declaration(Variable { name, kind, info, init, .. }: &Variable, quantization: Quantization) -> Result<()> {
    let is_matrix = info.data_type() == DataType::F32 && info.rank() == 2;
    ensure!(is_matrix, "'{name}' is {info}, but only a matrix of f32 can be quantised");
    ensure!(
        matches!(kind, VariableKind::Weight | VariableKind::Buffer),
        "'{name}' is a {kind}, which can't be quantised"
    );
    ensure!(init.home.is_none(), "'{name}' lives in a remote buffer, and so can't be quantised");
    quantization.check()
}
