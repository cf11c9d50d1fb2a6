//! Generated graphs against a naive reference.

mod graph;
mod layers;
mod moves;
mod reference;
mod step;
mod steps;

use std::panic::{AssertUnwindSafe, catch_unwind};

use popart::{DataType, GradientCheck, Tensor, TensorData};

use super::{Setting, assert_no_faults, epsilon, is_near, model, seeds, settings, typed, values};
use graph::{Generated, Kind};
use reference::Array;

/// Lists what `fault` finds in each graph of a kind, or how it panics.
fn faults(kind: Kind, quick: u64, fault: impl Fn(&Generated) -> Result<(), String>) -> Vec<String> {
    let tried = seeds(quick).filter_map(|number| {
        let graph = Generated::new(kind, number);
        let outcome = catch_unwind(AssertUnwindSafe(|| fault(&graph))).unwrap_or_else(|_| Err("it panicked".into()));
        Some(format!("graph {number}: {}\n{graph}", outcome.err()?))
    });
    tried.take(10).collect()
}

/// What a tensor should hold, and what it would if rounding errors went other ways.
struct Expected {
    values: Array,
    others: Vec<Array>,
}

impl Expected {
    /// An element that rounding can turn into anything, as by tipping a comparison, may be anything.
    fn check(&self, found: &TensorData) -> Result<(), String> {
        if found.shape() != self.values.shape() {
            return Err(format!("has shape {:?}, not {:?}", found.shape(), self.values.shape()));
        }
        let (epsilon, least) =
            (epsilon(found.data_type()), if found.data_type() == DataType::F16 { 2e-7 } else { 1e-36 });
        let mut others: Vec<_> = self.others.iter().map(|other| other.iter()).collect();
        for (index, (&found, &expected)) in values(found).iter().zip(&self.values).enumerate() {
            let others = others.iter_mut().map(|other| *other.next().unwrap());
            let spread: f64 =
                others.filter(|&other| !is_near(other, expected, 0.0)).map(|other| (other - expected).abs()).sum();
            if spread.is_finite() && !is_near(found, expected, 8.0 * (spread + epsilon * expected.abs()) + least) {
                return Err(format!("has {found} as element {index}, not {expected}"));
            }
        }
        Ok(())
    }
}

/// Runs a graph on one set of inputs, on another, and on the first again, with these tensors as its outputs.
fn compare(graph: &Generated, setting: &Setting, outputs: &[usize], expected: &[Expected]) -> Result<(), String> {
    let inputs = graph.inputs();
    let junk: Vec<_> = inputs.iter().map(|it| typed(&values(it).mapv(|_| f64::NAN), it.data_type())).collect();
    let run = || {
        let record = |inputs: &[Tensor]| {
            let tensors = graph.record(inputs);
            outputs.iter().map(|&output| tensors[output]).collect()
        };
        let mut session = setting.session(model(&inputs, record)?)?;
        [&inputs, &junk, &inputs]
            .into_iter()
            .map(|inputs| session.call(inputs))
            .collect::<popart::Result<Vec<Vec<TensorData>>>>()
    };
    let place = format!("on the {}, with outputs {outputs:?}", setting.name);
    let runs = run().map_err(|error| format!("{place}: {error}"))?;
    for (&output, found) in outputs.iter().zip(&runs[0]) {
        expected[output].check(found).map_err(|fault| format!("{place}, t{output} {fault}"))?;
    }
    if runs[0] == runs[2] { Ok(()) } else { Err(format!("{place}, a later run gives other bits")) }
}

#[test]
fn values_match_a_naive_reference() {
    let settings = settings();
    assert_no_faults(faults(Kind::Values, 120, |graph| {
        let mut others: Vec<_> = (0..6).map(|trial| graph.evaluate(Some(trial)).into_iter()).collect();
        let expect = |values| Expected { values, others: others.iter_mut().flat_map(Iterator::next).collect() };
        let expected: Vec<_> = graph.evaluate(None).into_iter().map(expect).collect();
        settings.iter().try_for_each(|setting| compare(graph, setting, &graph.results(), &expected))?;
        // That blocks fusion and the sharing of buffers.
        let everything = Vec::from_iter(0..expected.len());
        settings[..2].iter().try_for_each(|setting| compare(graph, setting, &everything, &expected))
    }));
}

#[test]
fn gradients_match_finite_differences() {
    let devices = crate::common::devices();
    assert_no_faults(faults(Kind::Gradients, 60, |graph| {
        let results = |inputs: Vec<Tensor>| {
            let tensors = graph.record(&inputs);
            graph.results().into_iter().map(|result| tensors[result]).collect::<Vec<_>>()
        };
        let check = |device| GradientCheck::from_fn(results).device(device).run(graph.inputs());
        devices.iter().try_for_each(check).map_err(|error| error.to_string())
    }));
}
