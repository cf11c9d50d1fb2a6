//! The Rust values that go into and come out of `call` and `step`, without a copy where their layout allows.

use std::slice;

use ndarray::{Array, ArrayBase, Data, Dimension, IxDyn};
use popart_kernels::memory::uncleared;
use smallvec::SmallVec;

use crate::types::memory::{check_room, no_room};
use crate::types::{DataType, Element, Result, TensorData, TensorInfo, bail, ensure};

/// An input's elements in row-major order, borrowed if they were so already.
#[derive(Clone)]
pub enum Lent<'a> {
    #[doc(hidden)]
    Borrowed(TensorInfo, &'a [u8]),
    #[doc(hidden)]
    Owned(TensorData),
    /// An array with no rows, and the arrays of a [`Sequence`].
    #[doc(hidden)]
    List(TensorInfo, Vec<Self>),
}

/// A list of arrays, for an input or an output that an ONNX file declares as a sequence.
///
/// It can stand for any other too: a tensor is a list of one, and an optional that holds nothing is a list of none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequence<A>(pub Vec<A>);

impl Lent<'_> {
    pub(crate) fn info(&self) -> &TensorInfo {
        match self {
            Self::Borrowed(info, _) | Self::List(info, _) => info,
            Self::Owned(data) => data.info(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(_, bytes) => bytes,
            Self::Owned(data) => data.bytes(),
            Self::List(..) => &[],
        }
    }

    pub(crate) fn to_data(&self) -> Result<TensorData> {
        match self {
            Self::Borrowed(info, bytes) => TensorData::from_bytes(info.clone(), bytes),
            Self::Owned(data) => Ok(data.clone()),
            Self::List(..) => bail!("expected an array, but found a `Sequence`"),
        }
    }
}

/// Inputs in order, with `None` for each that is left out.
pub type LentList<'a> = SmallVec<[Option<Lent<'a>>; 4]>;
/// The bytes of each output.
pub type Destinations<'a> = SmallVec<[&'a mut [u8]; 4]>;
/// For each output, the types and shapes of its arrays.
pub type Infos<'a> = dyn Iterator<Item = &'a [TensorInfo]> + 'a;

mod sealed {
    pub trait Sealed {}
}
use sealed::Sealed;

/// One input: an ndarray array or view in any layout, a [`TensorData`], a Rust scalar, a [`Sequence`], a reference to one of
/// those, or an `Option` of one.
#[diagnostic::on_unimplemented(
    message = "a session takes arrays, and `{Self}` is or holds something else",
    note = "give a `Vec` or a slice of numbers a shape: `ndarray::aview1(&values)`, or `Array2::from_shape_vec((rows, columns), values)?`"
)]
pub trait InputArray: Sealed {
    #[doc(hidden)]
    fn lend(&self) -> Option<Lent<'_>>;
}

/// A model's inputs in order: one [`InputArray`], or a tuple, an array, a slice or a `Vec` of them.
#[diagnostic::on_unimplemented(
    message = "a session takes arrays, and `{Self}` is or holds something else",
    note = "give a `Vec` or a slice of numbers a shape: `ndarray::aview1(&values)`, or `Array2::from_shape_vec((rows, columns), values)?`"
)]
pub trait Inputs {
    #[doc(hidden)]
    fn lend_all(&self) -> LentList<'_>;
}

/// Each of these inputs as data of its own, with `None` for each that is left out.
pub(crate) fn owned_inputs(inputs: &impl Inputs) -> Result<Vec<Option<TensorData>>> {
    inputs.lend_all().iter().map(|input| input.as_ref().map(Lent::to_data).transpose()).collect()
}

/// One output: an owned ndarray array, a [`TensorData`], a Rust scalar, or a [`Sequence`] of one of those.
pub trait OutputArray: Sized + Sealed {
    #[doc(hidden)]
    type Buffer;
    #[doc(hidden)]
    const IS_LIST: bool = false;
    #[doc(hidden)]
    fn allocate(infos: &[TensorInfo]) -> Result<Self::Buffer>;
    #[doc(hidden)]
    fn bytes(buffer: &mut Self::Buffer) -> impl IntoIterator<Item = &mut [u8]>;
    #[doc(hidden)]
    fn finish(buffer: Self::Buffer) -> Self;
}

fn only(infos: &[TensorInfo]) -> Result<&TensorInfo> {
    let [info] = infos else { bail!("it has {} arrays, so ask for a `Sequence`", infos.len()) };
    Ok(info)
}

/// A model's outputs in order: one [`OutputArray`], or a tuple or a `Vec` of them. A `Vec` of arrays has the elements of a
/// sequence in its place.
pub trait Outputs: Sized {
    #[doc(hidden)]
    type Buffers;
    #[doc(hidden)]
    const COUNT: Option<usize>;
    #[doc(hidden)]
    fn allocate_all(infos: &mut Infos<'_>) -> Result<Self::Buffers>;
    #[doc(hidden)]
    fn all_bytes(buffers: &mut Self::Buffers) -> Destinations<'_>;
    #[doc(hidden)]
    fn finish_all(buffers: Self::Buffers) -> Self;
}

impl<S: Data<Elem: Element>, D: Dimension> Sealed for ArrayBase<S, D> {}
impl Sealed for TensorData {}
impl<A: Sealed> Sealed for &A {}
impl<A: Sealed> Sealed for Option<A> {}
impl<A: Sealed> Sealed for Sequence<A> {}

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

impl<A: InputArray> InputArray for Sequence<A> {
    fn lend(&self) -> Option<Lent<'_>> {
        Some(Lent::List(TensorInfo::new(DataType::F32, [0]), self.0.iter().filter_map(A::lend).collect()))
    }
}

impl<A: OutputArray> OutputArray for Sequence<A> {
    type Buffer = Vec<A::Buffer>;
    const IS_LIST: bool = true;

    fn allocate(infos: &[TensorInfo]) -> Result<Self::Buffer> {
        infos.chunks(1).map(A::allocate).collect()
    }

    fn bytes(buffers: &mut Self::Buffer) -> impl IntoIterator<Item = &mut [u8]> {
        Vec::<A>::all_bytes(buffers)
    }

    fn finish(buffers: Self::Buffer) -> Self {
        Self(Vec::finish_all(buffers))
    }
}

impl<T: Element, D: Dimension> OutputArray for Array<T, D> {
    type Buffer = (D, Vec<T::Raw>);

    fn allocate(infos: &[TensorInfo]) -> Result<Self::Buffer> {
        let info = only(infos)?;
        let (data_type, rank) = (T::DATA_TYPE, D::NDIM.unwrap_or(info.rank()));
        ensure!(
            info.data_type() == data_type && info.rank() == rank,
            "it is {info}, not an array of {data_type} and rank {rank}"
        );
        check_room(info.bytes(), info)?;
        let elements = uncleared(info.elements()).ok_or_else(|| no_room(info, info.bytes()))?;
        Ok((D::from_dimension(&IxDyn(info.shape())).expect("the ranks are equal"), elements))
    }

    fn bytes((_, elements): &mut Self::Buffer) -> impl IntoIterator<Item = &mut [u8]> {
        [bytemuck::cast_slice_mut(elements)]
    }

    fn finish((shape, elements): Self::Buffer) -> Self {
        Self::from_shape_vec(shape, T::from_raw(elements)).expect("the elements fill the shape")
    }
}

impl OutputArray for TensorData {
    type Buffer = Self;

    fn allocate(infos: &[TensorInfo]) -> Result<Self> {
        Self::uncleared(only(infos)?.clone())
    }

    fn bytes(buffer: &mut Self) -> impl IntoIterator<Item = &mut [u8]> {
        [buffer.bytes_mut().expect("a new tensor isn't shared")]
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

            fn allocate(infos: &[TensorInfo]) -> Result<Self::Buffer> {
                let info = only(infos)?;
                ensure!(info.data_type() == Self::DATA_TYPE && info.elements() == 1, "it is {info}, not one {}", Self::DATA_TYPE);
                Ok(Default::default())
            }

            fn bytes(buffer: &mut Self::Buffer) -> impl IntoIterator<Item = &mut [u8]> {
                [bytemuck::bytes_of_mut(buffer)]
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

    fn allocate_all(infos: &mut Infos<'_>) -> Result<A::Buffer> {
        A::allocate(infos.next().expect("the outputs were counted"))
    }

    fn all_bytes(buffer: &mut A::Buffer) -> Destinations<'_> {
        A::bytes(buffer).into_iter().collect()
    }

    fn finish_all(buffer: A::Buffer) -> Self {
        A::finish(buffer)
    }
}

impl<A: OutputArray> Outputs for Vec<A> {
    type Buffers = Vec<A::Buffer>;
    const COUNT: Option<usize> = None;

    fn allocate_all(infos: &mut Infos<'_>) -> Result<Self::Buffers> {
        match A::IS_LIST {
            true => infos.map(A::allocate).collect(),
            false => infos.flatten().map(slice::from_ref).map(A::allocate).collect(),
        }
    }

    fn all_bytes(buffers: &mut Self::Buffers) -> Destinations<'_> {
        buffers.iter_mut().flat_map(A::bytes).collect()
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

            fn allocate_all(infos: &mut Infos<'_>) -> Result<Self::Buffers> {
                Ok(($($part::allocate_all(infos)?,)*))
            }

            fn all_bytes(($($part,)*): &mut Self::Buffers) -> Destinations<'_> {
                std::iter::empty()$(.chain($part::bytes($part)))*.collect()
            }

            fn finish_all(($($part,)*): Self::Buffers) -> Self {
                ($($part::finish($part),)*)
            }
        }
    };
}

tuples!(A B C D E F G H I J K L);
