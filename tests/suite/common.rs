//! What several of the suite's modules need.

use std::fmt::Debug;

use popart::Device;

/// The CPU and the simulated IPU.
pub fn devices() -> [Device; 2] {
    [Device::cpu(), Device::ipu_model()]
}

/// Asserts that `result` is an error whose text has each of `fragments`, and gives that text.
#[track_caller]
pub fn assert_fails<T: Debug>(result: popart::Result<T>, fragments: &[&str]) -> String {
    let text = result.expect_err("it should fail").to_string();
    for fragment in fragments {
        assert!(text.contains(fragment), "{fragment:?} isn't in: {text}");
    }
    text
}
