//! Replicas in one process. `tests/mpi.rs` has them in several.

mod collectives;
mod groups;
mod sessions;
mod training;

use popart::prelude::*;
use popart::{Model, Result};

fn options(replicas: usize) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.replicas = Replicas::new(replicas);
    options
}

fn inference(model: Model, replicas: usize, device: &Device) -> Result<InferenceSession> {
    InferenceSession::builder(model, device).options(options(replicas)).build()
}
