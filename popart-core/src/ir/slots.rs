//! Groups of tensors, such as an op's inputs, as flat lists.

use super::Tensor;
use crate::types::{DataType, TensorInfo};

/// What stands at one position of a group.
pub trait Slot: Sized {
    /// What stands in for one that is missing, after an error.
    fn missing() -> Self;
}

impl Slot for Tensor {
    fn missing() -> Self {
        Self::POISONED
    }
}

impl Slot for TensorInfo {
    fn missing() -> Self {
        Self::new(DataType::F32, [])
    }
}

/// A group of `T`s that can be written as a list, with `None` for each that is absent.
pub trait Slots<T: Slot>: Sized {
    /// Appends the group.
    fn put(self, slots: &mut Vec<Option<T>>);

    /// Takes a group from the front. A `Vec` takes all that is left.
    fn take(slots: &mut dyn Iterator<Item = Option<T>>) -> Self;

    /// The group as a list.
    fn into_slots(self) -> Vec<Option<T>> {
        let mut slots = Vec::new();
        self.put(&mut slots);
        slots
    }

    /// The group that a list holds.
    fn from_slots(slots: Vec<Option<T>>) -> Self {
        Self::take(&mut slots.into_iter())
    }

    /// The members that are present.
    fn into_list(self) -> Vec<T> {
        self.into_slots().into_iter().flatten().collect()
    }

    /// The group whose first members these are.
    fn from_list(list: Vec<T>) -> Self {
        Self::from_slots(list.into_iter().map(Some).collect())
    }
}

/// A `Tensor`, an `Option` or a `Vec` of them, or a tuple or an array of those. A `Vec` comes last.
pub trait Tensors: Slots<Tensor> {
    /// The same group with a [`TensorInfo`] in place of each tensor.
    type Infos: Slots<TensorInfo>;

    /// The same group with a `T` in place of each tensor.
    type Of<T: Slot>: Slots<T>;
}

impl<T: Slot> Slots<T> for T {
    fn put(self, slots: &mut Vec<Option<T>>) {
        slots.push(Some(self));
    }

    fn take(slots: &mut dyn Iterator<Item = Option<T>>) -> Self {
        slots.next().flatten().unwrap_or_else(T::missing)
    }
}

impl<T: Slot> Slots<T> for Option<T> {
    fn put(self, slots: &mut Vec<Option<T>>) {
        slots.push(self);
    }

    fn take(slots: &mut dyn Iterator<Item = Option<T>>) -> Self {
        slots.next().flatten()
    }
}

impl<T: Slot> Slots<T> for Vec<T> {
    fn put(self, slots: &mut Vec<Option<T>>) {
        slots.extend(self.into_iter().map(Some));
    }

    fn take(slots: &mut dyn Iterator<Item = Option<T>>) -> Self {
        slots.flatten().collect()
    }
}

impl<T: Slot, const N: usize> Slots<T> for [T; N] {
    fn put(self, slots: &mut Vec<Option<T>>) {
        slots.extend(self.map(Some));
    }

    fn take(slots: &mut dyn Iterator<Item = Option<T>>) -> Self {
        std::array::from_fn(|_| T::take(slots))
    }
}

impl Tensors for Tensor {
    type Infos = TensorInfo;
    type Of<T: Slot> = T;
}

impl Tensors for Option<Tensor> {
    type Infos = Option<TensorInfo>;
    type Of<T: Slot> = Option<T>;
}

impl Tensors for Vec<Tensor> {
    type Infos = Vec<TensorInfo>;
    type Of<T: Slot> = Vec<T>;
}

impl<const N: usize> Tensors for [Tensor; N] {
    type Infos = [TensorInfo; N];
    type Of<T: Slot> = [T; N];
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
        #[allow(non_snake_case, unused_variables, clippy::unused_unit)]
        impl<T: Slot, $($part: Slots<T>),*> Slots<T> for ($($part,)*) {
            fn put(self, slots: &mut Vec<Option<T>>) {
                let ($($part,)*) = self;
                $($part.put(slots);)*
            }

            fn take(slots: &mut dyn Iterator<Item = Option<T>>) -> Self {
                ($($part::take(slots),)*)
            }
        }

        impl<$($part: Tensors),*> Tensors for ($($part,)*) {
            type Infos = ($($part::Infos,)*);
            type Of<T: Slot> = ($($part::Of<T>,)*);
        }
    };
}

tuples!(A B C D E F G H I J K L);
