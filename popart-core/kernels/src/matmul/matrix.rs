//! Strided matrices of floats, and copying them into the rows of `f32` that the microkernel reads.

use half::{bf16, f16};

use super::spec::Operand;
use crate::number::Number;
use crate::vector::{MAX_LANES, Vector, prefetch_l2, vectorised};
use crate::{DataType, Isa};

/// Where the elements of a matrix of `f32`, `f16` or `bf16` are. Strides count elements.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: *const u8,
    pub data_type: DataType,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl Matrix {
    /// The matrix of `operand` that starts `offset` elements into `bytes`.
    pub fn of(operand: &Operand, bytes: &[u8], offset: usize) -> Self {
        let &Operand { data_type, row_stride, column_stride, .. } = operand;
        Self { start: bytes.as_ptr().wrapping_add(offset * data_type.size()), data_type, row_stride, column_stride }
    }

    /// Rows of `f32`, `row_stride` apart.
    pub fn rows(start: *const f32, row_stride: usize) -> Self {
        Self { start: start.cast(), data_type: DataType::F32, row_stride, column_stride: 1 }
    }

    /// The part from this row and column on.
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row * self.row_stride + column * self.column_stride;
        Self { start: self.start.wrapping_add(offset * self.data_type.size()), ..self }
    }

    /// The first element, if they are `f32`.
    pub fn floats(self) -> *const f32 {
        self.start.cast()
    }

    /// Copies `rows` by `columns` elements to rows of `f32`, each filled up with zeros to a whole vector.
    ///
    /// # Safety
    /// The matrix must have those elements, and `to` must hold those padded rows, `stride` apart.
    pub unsafe fn copy(self, isa: Isa, [rows, columns]: [usize; 2], to: *mut f32, stride: usize) {
        // SAFETY: the caller's promise is passed on, with the element type that the matrix says it has.
        unsafe {
            vectorised!(isa, V => match self.data_type {
                DataType::F16 => self.copy_as::<V, f16>(rows, columns, to, stride),
                DataType::BF16 => self.copy_as::<V, bf16>(rows, columns, to, stride),
                _ => self.copy_as::<V, f32>(rows, columns, to, stride),
            })
        }
    }

    /// # Safety
    /// As for [`Self::copy`]. The processor must have `V`'s instruction set, and `T` must be the element type.
    #[inline(always)]
    unsafe fn copy_as<V: Vector, T: Float>(self, rows: usize, columns: usize, to: *mut f32, stride: usize) {
        let element =
            |row, column| self.start.cast::<T>().wrapping_add(row * self.row_stride + column * self.column_stride);
        // Contiguous rows are copied in vectors, and contiguous columns by transposing squares in registers.
        let whole = |count: usize| count - count % V::LANES;
        // SAFETY: only elements within `rows` and `columns` are read, and only vectors that hold one are written.
        unsafe {
            let mut first_row = 0;
            if self.row_stride == 1 && self.column_stride != 1 {
                first_row = whole(rows);
                for column in (0..columns).step_by(V::LANES) {
                    for row in (0..first_row).step_by(V::LANES) {
                        let mut square = [V::splat(0.0); MAX_LANES];
                        for (lane, vector) in square[..V::LANES].iter_mut().enumerate() {
                            if column + lane < columns {
                                prefetch_l2(element(row, column + lane + V::LANES));
                                *vector = T::load(element(row, column + lane));
                            }
                        }
                        V::transpose(&mut square);
                        for (lane, vector) in square[..V::LANES].iter().enumerate() {
                            vector.store(to.add((row + lane) * stride + column));
                        }
                    }
                }
            }
            // What is left is copied row by row.
            let first_column = if self.column_stride == 1 { whole(columns) } else { 0 };
            for row in first_row..rows {
                let to = to.add(row * stride);
                for column in (0..first_column).step_by(V::LANES) {
                    prefetch_l2(element(row + MAX_LANES, column));
                    T::load::<V>(element(row, column)).store(to.add(column));
                }
                if whole(columns) < columns {
                    V::splat(0.0).store(to.add(whole(columns)));
                }
                for column in first_column..columns {
                    to.add(column).write(element(row, column).read().widen());
                }
            }
        }
    }
}

/// An element type that loads as a vector of `f32`.
pub(super) trait Float: Number<Sum = f32> {
    /// Loads and widens a vector.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and `from` must have `V::LANES` elements.
    unsafe fn load<V: Vector>(from: *const Self) -> V;
}

macro_rules! floats {
    ($($type:ty: $load:ident),*) => {$(
        impl Float for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self) -> V {
                // SAFETY: the caller has the instruction set and a vector's worth of elements.
                unsafe { V::$load(from.cast()) }
            }
        }
    )*};
}

floats!(f32: load, f16: load_f16, bf16: load_bf16);
