//! Checks of every case in a folder that is laid out as ONNX's own tests are. `.ci/onnx` generates one.

use std::path::Path;

use popart::prelude::*;
use popart::{ErrorKind, GradientCheck, Model, Result, TensorData, onnx};

use super::assert_close_or_nan;

/// `check` takes a case's folder, model and inputs, and says whether it applied.
fn check_each(check: impl Fn(&Path, Model, Vec<TensorData>) -> Result<bool>) -> Result<()> {
    let check = |case: &Path| {
        let files =
            (0..).map(|at| case.join(format!("test_data_set_0/input_{at}.pb"))).take_while(|path| path.exists());
        let inputs = files.map(|path| popart_core::onnx::read_tensor(&path)).collect::<Result<_>>()?;
        check(case, onnx::load(case.join("model.onnx"))?, inputs)
    };
    let (mut passed, mut faults) = (0, Vec::new());
    for case in std::fs::read_dir(std::env::var("POPART_ONNX_CASES").expect("POPART_ONNX_CASES names a folder"))? {
        let case = case?.path();
        match check(&case) {
            Ok(applied) => passed += usize::from(applied),
            Err(error) => faults.push(format!("{}: {error}", case.display())),
        }
    }
    println!("{passed} cases agree");
    assert!(passed > 0 && faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// It applies to the cases that have a float input and a finite float output.
#[test]
#[ignore = "needs a folder of cases in POPART_ONNX_CASES"]
fn gradients_agree_with_finite_differences() -> Result<()> {
    check_each(|_, model, inputs| match GradientCheck::new(model).run(inputs) {
        Err(error)
            if ["no gradient to check", "no finite differences"].iter().any(|it| error.message().contains(it)) =>
        {
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    })
}

/// It applies to the cases whose shapes don't depend on the values of their inputs.
#[test]
#[ignore = "needs a folder of cases in POPART_ONNX_CASES"]
fn exports_give_the_same_results() -> Result<()> {
    check_each(|case, model, inputs| {
        let (mut session, path) = (InferenceSession::new(model, &Device::cpu())?, case.join("exported.onnx"));
        match session.export_onnx(&path, &Vec::from_iter(inputs.iter().map(|input| input.info().clone()))) {
            Err(error) if error.kind() == ErrorKind::NeedsValues => return Ok(false),
            outcome => outcome?,
        }
        let found: Vec<TensorData> = InferenceSession::new(onnx::load(&path)?, &Device::cpu())?.call(&inputs[..])?;
        let expected: Vec<TensorData> = session.call(inputs)?;
        assert_close_or_nan(&case.display().to_string(), &found, &expected, 1e-2).map(|()| true)
    })
}
