//! Finding ops by their identifiers.

use popart::prelude::*;
use popart::{Attributes, OperatorIdentifier, Result, register_op};

use super::{f32s, run};
use crate::common::assert_fails;

macro_rules! adding {
    ($($Op:ident: $name:literal, $version:literal;)*) => {$(
        /// Adds its version.
        #[custom_op(domain = "test.registry", name = $name, version = $version, signature = (x: f32[]) -> f32[])]
        struct $Op;

        impl Expand for $Op {
            fn expand(&self, x: Tensor) -> Tensor {
                x + $version
            }
        }
    )*};
}

adding! {
    Old: "Versioned", 2;
    New: "Versioned", 5;
}

const FIRST_TWIN: u32 = line!() + 1;
#[custom_op(domain = "test.registry", name = "Twin", signature = (x: f32[]) -> f32[], no_grad)]
struct OneTwin;

#[custom_op(domain = "test.registry", name = "Twin", signature = (x: f32[]) -> f32[], no_grad)]
struct OtherTwin;

fn found(domain: &str, name: &str, opset: u32) -> Result<f32> {
    let mut builder = Builder::new();
    let x = builder.input("x", f32s([]));
    let y = builder.custom_op(&OperatorIdentifier::new(domain, name, opset), [x], Attributes::new())?[0];
    builder.output("y", y);
    Ok(run::<Array0<f32>>(builder.finish()?, &arr0(0f32))?.into_scalar())
}

#[test]
fn the_highest_version_not_above_the_opset_is_taken() -> Result<()> {
    // Registering by hand what is registered already changes nothing.
    register_op::<New>();
    register_op::<New>();
    for (opset, version) in [(2, 2.), (4, 2.), (5, 5.), (u32::MAX, 5.)] {
        assert_eq!(found("test.registry", "Versioned", opset)?, version);
    }
    assert_fails(found("test.registry", "Versioned", 1), &["no version for opset 1", "its first is 2"]);
    assert_eq!(OperatorIdentifier::of::<Old>().to_string(), "test.registry.Versioned:2");
    Ok(())
}

#[test]
fn a_duplicate_cites_both_places() {
    let text = assert_fails(found("test.registry", "Twin", 1), &["test.registry.Twin:1 is registered twice"]);
    let cites = |line: u32| (line..line + 2).any(|line| text.contains(&format!("{}:{line}", file!())));
    assert!(cites(FIRST_TWIN) && cites(FIRST_TWIN + 3), "{text}");
}

#[test]
fn an_unknown_op_gets_a_hint() {
    assert_fails(found("test.registry", "Versoined", 2), &["did you mean 'test.registry.Versioned'"]);
    assert_fails(found("test.regsitry", "Versioned", 2), &["did you mean 'test.registry.Versioned'"]);
    assert_fails(
        found("com.elsewhere", "Absent", 1),
        &["com.elsewhere.Absent", "may not be linked", "use the_crate as _"],
    );
}
