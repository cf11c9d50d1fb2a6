//! A weight at rest, which a lossless packing may stand in for so that the two aren't both kept.

use std::sync::Arc;

use super::{Result, TensorData, TensorInfo};

/// Restores a tensor's bytes from their packing.
pub type Unpack = Arc<dyn Fn(&[u8], &mut [u8]) + Send + Sync>;

/// A tensor's value, as it is or packed. Clones share their bytes.
#[derive(Clone)]
pub enum Stored {
    /// As it is.
    Plain(TensorData),
    /// Its own type and shape, its own version, its packing, and the way back.
    Packed(TensorInfo, u64, TensorData, Unpack),
    /// Its type and shape, its version, and what makes it each time that it is wanted.
    Computed(TensorInfo, u64, Arc<dyn Fn() -> Result<TensorData> + Send + Sync>),
}

impl Stored {
    /// A value that takes no room, since `make` always gives it.
    pub fn computed(info: TensorInfo, make: impl Fn() -> Result<TensorData> + Send + Sync + 'static) -> Self {
        Self::Computed(info, TensorData::new_version(), Arc::new(make))
    }

    /// The value's type and shape.
    pub fn info(&self) -> &TensorInfo {
        match self {
            Self::Plain(data) => data.info(),
            Self::Packed(info, ..) | Self::Computed(info, ..) => info,
        }
    }

    /// The value, unpacked if need be.
    pub fn get(&self) -> Result<TensorData> {
        match self {
            Self::Plain(data) => Ok(data.clone()),
            Self::Packed(info, version, packed, unpack) => {
                let mut data = TensorData::zeros(info.clone())?;
                unpack(packed.bytes(), data.bytes_mut()?);
                Ok(data.with_version(*version))
            }
            Self::Computed(_, version, make) => Ok(make()?.with_version(*version)),
        }
    }

    /// The value, which stays unpacked from now on.
    pub fn plain(&mut self) -> Result<&mut TensorData> {
        match self {
            Self::Plain(data) => Ok(data),
            Self::Packed(..) | Self::Computed(..) => {
                *self = Self::Plain(self.get()?);
                self.plain()
            }
        }
    }

    /// A number that changes with the value, and not with its form. No other value has had it.
    pub fn version(&self) -> u64 {
        match self {
            Self::Plain(data) => data.version(),
            Self::Packed(_, version, ..) | Self::Computed(_, version, _) => *version,
        }
    }
}

impl From<TensorData> for Stored {
    fn from(data: TensorData) -> Self {
        Self::Plain(data)
    }
}
