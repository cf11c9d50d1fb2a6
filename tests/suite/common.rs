//! What several of the suite's modules need.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use popart::{Device, ProgressLogger, SessionOptions};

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

/// Options that count a session's compiles, and a function that reads the count.
pub fn counting_compiles() -> (SessionOptions, impl Fn() -> usize) {
    let (mut options, count) = (SessionOptions::default(), Arc::new(AtomicUsize::new(0)));
    let counted = count.clone();
    let log = move |done, all| _ = counted.fetch_add(usize::from(done == all), Ordering::Relaxed);
    options.compilation_progress_logger = Some(ProgressLogger::new(log));
    (options, move || count.load(Ordering::Relaxed))
}
