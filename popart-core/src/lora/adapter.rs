//! One weight's adapter, and the term that it adds to a product or a look-up.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use super::layout::Layout;
use crate::init;
use crate::ir::{Init, Tensor, Variable, VariableKind};
use crate::ops::basis::{converted, gather_rows, reshape_axes, strided_slice, swapped};
use crate::ops::{dropout, matmul};
use crate::primitives::SliceAxis;
use crate::trace::global;
use crate::types::{DataType, Origin, Result, TensorInfo};

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
}

pub(super) struct Adapter {
    /// The weight's full name.
    pub name: Arc<str>,
    info: TensorInfo,
    origin: Origin,
    settings: Settings,
    /// The weight's first use decides this, and all its uses share the adapter.
    layout: OnceCell<Layout>,
}

impl Adapter {
    pub fn new(Variable { name, info, origin, .. }: &Variable, settings: Settings) -> Self {
        Self { name: name.clone(), info: info.clone(), origin: origin.clone(), settings, layout: OnceCell::new() }
    }

    /// Its variable `A`, if a use has declared that.
    pub fn first_factor(&self) -> Result<Option<Tensor>> {
        self.layout.get().map(|&layout| global(&self.variables(layout)[0])).transpose()
    }

    /// `A`, `B` and `alpha`. They are never halves, which would lose small updates.
    fn variables(&self, layout: Layout) -> [Variable; 3] {
        let data_type = if self.info.data_type().is_half() { DataType::F32 } else { self.info.data_type() };
        let (names, shapes) = (layout.names(&self.name), layout.shapes(self.info.shape(), self.settings.rank));
        let (bound, alpha) = ((shapes[0][1].max(1) as f64).sqrt().recip(), init::constant(self.settings.alpha));
        let inits = match layout {
            Layout::Table => [init::zeros(), init::normal(0.0, 1.0), alpha],
            _ => [init::uniform(-bound, bound), init::zeros(), alpha],
        };
        let kinds = [VariableKind::Weight, VariableKind::Weight, VariableKind::Buffer];
        [0, 1, 2].map(|part| {
            let mut init: Init = inits[part].clone();
            // The base model's file loads as it is.
            init.is_optional = true;
            let (name, info) = (names[part].as_str().into(), TensorInfo::new(data_type, &shapes[part]));
            Variable { name, kind: kinds[part], info, init, origin: self.origin.clone() }
        })
    }
}

/// A tensor whose last two axes are a part of an adapted weight's, and whose others have length 1.
#[derive(Clone)]
pub(super) struct View {
    pub adapter: Rc<Adapter>,
    is_transposed: bool,
    /// What has been taken of the weight's own axes, in order.
    slices: Vec<[SliceAxis; 2]>,
}

/// What an adapter adds to a view is `scale * rows @ columnsᵀ`. Each factor is `[length, rank]`.
struct Factors {
    rows: Tensor,
    columns: Tensor,
    scale: Tensor,
}

impl View {
    pub fn whole(adapter: Rc<Adapter>) -> Self {
        Self { adapter, is_transposed: false, slices: Vec::new() }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub fn sliced(mut self, [rows, columns]: [SliceAxis; 2]) -> Self {
        self.slices.push(if self.is_transposed { [columns, rows] } else { [rows, columns] });
        self
    }

    /// The factors, for a use whose inputs lie along the view's rows.
    fn factors(&self, is_look_up: bool) -> Result<Factors> {
        let layout = *self.adapter.layout.get_or_init(|| match (self.is_transposed, is_look_up) {
            (true, _) => Layout::Linear,
            (false, false) => Layout::Transposed,
            (false, true) => Layout::Table,
        });
        let [a, b, alpha] = self.adapter.variables(layout).each_ref().map(global);
        let (a, b) = (a?, b?);
        let along = |axis: usize| {
            let whole = if axis == layout.input_axis() { swapped(a, 0, 1) } else { b };
            self.slices
                .iter()
                .fold(whole, |part, slice| strided_slice(part, |own, _| (own == 0).then_some(slice[axis])))
        };
        let (first, scale) = (usize::from(self.is_transposed), alpha? / self.adapter.settings.rank);
        Ok(Factors { rows: along(first), columns: along(1 - first), scale })
    }

    /// The adapter's term in `x @ view`.
    pub fn right_term(&self, x: Tensor) -> Result<Tensor> {
        let Factors { rows, columns, scale } = self.factors(false)?;
        Ok(matmul(matmul(self.input(x, scale), rows) * scale, swapped(columns, 0, 1)))
    }

    /// Its term in `view @ x`.
    pub fn left_term(&self, x: Tensor) -> Result<Tensor> {
        let Factors { rows, columns, scale } = self.clone().transposed().factors(false)?;
        Ok(matmul(columns, matmul(swapped(rows, 0, 1), self.input(x, scale)) * scale))
    }

    /// Its term in a look-up of the view's rows.
    pub fn look_up_term(&self, indices: Tensor, wrap: bool) -> Result<Tensor> {
        let Factors { rows, columns, scale } = self.factors(true)?;
        Ok(matmul(gather_rows(reshape_axes(rows, 0, 0, &[1]), indices, wrap) * scale, swapped(columns, 0, 1)))
    }

    fn input(&self, x: Tensor, like: Tensor) -> Tensor {
        dropout(converted(x, like.data_type()), self.adapter.settings.dropout)
    }
}
