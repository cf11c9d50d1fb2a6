//! What the kernels' tests share.

mod guarded;

use crate::{DataType, Isa, ThreadPool};
use guarded::Guarded;

/// Bytes beside a page that can't be touched, so that a kernel that strays from them is killed.
///
/// Most end at the page, and the others start at it. They are aligned as their length is, up to a page.
pub struct Aligned(Guarded);

impl Aligned {
    /// Bytes that read as NaN, so that a kernel that relies on their contents is found out.
    pub fn dirty(length: usize) -> Self {
        let mut bytes = Self(Guarded::new(length));
        bytes.fill(0xff);
        bytes
    }

    pub fn of(data_type: DataType, values: &[f64]) -> Self {
        let mut bytes = Self::dirty(values.len() * data_type.size());
        for (element, &value) in bytes.chunks_mut(data_type.size()).zip(values) {
            match data_type {
                DataType::F16 => element.copy_from_slice(&half::f16::from_f64(value).to_le_bytes()),
                DataType::BF16 => element.copy_from_slice(&half::bf16::from_f64(value).to_le_bytes()),
                DataType::F32 => element.copy_from_slice(&(value as f32).to_le_bytes()),
                DataType::F64 => element.copy_from_slice(&value.to_le_bytes()),
                _ => element.copy_from_slice(&(value as i64).to_le_bytes()[..data_type.size()]),
            }
        }
        bytes
    }

    pub fn values(&self, data_type: DataType) -> Vec<f64> {
        let data_type = if data_type == DataType::Bool { DataType::U8 } else { data_type };
        crate::number::with_number!(data_type, T => {
            #[allow(clippy::unnecessary_cast, reason = "one of the types is f64")]
            crate::scratch::elements::<T>(self).iter().map(|&x| crate::number::Number::widen(x) as f64).collect()
        })
    }

    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(self)
    }
}

impl std::ops::Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these bytes are owned and initialised.
        unsafe { self.0.bytes.as_ref() }
    }
}

impl std::ops::DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are owned and initialised.
        unsafe { self.0.bytes.as_mut() }
    }
}

/// Small whole numbers. Their sums of products are exact in any order, so results can be compared bit for bit.
pub fn whole(rng: &mut fastrand::Rng, count: usize) -> Vec<f64> {
    (0..count).map(|_| f64::from(rng.i8(-4..=4))).collect()
}

/// Numbers between -1 and 1 that use all the bits of an `f32`.
pub fn fractions(rng: &mut fastrand::Rng, count: usize) -> Vec<f64> {
    (0..count).map(|_| f64::from(rng.f32() * 2.0 - 1.0)).collect()
}

/// A pool of one thread and a pool of three for each instruction set.
pub fn pools() -> Vec<ThreadPool> {
    Isa::available().flat_map(|isa| [ThreadPool::new(1, isa), ThreadPool::new(3, isa)]).collect()
}
