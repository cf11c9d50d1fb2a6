//! Switching popart's log on in a program that has no logger of its own.

use std::sync::OnceLock;

use log::LevelFilter;

use crate::types::{Error, Result};

/// Logs to standard error from this level up: `TRACE`, `DEBUG`, `INFO`, `WARN`, `ERR` or `OFF`, in either case. The
/// environment variable `POPART_LOG_LEVEL` does the same, unless this is called.
///
/// popart logs through the `log` facade, under `popart::session`, `popart::ir`, `popart::pattern`, `popart::transform`
/// and `popart::devicex`. If the program has a logger already, that one decides what is shown.
pub fn set_log_level(level: &str) -> Result<()> {
    // Otherwise the first session would undo this call. That session still reports a bad value.
    _ = follow_environment();
    set_level(level)
}

fn set_level(level: &str) -> Result<()> {
    static IS_OURS: OnceLock<bool> = OnceLock::new();
    let unknown = |error| {
        Error::other(error)
            .reworded(|_| format!("unknown log level '{level}': there are TRACE, DEBUG, INFO, WARN, ERR and OFF"))
    };
    let is_error = ["err", "critical"].iter().any(|name| name.eq_ignore_ascii_case(level));
    let filter = if is_error { LevelFilter::Error } else { level.parse().map_err(unknown)? };
    if *IS_OURS
        .get_or_init(|| env_logger::Builder::new().filter_module("popart", LevelFilter::Trace).try_init().is_ok())
    {
        log::set_max_level(filter);
    }
    Ok(())
}

/// Obeys `POPART_LOG_LEVEL`, the first time that it is called.
pub(super) fn follow_environment() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    let follow = || match std::env::var_os("POPART_LOG_LEVEL").filter(|level| !level.is_empty()) {
        Some(level) => set_level(&level.to_string_lossy()).map_err(|error| error.context("POPART_LOG_LEVEL")),
        None => Ok(()),
    };
    OUTCOME.get_or_init(follow).clone()
}
