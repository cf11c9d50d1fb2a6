//! Telling an initialiser the fans of its weight.
//!
//! They follow from the weight's uses, which come after its declaration. So the first value that needs them traces the model once
//! more. A session whose weights are loaded, or made already, never does.

use std::sync::{Arc, LazyLock};

use rustc_hash::FxHashMap;

use crate::ir::Variable;
use crate::passes::fans;
use crate::trace::{self, Evaluation, Expansion, Guess, LayerKernels, Model, Settings, Values, with_evaluator};
use crate::types::TensorInfo;

/// The same settings, under which a trace of `model` for these inputs gives its initialisers a way to find their fans.
pub fn apply(model: &Model, inputs: &[Option<TensorInfo>], settings: Settings) -> Settings {
    // A declaration outlives the trace, so it must keep none of the session's arrays.
    let replicas = settings.values.as_ref().map_or(0, |values| values.replicas);
    let (model, inputs, training) = (model.clone(), inputs.to_vec(), settings.training);
    let found = Arc::new(LazyLock::new(move || survey(&model, &inputs, training, replicas)));
    let next = settings.substitute.clone();
    let substitute = move |variable: &Variable, name: &str| {
        if !variable.init.lacks_fans() || variable.info.rank() < 2 {
            return next.as_ref().map_or(Ok(None), |next| next(variable, name));
        }
        let (found, Variable { name: whole_name, kind, info, init, origin }) = (found.clone(), variable.clone());
        let init = init.finding_fans(move || {
            let fans = found.get(&whole_name).copied();
            if fans.is_none() {
                log::warn!(target: "popart::session", "no product shows the fans of '{whole_name}': `.fans(…)` can say them");
            }
            fans
        });
        Ok(Some(trace::with_origin(origin, || trace::variable(kind, name, info, init))))
    };
    Settings { substitute: Some(Arc::new(substitute)), ..settings }
}

fn survey(
    model: &Model,
    inputs: &[Option<TensorInfo>],
    training: Option<bool>,
    replicas: usize,
) -> FxHashMap<Arc<str>, [usize; 2]> {
    let settings = Settings {
        training,
        values: Some(Arc::new(Values { replicas, ..Values::default() })),
        expansion: Expansion::All,
        layer_kernels: LayerKernels { attention: true, recurrence: true },
        evaluation: Evaluation::Staged,
        omits_names: true,
        ..Settings::default()
    };
    // An error is either that of a value which was made up, or one that the real trace reports.
    let traced = with_evaluator(&mut Guess::default(), || model.trace_until_error(inputs, settings));
    traced.map(|(graph, _)| fans(&graph)).unwrap_or_default()
}
