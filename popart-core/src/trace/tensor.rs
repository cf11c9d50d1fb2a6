//! What graph code can ask of a tensor.

use std::fmt;

use super::{constant, or_fail, recorder};
use crate::ir::{Handle, Kind, Node, Slot, Tensor};
use crate::types::{DataType, Dims, Error, TensorData, TensorInfo};

/// Its element type and shape, such as `f32[8, 3]`. It has no values until its graph runs.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.scalar(), recorder::describe(*self)) {
            (Some(scalar), _) => write!(f, "{}[]", scalar.default_type()),
            (_, Some(info)) => write!(f, "{info}"),
            (_, None) => f.write_str("a tensor of no open graph"),
        }
    }
}

impl Tensor {
    /// Its element type and shape.
    #[track_caller]
    pub fn info(self) -> TensorInfo {
        recorder::activate_for([self]);
        let info = match self.0 {
            Handle::Scalar(scalar) => Some(TensorInfo::new(scalar.default_type(), [])),
            _ => or_fail(recorder::inspect(self, |graph, id| graph.info(id).clone())),
        };
        info.unwrap_or_else(Slot::missing)
    }

    /// The type of its elements.
    #[track_caller]
    pub fn data_type(self) -> DataType {
        self.info().data_type()
    }

    /// The length of each axis.
    #[track_caller]
    pub fn shape(self) -> Vec<usize> {
        self.info().shape().to_vec()
    }

    /// How many axes it has.
    #[track_caller]
    pub fn rank(self) -> usize {
        self.info().rank()
    }

    /// The length of an axis, which counts from the end if it is negative.
    #[track_caller]
    pub fn dim(self, axis: i64) -> usize {
        let info = self.info();
        let index = usize::try_from(if axis < 0 { axis + info.rank() as i64 } else { axis }).ok();
        let length = index.and_then(|index| info.shape().get(index).copied());
        or_fail(length.ok_or_else(|| Error::new(format!("{info} has no axis {axis}")))).unwrap_or(0)
    }

    /// Gives it a name, under the enclosing `as "…"`s, by which a session can return it.
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        recorder::activate_for([self]);
        let tensor = self.typed(None);
        or_fail(recorder::with(|recorder| recorder.name(tensor, recorder.scoped(name))).flatten());
        tensor
    }

    /// Itself, unless it is a host scalar: that becomes a constant of `data_type`, or else of its default type.
    #[doc(hidden)]
    #[track_caller]
    pub fn typed(self, data_type: Option<DataType>) -> Self {
        let Some(scalar) = self.scalar() else { return self };
        or_fail(scalar.to_data(data_type.unwrap_or(scalar.default_type()))).map_or(Self::POISONED, constant)
    }

    #[track_caller]
    pub(crate) fn dims(self) -> Dims {
        self.info().shape().into()
    }

    /// The node that defines it, and that node's inputs.
    pub(crate) fn producer(self) -> Option<(Node, Vec<Self>)> {
        let Handle::Value { frame, .. } = self.0 else { return None };
        let node = recorder::inspect(self, |graph, id| graph.producer(id).cloned()).ok()??;
        let inputs = node.inputs.iter().map(|&id| frame.tensor(id)).collect();
        Some((node, inputs))
    }

    /// Its data, if a constant node defines it.
    pub(crate) fn literal(self) -> Option<TensorData> {
        self.key()?;
        let data = recorder::inspect(self, |graph, id| match &graph.producer(id)?.kind {
            Kind::Constant(data) => Some(data.clone()),
            _ => None,
        });
        data.ok()?
    }
}
