//! The contents of a session's remote buffers.

use rustc_hash::FxHashMap;

use crate::types::{RemoteBuffer, Result, TensorData, ensure};

/// The entries that have been written. The others are zeros.
#[derive(Clone, Default)]
pub(super) struct Remote(FxHashMap<String, (RemoteBuffer, FxHashMap<usize, TensorData>)>);

impl Remote {
    fn entries(&self, buffer: &RemoteBuffer) -> Result<Option<&FxHashMap<usize, TensorData>>> {
        let Some((first, entries)) = self.0.get(buffer.name()) else { return Ok(None) };
        let (name, count, info) = (first.name(), first.entries(), first.info());
        ensure!(first == buffer, "remote buffer '{name}' has {count} entries of {info} already");
        Ok(Some(entries))
    }

    pub fn read(&self, buffer: &RemoteBuffer, entry: usize) -> Result<TensorData> {
        let written = self.entries(buffer)?.and_then(|entries| entries.get(&entry));
        written.cloned().map_or_else(|| TensorData::zeros(buffer.info().clone()), Ok)
    }

    pub fn write(&mut self, buffer: &RemoteBuffer, entry: usize, data: TensorData) -> Result<()> {
        self.entries(buffer)?;
        let (_, entries) = self.0.entry(buffer.name().into()).or_insert_with(|| (buffer.clone(), FxHashMap::default()));
        entries.insert(entry, data);
        Ok(())
    }

    /// As `write`, into the entry's own bytes once it has some.
    pub fn write_bytes(&mut self, buffer: &RemoteBuffer, entry: usize, bytes: &[u8]) -> Result<()> {
        self.entries(buffer)?;
        match self.0.get_mut(buffer.name()).and_then(|(_, entries)| entries.get_mut(&entry)) {
            Some(data) => data.bytes_mut().map(|to| to.copy_from_slice(bytes)),
            None => self.write(buffer, entry, TensorData::from_bytes(buffer.info().clone(), bytes)?),
        }
    }
}
