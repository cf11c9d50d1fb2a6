//! The arrays that users' host code reads and writes.

use std::panic::Location;
use std::sync::LazyLock;

use ndarray::{ArrayViewD, ArrayViewMutD};
use popart_kernels::{Isa, ThreadPool};

use super::scratch::{Scratch, Space};
use super::threads::{Loops, Outcome, Threads, zeroed};
use crate::ir::Slot;
use crate::program::Operands;
use crate::types::{DataType, Element, Error, Result, TensorInfo, ensure};

/// What one thread zeroes at a time.
const ZEROED_BYTES: usize = 256 << 10;

/// An input of [`Compute::compute`](super::Compute::compute) or of a host function.
#[derive(Clone, Debug)]
pub struct Operand<'a> {
    info: &'a TensorInfo,
    bytes: &'a [u8],
    threads: Threads<'a>,
}

/// An output of [`Compute::compute`](super::Compute::compute) or of a host function. It starts as zeros.
#[derive(Debug)]
pub struct OperandMut<'a> {
    info: &'a TensorInfo,
    bytes: &'a mut [u8],
    threads: Threads<'a>,
    /// The zeros are written as late as can be, since a chunk that is zeroed just before it is filled stays in cache.
    is_zeroed: bool,
}

impl<'a> Operand<'a> {
    pub(super) fn new(info: &'a TensorInfo, bytes: &'a [u8], threads: Threads<'a>) -> Self {
        Self { info, bytes, threads }
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.info.data_type()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.info.shape()
    }

    /// The elements in row-major order, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        expect::<T>("an input", self.info).map(|()| T::from_bytes(self.bytes))
    }

    /// A view of the elements, if they are of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'a, T>> {
        Ok(ArrayViewD::from_shape(self.shape(), self.as_slice()?)?)
    }

    /// The session's threads, and the op's scratch memory.
    pub fn threads(&self) -> Threads<'a> {
        self.threads
    }

    pub(crate) fn bytes(&self) -> &'a [u8] {
        self.bytes
    }
}

impl<'a> OperandMut<'a> {
    pub(super) fn new(info: &'a TensorInfo, bytes: &'a mut [u8], threads: Threads<'a>) -> Self {
        Self { info, bytes, threads, is_zeroed: false }
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.info.data_type()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.info.shape()
    }

    /// The elements in row-major order, if they are of type `T`.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        expect::<T>("an output", self.info)?;
        self.zero();
        Ok(T::from_bytes_mut(self.bytes))
    }

    /// A view of the elements, if they are of type `T`.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        Ok(ArrayViewMutD::from_shape(ndarray::IxDyn(self.shape()), self.as_slice_mut()?)?)
    }

    /// Cuts the elements into chunks of `length`, such as rows, and calls `body(start, chunk)` on each, in parallel.
    /// `start` is the index of the chunk's first element. The last chunk may be shorter. See [`Threads`] for the rest.
    #[track_caller]
    pub fn for_each_chunk<T: Element, R: Outcome>(
        &mut self,
        length: usize,
        body: impl Fn(usize, &mut [T]) -> R + Sync,
    ) -> Result<()> {
        expect::<T>("an output", self.info)?;
        ensure!(length > 0 || self.bytes.is_empty(), "a chunk must have an element");
        let (threads, is_zeroed, bytes) = (self.threads, self.is_zeroed, length.max(1).saturating_mul(size_of::<T>()));
        threads.loop_at(Location::caller()).chunks(
            threads.pool,
            (self.bytes, bytes),
            (&mut [], 0),
            |start, part, _| {
                threads.vectorised(
                    #[inline(always)]
                    || {
                        for (index, chunk) in part.chunks_mut(bytes).enumerate() {
                            let chunk = if is_zeroed { T::from_bytes_mut(chunk) } else { zeroed(chunk) };
                            body(start / size_of::<T>() + index * length, chunk).into_result()?;
                        }
                        Ok(())
                    },
                )
            },
        )?;
        self.is_zeroed = true;
        Ok(())
    }

    /// The session's threads, and the op's scratch memory.
    pub fn threads(&self) -> Threads<'a> {
        self.threads
    }

    /// The bytes as the last task left them, for a kernel that writes all of them that will be read.
    pub(crate) fn unzeroed(&mut self) -> &mut [u8] {
        self.is_zeroed = true;
        self.bytes
    }

    fn zero(&mut self) {
        if !std::mem::replace(&mut self.is_zeroed, true) {
            self.threads.pool.chunks(self.bytes, ZEROED_BYTES, |_, chunk| chunk.fill(0));
        }
    }
}

impl Drop for OperandMut<'_> {
    fn drop(&mut self) {
        self.zero();
    }
}

fn expect<T: Element>(noun: &str, info: &TensorInfo) -> Result<()> {
    ensure!(info.data_type() == T::DATA_TYPE, "{noun} of {info} is asked for as {}", T::DATA_TYPE);
    Ok(())
}

/// What an operand that stands in for a missing one refers to.
fn nothing() -> (&'static TensorInfo, Threads<'static>) {
    static PARTS: LazyLock<(TensorInfo, ThreadPool, Loops, Space<'_>)> = LazyLock::new(|| {
        (TensorInfo::new(DataType::F32, [0]), ThreadPool::new(1, Isa::PORTABLE), Loops::default(), Space::default())
    });
    let (info, pool, loops, space) = &*PARTS;
    (info, Threads { pool, loops, scratch: Scratch::new(), space })
}

impl Slot for Operand<'_> {
    fn missing() -> Self {
        let (info, threads) = nothing();
        Self::new(info, &[], threads)
    }
}

impl Slot for OperandMut<'_> {
    fn missing() -> Self {
        let (info, threads) = nothing();
        Self::new(info, &mut [], threads)
    }
}

/// Calls a host function on a task's reads and writes, which have these types and shapes.
pub fn call_function<'i>(
    operands: Operands<'_, '_>,
    [inputs, outputs]: [impl Iterator<Item = &'i TensorInfo>; 2],
    pool: &ThreadPool,
    function: impl FnOnce(&[Operand<'_>], &mut [OperandMut<'_>]) -> Result<()>,
) -> Result<()> {
    let threads = Threads {
        pool,
        loops: &Loops::default(),
        scratch: Scratch::new(),
        space: &Space::new(&mut [], Scratch::new()),
    };
    let inputs = inputs.zip(operands.reads).map(|(info, bytes)| Operand::new(info, bytes, threads));
    let outputs = outputs.zip(operands.writes).map(|(info, bytes)| OperandMut::new(info, bytes, threads));
    function(&Vec::from_iter(inputs), &mut Vec::from_iter(outputs))
}

/// The error of [`with_type!`](crate::with_type).
pub fn unsupported_type(found: DataType, allowed: &[DataType]) -> Error {
    let allowed: Vec<_> = allowed.iter().map(|data_type| data_type.name()).collect();
    Error::new(format!("expected elements of {}, but found {found}", allowed.join(" or ")))
}

/// Runs generic code for an element type that is known only at run time.
///
/// `with_type!(x.data_type(), T in [f16, f32] => body)` evaluates `body`, which gives a `Result`, with `T` naming the
/// type. A type that isn't listed gives an error.
#[macro_export]
macro_rules! with_type {
    ($data_type:expr, $T:ident in [$($type:ty),+ $(,)?] => $body:expr) => {
        match $data_type {
            $(<$type as $crate::types::Element>::DATA_TYPE => {
                type $T = $type;
                $body
            })+
            found => ::core::result::Result::Err($crate::host::unsupported_type(
                found,
                &[$(<$type as $crate::types::Element>::DATA_TYPE),+],
            )),
        }
    };
}
