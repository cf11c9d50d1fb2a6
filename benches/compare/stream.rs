//! One session serving requests that each have a file.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use popart::{InferenceSession, Result, TensorData, WeightFile};

pub struct Stream {
    session: InferenceSession,
    folder: PathBuf,
    served: usize,
    /// The rest of the last result, which fills the inputs that a request leaves out.
    cache: Vec<TensorData>,
}

impl Stream {
    pub fn new(session: InferenceSession, folder: PathBuf) -> Self {
        Self { session, folder, served: 0, cache: Vec::new() }
    }

    /// The next request's first result, and the time that it took once it had been read.
    pub fn serve(&mut self) -> Result<(TensorData, Duration)> {
        let mut inputs = read_inputs(&self.folder.join(format!("{}.safetensors", self.served)))?;
        self.served += 1;
        let start = Instant::now();
        inputs.extend(self.cache.drain(..).take(self.session.model().inputs().len() - inputs.len()));
        self.cache = self.session.call(inputs)?;
        Ok((self.cache.remove(0), start.elapsed()))
    }

    pub fn mean_ms(&mut self, requests: usize) -> Result<f64> {
        let total: Duration = (0..requests).map(|_| Ok(self.serve()?.1)).sum::<Result<_>>()?;
        Ok(total.as_secs_f64() * 1e3 / requests as f64)
    }
}

pub fn read_inputs(path: &Path) -> Result<Vec<TensorData>> {
    Ok(WeightFile::new(path).read()?.into_iter().map(|(_, input)| input).collect())
}
