//! An op on one set of inputs, and all the ways to run that.

use std::sync::Arc;

use super::{compare, rule};
use crate::devices::Device;
use crate::gradient_check::GradientCheck;
use crate::ir::{Graph, OpCall, Way};
use crate::lowering::NO_WAY;
use crate::onnx;
use crate::session::InferenceSession;
use crate::trace::{self, Model, Settings, TensorSpec, Values};
use crate::types::{Origin, Result, TensorData, TensorInfo, ensure};

/// An odd number shares work out unevenly.
const THREADS: usize = 3;

pub struct Case {
    call: OpCall,
    origin: Origin,
    /// Those that are present.
    inputs: Vec<TensorData>,
    values: Values,
    graph: Graph,
}

impl Case {
    /// Fails if the op's shape rule refuses the inputs.
    pub fn new(call: OpCall, origin: Origin, inputs: Vec<TensorData>) -> Result<Self> {
        let (model, infos) =
            (model(&call, &origin), Vec::from_iter(inputs.iter().map(|input| Some(input.info().clone()))));
        let named = model.inputs().iter().map(|spec| spec.name.as_str().into()).zip(inputs.iter().cloned());
        let values = Values { inputs: named.collect(), ..Values::default() };
        let settings =
            Settings { training: Some(false), values: Some(Arc::new(values.clone())), ..Settings::default() };
        Ok(Self { graph: model.trace(&infos, settings)?, call, origin, inputs, values })
    }

    /// How many elements its largest input or output has.
    pub fn elements(&self) -> usize {
        let outputs = self.outputs();
        self.inputs.iter().map(TensorData::info).chain(&outputs).map(TensorInfo::elements).max().unwrap_or(0)
    }

    fn outputs(&self) -> Vec<TensorInfo> {
        self.graph.port_infos(&self.graph.outputs)
    }

    /// Whether all of the op's ways fail.
    pub fn is_refused(&self) -> bool {
        self.ways().all(|way| self.run_as(way, &Device::cpu()).is_err())
    }

    /// The error lists all that is wrong.
    pub fn check(&self, tolerance: Option<f64>, checks_gradient: bool) -> Result<()> {
        let (schema, infos) = (self.call.schema, Vec::from_iter(self.inputs.iter().map(|it| it.info().clone())));
        ensure!(self.ways().next().is_some(), "{}: {NO_WAY}", schema.function);
        let devices = [("the CPU", Device::cpu().with_threads(1)), ("the IPU model", Device::ipu_model())];
        let allowed = tolerance.unwrap_or_else(|| compare::default_tolerance(infos.iter().chain(&self.outputs())));
        let mut report = Report { faults: Vec::new(), reference: None, tolerance: allowed };

        for (way, (name, device)) in self.ways().flat_map(|way| devices.iter().map(move |device| (way, device))) {
            let found = self.run_as(way, device);
            if let (Ok(on_one), false) = (&found, device.is_ipu_model()) {
                let on_several = self.run_as(way, &device.clone().with_threads(THREADS));
                let same = on_several.and_then(|found| compare::outputs(&found, on_one, 0.0));
                report.note(&format!("`{way:?}` on {THREADS} threads differs from itself on 1"), same);
            }
            report.compare(format!("`{way:?}` on {name}"), found);
        }
        report.note("its shape rule is wrong under `cargo check`", rule::check(&self.call, &infos, self.outputs()));
        // The rest would only repeat why nothing runs.
        if report.reference.is_some() {
            let exported = onnx::to_bytes(schema.name, &self.graph, &self.values);
            let loaded = exported.and_then(|bytes| self.run(onnx::from_bytes(&bytes)?, &devices[0].1));
            report.compare("the ONNX round trip".into(), loaded);
            for (name, device) in devices.iter().filter(|_| checks_gradient && self.has_gradient()) {
                let check = GradientCheck::new(model(&self.call, &self.origin)).device(device);
                let check = tolerance.into_iter().fold(check, GradientCheck::tolerance);
                report.note(&format!("its gradient on {name} is wrong"), check.run(&self.inputs[..]));
            }
        }
        let inputs = Vec::from_iter(infos.iter().map(TensorInfo::to_string)).join(", ");
        ensure!(
            report.faults.is_empty(),
            "{} fails its check on ({inputs}):{}",
            schema.function,
            report.faults.concat()
        );
        Ok(())
    }

    fn ways(&self) -> impl Iterator<Item = Way> {
        [Way::Expand, Way::Compute, Way::Grow].into_iter().filter(|&way| self.call.schema.has(way))
    }

    fn has_gradient(&self) -> bool {
        let takes_floats = self.inputs.iter().any(|input| input.data_type().is_float());
        let gives_floats = self.outputs().iter().any(|output| output.data_type().is_float());
        let schema = self.call.schema;
        takes_floats && gives_floats && !schema.no_grad && (schema.grad.is_some() || schema.has(Way::Expand))
    }

    fn run_as(&self, way: Way, device: &Device) -> Result<Vec<TensorData>> {
        self.run(model(&OpCall { way: Some(way), ..self.call.clone() }, &self.origin), device)
    }

    fn run(&self, model: Model, device: &Device) -> Result<Vec<TensorData>> {
        InferenceSession::new(model, device)?.call(&self.inputs[..])
    }
}

/// The op alone. Its inputs are named by their positions in the signature.
fn model(call: &OpCall, origin: &Origin) -> Model {
    let present = (0..call.present.len()).filter(|&position| call.present[position]);
    let inputs = present.map(|position| TensorSpec::new(&format!("input {position}"), None, None, false)).collect();
    let (name, call, origin) = (call.schema.function, call.clone(), origin.clone());
    Model::new(name, inputs, Vec::new(), move |inputs| {
        trace::with_origin(origin.clone(), || trace::call(call.clone(), &Vec::from_iter(inputs.into_iter().flatten())))
    })
}

struct Report {
    /// Each as a line.
    faults: Vec<String>,
    /// The first outputs that there were, and what gave them.
    reference: Option<(String, Vec<TensorData>)>,
    tolerance: f64,
}

impl Report {
    fn note(&mut self, fault: &str, outcome: Result<()>) {
        self.faults.extend(outcome.err().map(|error| format!("\n- {fault}: {error}")));
    }

    fn compare(&mut self, name: String, found: Result<Vec<TensorData>>) {
        match (found, &self.reference) {
            (Err(error), _) => self.note(&format!("{name} fails"), Err(error)),
            (Ok(found), None) => self.reference = Some((name, found)),
            (Ok(found), Some((reference, expected))) => {
                self.note(
                    &format!("{name} differs from {reference}"),
                    compare::outputs(&found, expected, self.tolerance),
                );
            }
        }
    }
}
