//! A tensor's value on the host.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ndarray::{Array, ArrayBase, ArrayViewD, Data, Dimension};
use popart_kernels::memory::Bytes;

use super::memory::{check_room, no_room};
use super::{DataType, Element, Result, TensorInfo, bail, ensure, with_element};

/// An array of any element type, in row-major order. Clones share their bytes until one is changed.
#[derive(Clone)]
pub struct TensorData {
    info: TensorInfo,
    shared: Arc<Shared>,
}

struct Shared {
    bytes: Bytes,
    version: OnceLock<u64>,
}

impl TensorData {
    /// A tensor whose bytes are all zero, or an error if there is no room for it.
    pub fn zeros(info: TensorInfo) -> Result<Self> {
        Self::allocated(info, Bytes::zeroed)
    }

    /// As [`zeros`](Self::zeros), but its bytes are anything at all, and must all be written before any is read.
    pub(crate) fn uncleared(info: TensorInfo) -> Result<Self> {
        Self::allocated(info, Bytes::uncleared)
    }

    fn allocated(info: TensorInfo, allocate: fn(usize) -> Option<Bytes>) -> Result<Self> {
        info.check()?;
        check_room(info.bytes(), &info)?;
        let bytes = allocate(info.bytes()).ok_or_else(|| no_room(&info, info.bytes()))?;
        Ok(Self::holding(info, bytes))
    }

    /// As [`zeros`](Self::zeros), for a tensor of which little may be written. Only that takes memory, in it or in a copy.
    pub(crate) fn sparse(info: TensorInfo) -> Result<Self> {
        let bytes = Bytes::sparse(info.bytes()).ok_or_else(|| no_room(&info, info.bytes()))?;
        Ok(Self::holding(info, bytes))
    }

    /// A copy that is [`sparse`](Self::sparse).
    pub(crate) fn to_sparse(&self) -> Result<Self> {
        let bytes = self.shared.bytes.to_sparse().ok_or_else(|| no_room(&self.info, self.info.bytes()))?;
        Ok(Self::holding(self.info.clone(), bytes))
    }

    fn holding(info: TensorInfo, bytes: Bytes) -> Self {
        Self { info, shared: Arc::new(Shared { bytes, version: OnceLock::new() }) }
    }

    /// A copy of elements that are given as bytes in the host's order, aligned or not.
    pub fn from_bytes(info: TensorInfo, bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() == info.bytes(), "{info} takes {} bytes, but there are {}", info.bytes(), bytes.len());
        let mut data = Self::uncleared(info)?;
        data.bytes_mut()?.copy_from_slice(bytes);
        if data.data_type() == DataType::Bool {
            data.bytes_mut()?.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        Ok(data)
    }

    /// A copy of `elements`, which must fill `shape`.
    pub fn from_slice<T: Element>(shape: impl AsRef<[usize]>, elements: &[T]) -> Result<Self> {
        Self::from_bytes(TensorInfo::new(T::DATA_TYPE, shape), bytemuck::cast_slice(elements))
    }

    /// A tensor whose element number `i` is the nearest to `element(i)`.
    pub(crate) fn from_fn(info: TensorInfo, mut element: impl FnMut(usize) -> f64) -> Result<Self> {
        let (data_type, mut data) = (info.data_type(), Self::zeros(info)?);
        let element: &mut dyn FnMut(usize) -> f64 = &mut element;
        with_element!(data_type, T => {
            data.as_slice_mut::<T>()?.iter_mut().enumerate().for_each(|(i, x)| *x = Element::from_f64(element(i)));
        }, _ => bail!("{data_type} serves only storage and casts"));
        Ok(data)
    }

    /// The element type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.info.data_type()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.info.shape()
    }

    /// The elements as bytes, in the host's order.
    pub fn bytes(&self) -> &[u8] {
        &self.shared.bytes
    }

    /// The bytes, copied first if they are shared.
    pub(crate) fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if Arc::get_mut(&mut self.shared).is_none() {
            let is_sparse = self.shared.bytes.is_sparse();
            *self = if is_sparse { self.to_sparse()? } else { Self::from_bytes(self.info.clone(), self.bytes())? };
        }
        let own = Arc::get_mut(&mut self.shared).expect("a fresh copy isn't shared");
        own.version.take();
        Ok(&mut own.bytes)
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::DATA_TYPE)?;
        Ok(T::from_bytes(self.bytes()))
    }

    /// The elements, to be changed, if they are of type `T`.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect(T::DATA_TYPE)?;
        Ok(T::from_bytes_mut(self.bytes_mut()?))
    }

    /// A view of the elements, if they are of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        Ok(ArrayViewD::from_shape(self.shape(), self.as_slice()?)?)
    }

    /// A copy of the elements, if they are of type `T` and there are as many axes as `D` has.
    pub fn to_array<T: Element, D: Dimension>(&self) -> Result<Array<T, D>> {
        let rank = D::NDIM.unwrap_or(self.info.rank());
        ensure!(rank == self.info.rank(), "expected an array of rank {rank}, but found {}", self.info);
        Ok(self.view()?.into_dimensionality()?.to_owned())
    }

    /// The elements, each as the nearest `f64`.
    pub(crate) fn to_f64s(&self) -> Result<Vec<f64>> {
        with_element!(self.data_type(), T => Ok(self.as_slice::<T>()?.iter().map(|&x| Element::to_f64(x)).collect()),
            _ => bail!("{} serves only storage and casts", self.data_type()))
    }

    /// The elements of a tensor of integers or `bool`s. A `u64` beyond `i64::MAX` becomes that.
    pub(crate) fn to_i64s(&self) -> Result<Vec<i64>> {
        match self.data_type() {
            DataType::I64 => Ok(self.as_slice()?.to_vec()),
            DataType::U64 => Ok(self.as_slice::<u64>()?.iter().map(|&x| x.try_into().unwrap_or(i64::MAX)).collect()),
            other if other.is_float() => bail!("expected integers, but found {}", self.info),
            _ => Ok(self.to_f64s()?.into_iter().map(|x| x as i64).collect()),
        }
    }

    /// The same bytes under another type or shape, which must take as many.
    pub(crate) fn reinterpreted(&self, info: TensorInfo) -> Self {
        assert_eq!(info.bytes(), self.info.bytes());
        Self { info, shared: self.shared.clone() }
    }

    /// A number that clones share, that changes with the bytes, and that no other bytes have had.
    pub(crate) fn version(&self) -> u64 {
        *self.shared.version.get_or_init(Self::new_version)
    }

    pub(super) fn new_version() -> u64 {
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        VERSIONS.fetch_add(1, Ordering::Relaxed)
    }

    /// Gives a new tensor the version of an earlier one that had the same bytes.
    pub(super) fn with_version(self, version: u64) -> Self {
        _ = self.shared.version.set(version);
        self
    }

    fn expect(&self, data_type: DataType) -> Result<()> {
        ensure!(self.data_type() == data_type, "expected elements of {data_type}, but found {}", self.info);
        Ok(())
    }
}

impl<S: Data<Elem: Element>, D: Dimension> From<&ArrayBase<S, D>> for TensorData {
    fn from(array: &ArrayBase<S, D>) -> Self {
        let info = TensorInfo::new(S::Elem::DATA_TYPE, array.shape());
        let mut bytes = Bytes::zeroed(info.bytes()).expect("no room for a copy of an array");
        let elements = <S::Elem as super::element::Bits>::from_bytes_mut(&mut bytes);
        match array.as_slice() {
            Some(slice) => elements.copy_from_slice(slice),
            None => elements.iter_mut().zip(array).for_each(|(to, from)| *to = *from),
        }
        Self::holding(info, bytes)
    }
}

impl<S: Data<Elem: Element>, D: Dimension> From<ArrayBase<S, D>> for TensorData {
    fn from(array: ArrayBase<S, D>) -> Self {
        Self::from(&array)
    }
}

impl From<&Self> for TensorData {
    fn from(data: &Self) -> Self {
        data.clone()
    }
}

/// Equal tensors have the same type, shape and bits.
impl PartialEq for TensorData {
    fn eq(&self, other: &Self) -> bool {
        self.info == other.info && (Arc::ptr_eq(&self.shared, &other.shared) || self.bytes() == other.bytes())
    }
}

impl Eq for TensorData {}

impl Hash for TensorData {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // The start tells most tensors apart, and a large one isn't read whole.
        (&self.info, &self.bytes()[..self.bytes().len().min(256)]).hash(state);
    }
}

impl fmt::Debug for TensorData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let more = if self.info.elements() > SHOWN { " …" } else { "" };
        with_element!(self.data_type(), T => {
            let elements = self.as_slice::<T>().map_err(|_| fmt::Error)?;
            write!(f, "{} {:?}{more}", self.info, &elements[..elements.len().min(SHOWN)])
        }, _ => write!(f, "{} {:02x?}{more}", self.info, &self.bytes()[..self.bytes().len().min(SHOWN)]))
    }
}

/// The type and shape, and then the elements as ndarray prints them.
impl fmt::Display for TensorData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = if self.info.rank() > 1 { "\n" } else { " " };
        with_element!(self.data_type(), T => write!(f, "{}{gap}{}", self.info, self.view::<T>().map_err(|_| fmt::Error)?),
            _ => fmt::Debug::fmt(self, f))
    }
}
