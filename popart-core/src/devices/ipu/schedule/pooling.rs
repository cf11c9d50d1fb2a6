//! Pooling and its gradient. Each tile fetches what lies under its own windows, with channels side by side in vectors.

use super::builder::{RESULT, SOURCE, Scheduler};
use super::reductions::is_one_window;
use crate::devices::ipu::costs::{self, Windows};
use crate::devices::ipu::partition::Stencil;
use crate::primitives::{Function, Reduction, WindowAxis};
use crate::tiles::machine::chip::EXCHANGE_BYTES_PER_CYCLE;
use crate::tiles::machine::grid::{AxisSplit, Splits};
use crate::tiles::machine::work::{BufferRef, GridVertices};
use crate::types::{DataType, TensorInfo};

const GRADIENT: BufferRef = BufferRef::Read(1);

impl Scheduler<'_> {
    /// One window to a plane is a reduction.
    pub(super) fn pool(&mut self, window: &[WindowAxis], reduction: Reduction) {
        let result = self.info(RESULT);
        if is_one_window(&result.shape()[2..]) {
            return self.reduce(reduction, SOURCE, &Vec::from_iter(2..result.rank()), RESULT);
        }
        let (source, data_type, taps) = (self.info(SOURCE), result.data_type(), taps(window));
        let cycles = |splits: &Splits| {
            // Workers share the windows, or if those are few and large, each window's taps.
            let outputs = elements(splits);
            let pooling = match taps > outputs {
                true => costs::reduce(reduction, data_type, outputs * taps, outputs),
                false => windows(splits, taps).pool(data_type),
            };
            pooling + costs::copy(outputs * data_type.size())
        };
        let fetching = |splits: &Splits| exchange(&through(splits, window, Stencil::under, &source), data_type);
        let splits = self.mapper.split_planes(&result, taps, |splits| cycles(splits) + fetching(splits));
        let (grid, (input, iterations)) = (self.mapper.grid(splits.clone()), self.read_windows(&splits, window));
        let cycles = cycles(&splits).div_ceil(iterations as u64);
        let vertices = GridVertices::new(&format!("Pool{reduction:?}"), data_type, &grid, cycles);
        self.push_to(vertices.with_large_code().repeated(iterations), vec![input], RESULT);
    }

    /// A tile has whole strides of the result. It finds the maximum of each window over them again, and adds the
    /// window's gradient there.
    pub(super) fn unpool(&mut self, window: &[WindowAxis]) {
        let (gradient, result) = (self.info(GRADIENT), self.info(RESULT));
        if is_one_window(&gradient.shape()[2..]) {
            return self.unpool_planes();
        }
        let mut strides = result.shape().to_vec();
        strides[2..].iter_mut().zip(window).for_each(|(length, axis)| *length = length.div_ceil(axis.stride));
        let (data_type, taps) = (result.data_type(), taps(window));
        let over = |splits: &Splits| through(splits, window, Stencil::over, &gradient);
        let own = |splits: &Splits| through(splits, window, Stencil::stride, &result);
        let cycles = |splits: &Splits| {
            windows(&over(splits), taps).pool(data_type)
                + windows(splits, taps).unpool(data_type)
                + costs::copy(elements(&own(splits)) * data_type.size())
        };
        let fetching = |over: Splits| {
            exchange(&over, data_type) + exchange(&through(&over, window, Stencil::under, &result), data_type)
        };
        let splits = self.mapper.split_planes(&result.with_shape(strides), taps, |it| cycles(it) + fetching(over(it)));
        let (grid, over, cycles) = (self.mapper.grid(own(&splits)), over(&splits), cycles(&splits));
        let (source, iterations) = self.read_windows(&over, window);
        let inputs = vec![source, self.read(GRADIENT, self.mapper.grid(over))];
        let vertices = GridVertices::new("Unpool", data_type, &grid, cycles.div_ceil(iterations as u64));
        self.push_to(vertices.with_large_code().repeated(iterations), inputs, RESULT);
    }

    /// The gradient of the largest element of each plane.
    fn unpool_planes(&mut self) {
        let axes = Vec::from_iter(2..self.result.info.rank());
        let largest = self.temporary(self.reads[1].info.clone());
        self.reduce(Reduction::Max, SOURCE, &axes, largest);
        self.map(&[Function::Equal, Function::Select], &[SOURCE, largest, GRADIENT], RESULT);
    }
}

fn taps(window: &[WindowAxis]) -> usize {
    window.iter().map(|axis| axis.size).product()
}

/// What the windows that `splits` give each tile need of a tensor.
fn through(splits: &Splits, window: &[WindowAxis], stencil: fn(&WindowAxis) -> Stencil, info: &TensorInfo) -> Splits {
    let spatial = (2..info.rank()).map(|axis| stencil(&window[axis - 2]).split(splits[axis], info.shape()[axis]));
    [splits[0], splits[1]].into_iter().chain(spatial).collect()
}

fn elements(splits: &Splits) -> usize {
    splits.iter().map(AxisSplit::largest).product()
}

/// The cycles that a tile takes to receive its block.
fn exchange(splits: &Splits, data_type: DataType) -> u64 {
    (elements(splits) * data_type.size() / EXCHANGE_BYTES_PER_CYCLE) as u64
}

/// The busiest tile's windows, given the splits of their batch, channels and positions.
fn windows(splits: &[AxisSplit], taps: usize) -> Windows {
    let positions = splits[2..].iter().chain(&splits[..1]).map(AxisSplit::largest).product();
    Windows { channels: splits[1].largest(), positions, row: splits[splits.len() - 1].largest(), taps }
}
