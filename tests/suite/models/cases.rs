//! Checks of every case in a folder that is laid out as ONNX's own tests are. `.ci/onnx` generates one.

use std::path::Path;

use popart::prelude::*;
use popart::{DataType, ErrorKind, GradientCheck, Model, Result, TensorData, onnx};

use super::assert_close_or_nan;

/// A case's `input` or `output` tensors.
fn tensors(case: &Path, stem: &str) -> Result<Vec<TensorData>> {
    let files = (0..).map(|at| case.join(format!("test_data_set_0/{stem}_{at}.pb"))).take_while(|path| path.exists());
    files.map(|path| popart_core::onnx::read_tensor(&path)).collect()
}

/// `check` takes a case's folder, model and inputs, and says whether it applied. It must to `least_percent` of them.
fn check_each(least_percent: usize, check: impl Fn(&Path, Model, Vec<TensorData>) -> Result<bool>) -> Result<()> {
    let check = |case: &Path| check(case, onnx::load(case.join("model.onnx"))?, tensors(case, "input")?);
    let (mut cases, mut passed, mut faults) = (0, 0, Vec::new());
    for case in std::fs::read_dir(std::env::var("POPART_ONNX_CASES").expect("POPART_ONNX_CASES names a folder"))? {
        let case = case?.path();
        cases += 1;
        match check(&case) {
            Ok(applied) => passed += usize::from(applied),
            Err(error) => faults.push(format!("{}: {error}", case.display())),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(cases > 0 && 100 * passed >= least_percent * cases, "it applied to only {passed} of {cases} cases");
    println!("{passed} of {cases} cases agree");
    Ok(())
}

/// It applies to the cases that have a float input and a finite float output.
#[test]
#[ignore = "needs a folder of cases in POPART_ONNX_CASES"]
fn gradients_agree_with_finite_differences() -> Result<()> {
    check_each(70, |_, model, inputs| match GradientCheck::new(model).run(inputs) {
        Err(error)
            if ["no gradient to check", "no finite differences"].iter().any(|it| error.message().contains(it)) =>
        {
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    })
}

#[test]
#[ignore = "needs a folder of cases in POPART_ONNX_CASES"]
fn exports_give_the_reference_results() -> Result<()> {
    check_each(70, |case, model, inputs| check_export(case, "exported.onnx", model, &inputs))
}

/// Inside graph code, a file's ops are traced. It applies to the cases whose shapes don't depend on their inputs' values.
#[test]
#[ignore = "needs a folder of cases in POPART_ONNX_CASES"]
fn exports_of_graph_code_give_the_reference_results() -> Result<()> {
    check_each(70, |case, body, inputs| {
        let around = Model::new("around", body.inputs().to_vec(), Vec::new(), move |inputs| {
            body.call(&Vec::from_iter(
                body.inputs().iter().zip(inputs).filter_map(|(spec, it)| Some((&*spec.name, it?))),
            ))
        });
        check_export(case, "traced.onnx", around, &inputs)
    })
}

fn check_export(case: &Path, name: &str, model: Model, inputs: &[TensorData]) -> Result<bool> {
    let (mut session, path) = (InferenceSession::new(model, &Device::cpu())?, case.join(name));
    match session.export_onnx(&path, &Vec::from_iter(inputs.iter().map(|input| input.info().clone()))) {
        Err(error) if error.kind() == ErrorKind::NeedsValues => return Ok(false),
        outcome => outcome?,
    }
    let found: Vec<TensorData> = InferenceSession::new(onnx::load(&path)?, &Device::cpu())?.call(inputs)?;
    let expected = tensors(case, "output")?;
    assert_eq!(found.len(), expected.len(), "{}", case.display());
    for (index, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        // Even `f64` results depend on attributes and intermediate values that are `f32`.
        let tolerance = if expected.data_type() == DataType::F16 { 2e-3 } else { 1e-5 };
        assert_close_or_nan(&format!("{}, tensor {index}", case.display()), &[found], &[expected], tolerance)?;
    }
    Ok(true)
}
