//! The Rust values that go into and come out of `call` and `step`, without a copy where their layout allows.

use std::slice;

use ndarray::{Array, ArrayBase, Data, Dimension, IxDyn};
use smallvec::SmallVec;

use crate::types::memory::{check_room, no_room};
use crate::types::{Element, Result, TensorData, TensorInfo, ensure};

/// An input's elements in row-major order, borrowed if they were so already.
#[derive(Clone)]
pub enum Lent<'a> {
    #[doc(hidden)]
    Borrowed(TensorInfo, &'a [u8]),
    #[doc(hidden)]
    Owned(TensorData),
}

impl Lent<'_> {
    pub(crate) fn info(&self) -> &TensorInfo {
        match self {
            Self::Borrowed(info, _) => info,
            Self::Owned(data) => data.info(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(_, bytes) => bytes,
            Self::Owned(data) => data.bytes(),
        }
    }

    pub(crate) fn to_data(&self) -> Result<TensorData> {
        match self {
            Self::Borrowed(info, bytes) => TensorData::from_bytes(info.clone(), bytes),
            Self::Owned(data) => Ok(data.clone()),
        }
    }
}

/// Inputs in order, with `None` for each that is left out.
pub type LentList<'a> = SmallVec<[Option<Lent<'a>>; 4]>;
/// The bytes of each output.
pub type Destinations<'a> = SmallVec<[&'a mut [u8]; 4]>;

mod sealed {
    pub trait Sealed {}
}
use sealed::Sealed;

/// One input: an ndarray array or view in any layout, a [`TensorData`], a Rust scalar, a reference to one of those, or an
/// `Option` of one.
pub trait InputArray: Sealed {
    #[doc(hidden)]
    fn lend(&self) -> Option<Lent<'_>>;
}

/// A model's inputs in order: one [`InputArray`], or a tuple, an array, a slice or a `Vec` of them.
pub trait Inputs {
    #[doc(hidden)]
    fn lend_all(&self) -> LentList<'_>;
}

/// Each of these inputs as data of its own, with `None` for each that is left out.
pub(crate) fn owned_inputs(inputs: &impl Inputs) -> Result<Vec<Option<TensorData>>> {
    inputs.lend_all().iter().map(|input| input.as_ref().map(Lent::to_data).transpose()).collect()
}

/// One output: an owned ndarray array, a [`TensorData`], or a Rust scalar.
pub trait OutputArray: Sized + Sealed {
    #[doc(hidden)]
    type Buffer;
    #[doc(hidden)]
    fn allocate(info: &TensorInfo) -> Result<Self::Buffer>;
    #[doc(hidden)]
    fn bytes(buffer: &mut Self::Buffer) -> &mut [u8];
    #[doc(hidden)]
    fn finish(buffer: Self::Buffer) -> Self;
}

/// A model's outputs in order: one [`OutputArray`], or a tuple or a `Vec` of them.
pub trait Outputs: Sized {
    #[doc(hidden)]
    type Buffers;
    #[doc(hidden)]
    const COUNT: Option<usize>;
    #[doc(hidden)]
    fn allocate_all(infos: &mut slice::Iter<'_, TensorInfo>) -> Result<Self::Buffers>;
    #[doc(hidden)]
    fn all_bytes(buffers: &mut Self::Buffers) -> Destinations<'_>;
    #[doc(hidden)]
    fn finish_all(buffers: Self::Buffers) -> Self;
}

impl<S: Data<Elem: Element>, D: Dimension> Sealed for ArrayBase<S, D> {}
impl Sealed for TensorData {}
impl<A: Sealed> Sealed for &A {}
impl<A: Sealed> Sealed for Option<A> {}

impl<S: Data<Elem: Element>, D: Dimension> InputArray for ArrayBase<S, D> {
    fn lend(&self) -> Option<Lent<'_>> {
        let borrow = |elements| {
            Lent::Borrowed(TensorInfo::new(S::Elem::DATA_TYPE, self.shape()), bytemuck::cast_slice(elements))
        };
        Some(self.as_slice().map_or_else(|| Lent::Owned(self.into()), borrow))
    }
}

impl InputArray for TensorData {
    fn lend(&self) -> Option<Lent<'_>> {
        Some(Lent::Owned(self.clone()))
    }
}

impl<A: InputArray> InputArray for &A {
    fn lend(&self) -> Option<Lent<'_>> {
        A::lend(self)
    }
}

impl<A: InputArray> InputArray for Option<A> {
    fn lend(&self) -> Option<Lent<'_>> {
        self.as_ref()?.lend()
    }
}

impl<T: Element, D: Dimension> OutputArray for Array<T, D> {
    type Buffer = (D, Vec<T::Raw>);

    fn allocate(info: &TensorInfo) -> Result<Self::Buffer> {
        let (data_type, rank) = (T::DATA_TYPE, D::NDIM.unwrap_or(info.rank()));
        ensure!(
            info.data_type() == data_type && info.rank() == rank,
            "it is {info}, not an array of {data_type} and rank {rank}"
        );
        check_room(info.bytes(), info)?;
        let elements = bytemuck::try_zeroed_vec(info.elements()).map_err(|()| no_room(info, info.bytes()))?;
        Ok((D::from_dimension(&IxDyn(info.shape())).expect("the ranks are equal"), elements))
    }

    fn bytes((_, elements): &mut Self::Buffer) -> &mut [u8] {
        bytemuck::cast_slice_mut(elements)
    }

    fn finish((shape, elements): Self::Buffer) -> Self {
        Self::from_shape_vec(shape, T::from_raw(elements)).expect("the elements fill the shape")
    }
}

impl OutputArray for TensorData {
    type Buffer = Self;

    fn allocate(info: &TensorInfo) -> Result<Self> {
        Self::zeros(info.clone())
    }

    fn bytes(buffer: &mut Self) -> &mut [u8] {
        buffer.bytes_mut().expect("a new tensor isn't shared")
    }

    fn finish(buffer: Self) -> Self {
        buffer
    }
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl Sealed for $type {}

        impl InputArray for $type {
            fn lend(&self) -> Option<Lent<'_>> {
                Some(Lent::Borrowed(TensorInfo::new(Self::DATA_TYPE, []), bytemuck::bytes_of(self)))
            }
        }

        impl OutputArray for $type {
            type Buffer = <Self as crate::types::Bits>::Raw;

            fn allocate(info: &TensorInfo) -> Result<Self::Buffer> {
                ensure!(info.data_type() == Self::DATA_TYPE && info.elements() == 1, "it is {info}, not one {}", Self::DATA_TYPE);
                Ok(Default::default())
            }

            fn bytes(buffer: &mut Self::Buffer) -> &mut [u8] {
                bytemuck::bytes_of_mut(buffer)
            }

            fn finish(buffer: Self::Buffer) -> Self {
                bytemuck::checked::cast(buffer)
            }
        }
    )*};
}

scalars!(bool, u8, u16, u32, u64, i8, i16, i32, i64, half::f16, half::bf16, f32, f64);

impl<A: InputArray> Inputs for A {
    fn lend_all(&self) -> LentList<'_> {
        smallvec::smallvec![self.lend()]
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<A: InputArray, $($generics)*> Inputs for $list {
            fn lend_all(&self) -> LentList<'_> {
                self.iter().map(A::lend).collect()
            }
        }
    )*};
}

lists!([] &[A], [] Vec<A>, [] &Vec<A>, [const N: usize] [A; N], [const N: usize] &[A; N]);

impl<A: OutputArray> Outputs for A {
    type Buffers = A::Buffer;
    const COUNT: Option<usize> = Some(1);

    fn allocate_all(infos: &mut slice::Iter<'_, TensorInfo>) -> Result<A::Buffer> {
        A::allocate(infos.next().expect("the outputs were counted"))
    }

    fn all_bytes(buffer: &mut A::Buffer) -> Destinations<'_> {
        smallvec::smallvec![A::bytes(buffer)]
    }

    fn finish_all(buffer: A::Buffer) -> Self {
        A::finish(buffer)
    }
}

impl<A: OutputArray> Outputs for Vec<A> {
    type Buffers = Vec<A::Buffer>;
    const COUNT: Option<usize> = None;

    fn allocate_all(infos: &mut slice::Iter<'_, TensorInfo>) -> Result<Self::Buffers> {
        infos.map(A::allocate).collect()
    }

    fn all_bytes(buffers: &mut Self::Buffers) -> Destinations<'_> {
        buffers.iter_mut().map(A::bytes).collect()
    }

    fn finish_all(buffers: Self::Buffers) -> Self {
        buffers.into_iter().map(A::finish).collect()
    }
}

macro_rules! tuples {
    () => {
        tuples!(@);
    };
    ($first:ident $($rest:ident)*) => {
        tuples!(@ $first $($rest)*);
        tuples!($($rest)*);
    };
    (@ $($part:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($part: InputArray),*> Inputs for ($($part,)*) {
            fn lend_all(&self) -> LentList<'_> {
                let ($($part,)*) = self;
                LentList::from_iter([$($part.lend()),*])
            }
        }

        #[allow(non_snake_case, unused_variables, clippy::unused_unit)]
        impl<$($part: OutputArray),*> Outputs for ($($part,)*) {
            type Buffers = ($($part::Buffer,)*);
            const COUNT: Option<usize> = Some(<[&str]>::len(&[$(stringify!($part)),*]));

            fn allocate_all(infos: &mut slice::Iter<'_, TensorInfo>) -> Result<Self::Buffers> {
                Ok(($($part::allocate_all(infos)?,)*))
            }

            fn all_bytes(($($part,)*): &mut Self::Buffers) -> Destinations<'_> {
                Destinations::from_iter([$($part::bytes($part)),*])
            }

            fn finish_all(($($part,)*): Self::Buffers) -> Self {
                ($($part::finish($part),)*)
            }
        }
    };
}

tuples!(A B C D E F G H I J K L);
