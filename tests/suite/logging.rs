//! `set_log_level` and `POPART_LOG_LEVEL`. A process has one logger, so each trial is a process of its own.

use std::env;
use std::process::Command;

use popart::prelude::*;
use popart::{Builder, DataType, Result, TensorInfo, ops, set_log_level};

use crate::common::assert_fails;

/// The levels that `compiles_a_model` sets, with a compilation after each.
const CALLS_VARIABLE: &str = "POPART_TEST_LOG_CALLS";

/// Something that is logged at `INFO`, at `DEBUG` and at `TRACE`.
const MESSAGES: [&str; 3] = ["popart::session] compiling", "popart::devicex]", "tanh"];

#[test]
#[ignore = "the other tests here run it"]
fn compiles_a_model() -> Result<()> {
    for level in env::var(CALLS_VARIABLE).unwrap_or_default().split(',') {
        if !level.is_empty() {
            set_log_level(level)?;
        }
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, [0; 0]));
        builder.output("y", ops::tanh(x));
        InferenceSession::new(builder.finish()?, &Device::cpu())?.call::<f32>(0f32)?;
    }
    Ok(())
}

/// Whether `compiles_a_model` succeeded, and its standard error.
fn logged(variable: &str, calls: &str) -> Result<(bool, String)> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", "logging::compiles_a_model", "--ignored", "--nocapture"]);
    let output = command.env("POPART_LOG_LEVEL", variable).env(CALLS_VARIABLE, calls).output()?;
    Ok((output.status.success(), String::from_utf8_lossy(&output.stderr).into()))
}

#[test]
fn a_level_shows_its_own_messages_and_those_above_it() -> Result<()> {
    let levels =
        [("", 0), ("OFF", 0), ("ERR", 0), ("critical", 0), ("WARN", 0), ("info", 1), ("Debug", 2), ("TRACE", 3)];
    for (level, shown) in levels {
        for (variable, calls) in [(level, ""), ("", level)] {
            let (passed, log) = logged(variable, calls)?;
            let found = MESSAGES.map(|message| log.contains(message));
            assert!(passed && found == [0, 1, 2].map(|at| at < shown), "{variable:?}, {calls:?}: {log}");
            assert_eq!(log.is_empty(), shown == 0, "{variable:?}, {calls:?}: {log}");
        }
    }
    Ok(())
}

#[test]
fn a_call_overrides_the_variable_and_earlier_calls() -> Result<()> {
    for (variable, calls, shown) in
        [("", "INFO,OFF,INFO", 2), ("INFO", ",OFF,", 1), ("INFO", "OFF", 0), ("OFF", "INFO", 1)]
    {
        let (passed, log) = logged(variable, calls)?;
        assert!(passed && log.matches(MESSAGES[0]).count() == shown, "{variable:?}, {calls:?}: {log}");
    }
    Ok(())
}

#[test]
fn an_unknown_level_is_an_error() -> Result<()> {
    assert_fails(set_log_level("LOUD"), &["unknown log level 'LOUD'", "TRACE, DEBUG, INFO, WARN, ERR and OFF"]);
    let (passed, said) = logged("LOUD", "")?;
    assert!(!passed && said.contains("POPART_LOG_LEVEL") && said.contains("unknown log level 'LOUD'"), "{said}");
    Ok(())
}
