//! What every stage speaks of: errors, origins, element types, shapes, data and files.

mod data;
mod element;
mod error;
pub mod file;
mod info;
mod lock;
pub(crate) mod memory;
mod origin;
mod remote;
mod stored;

pub use data::TensorData;
pub use element::{Bits, Element};
pub(crate) use element::{floats_within, with_element};
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{bail, catch_panic, ensure, near_miss, panic_message};
pub use info::{Dims, MAX_RANK, TensorInfo};
pub(crate) use lock::lock;
pub use origin::{Credit, Marks, Origin, Precision, Source};
pub use popart_kernels::DataType;
pub use remote::RemoteBuffer;
pub use stored::{Stored, Unpack};
