//! Memory beside the device.

use std::sync::Arc;

use super::{Result, TensorInfo, ensure};

/// Numbered entries of one type and shape, which a session keeps off the device. They take no tile memory, and cost
/// transfer cycles to load and store. Each holds zeros at first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RemoteBuffer {
    name: Arc<str>,
    info: TensorInfo,
    entries: usize,
}

impl RemoteBuffer {
    /// Describes a buffer, which must have an entry. In a session, descriptions with one name mean one buffer.
    pub fn new(name: &str, info: TensorInfo, entries: usize) -> Result<Self> {
        info.check()?;
        ensure!(entries > 0, "remote buffer '{name}' needs at least one entry");
        Ok(Self { name: name.into(), info, entries })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type and shape of each entry.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// How many entries it has.
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// `offset`, if it numbers an entry.
    pub(crate) fn entry(&self, offset: i128) -> Result<usize> {
        let Self { name, entries, .. } = self;
        let is_entry = (0..*entries as i128).contains(&offset);
        ensure!(is_entry, "offset {offset} is out of range: remote buffer '{name}' has {entries} entries");
        Ok(offset as usize)
    }

    pub(crate) fn check(&self, given: &TensorInfo) -> Result<()> {
        let Self { name, info, .. } = self;
        ensure!(given == info, "{given} doesn't match remote buffer '{name}', whose entries are {info}");
        Ok(())
    }
}
