//! The numbers in a program that follow the lengths of its inputs, and moving them along a line.
//!
//! A number that isn't visited here never moves. That is safe, since a moved program is checked against a compiled one.

use std::sync::Arc;

use popart_kernels::Layout;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Action, Buffer, BufferId, Computation, Mask, Operation, Program, Storage, TaskId, Term};
use crate::primitives::Primitive;
use crate::types::{DataType, Dims, TensorData, TensorInfo};

/// Is shown a number, and gives the one to take its place.
type Visitor<'a> = &'a mut dyn FnMut(i64) -> i64;

/// Something with lengths, strides or other such numbers in it.
pub(crate) trait Sizes: Clone {
    /// Shows each of them, in an order that doesn't depend on them.
    fn visit(&mut self, visitor: Visitor<'_>);

    /// How much each number grows from here to `next`, if that has as many.
    fn slopes_to(&self, next: &Self) -> Option<Vec<i64>> {
        let [from, to] = [self, next].map(|it| {
            let mut numbers = Vec::new();
            it.clone().visit(&mut |number| *numbers.push_mut(number));
            numbers
        });
        (from.len() == to.len()).then(|| from.iter().zip(to).map(|(from, to)| to.wrapping_sub(*from)).collect())
    }

    /// It with each number moved by so many `steps` of its slope.
    fn moved(&self, slopes: &[i64], steps: i64) -> Self {
        let (mut moved, mut slopes) = (self.clone(), slopes.iter());
        moved.visit(&mut |number| number.wrapping_add(slopes.next().map_or(0, |slope| slope.wrapping_mul(steps))));
        moved
    }
}

/// How a program's numbers change from one length to the next.
pub struct Slopes {
    /// The buffers whose shapes change. A constant among them is a table, such as `0, 1, 2…`, that only grows at its end.
    shapes: Vec<(BufferId, Vec<i64>)>,
    /// The constants whose elements change.
    elements: Vec<(BufferId, Vec<i64>)>,
    /// Each with all the tasks that have that computation.
    computations: Vec<(Vec<TaskId>, Vec<i64>)>,
}

impl Slopes {
    /// The slopes between two programs, unless those plainly differ in more than their numbers.
    pub fn between(from: &Program, to: &Program) -> Option<Self> {
        (from.buffers.len() == to.buffers.len() && from.tasks.len() == to.tasks.len()).then_some(())?;
        let (mut shapes, mut elements, mut tasks) = (Vec::new(), Vec::new(), FxHashMap::<_, Vec<_>>::default());
        for ((id, from), to) in from.buffers().zip(&to.buffers) {
            match (&from.storage, &to.storage) {
                _ if from.info != to.info => shapes.push((id, from.info.slopes_to(&to.info)?)),
                (Storage::Constant(from), Storage::Constant(to)) if from != to => {
                    elements.push((id, from.slopes_to(to)?))
                }
                _ => {}
            }
        }
        // A derived buffer is made once, so neither it nor what it is made from may move.
        let moved: FxHashSet<_> = shapes.iter().chain(&elements).map(|(id, _)| *id).collect();
        for (id, buffer) in to.buffers() {
            if let Storage::Derived(derivation) = &buffer.storage {
                derivation.sources.iter().chain([&id]).all(|id| !moved.contains(id)).then_some(())?;
            }
        }
        for (number, (from, to)) in from.tasks.iter().zip(&to.tasks).enumerate() {
            if let (Action::Compute(from), Action::Compute(to)) = (&from.action, &to.action)
                && from != to
            {
                tasks.entry((from, to)).or_default().push(TaskId(number));
            }
        }
        let computations = tasks.into_iter().map(|((from, to), tasks)| Some((tasks, from.as_ref().slopes_to(to)?)));
        Some(Self { shapes, elements, computations: computations.collect::<Option<_>>()? })
    }

    /// Gives a program of this line the numbers that `longest` has when it is so many `steps` shorter.
    pub fn shorten(&self, longest: &Program, steps: i64, program: &mut Program) -> Option<()> {
        for (id, slopes) in &self.shapes {
            let Buffer { info, storage, .. } = longest.buffers.get(id.0)?;
            program[*id].info = info.moved(slopes, -steps);
            if let (Storage::Constant(table), info) = (storage, &program[*id].info) {
                let start = TensorData::from_bytes(info.clone(), table.bytes().get(..info.bytes())?);
                program[*id].storage = Storage::Constant(start.ok()?);
            }
        }
        for (id, slopes) in &self.elements {
            let Storage::Constant(data) = &longest.buffers.get(id.0)?.storage else { return None };
            program[*id].storage = Storage::Constant(data.moved(slopes, -steps));
        }
        for (tasks, slopes) in &self.computations {
            let Action::Compute(computation) = &longest.tasks.get(tasks[0].0)?.action else { return None };
            let moved = Arc::new(computation.as_ref().moved(slopes, -steps));
            for task in tasks {
                program.tasks.get_mut(task.0)?.action = Action::Compute(moved.clone());
            }
        }
        Some(())
    }

    /// The tasks whose computations change, in groups that have the same one.
    pub fn tasks(&self) -> impl Iterator<Item = &[TaskId]> {
        self.computations.iter().map(|(tasks, _)| &tasks[..])
    }
}

impl Sizes for usize {
    fn visit(&mut self, visitor: Visitor<'_>) {
        *self = visitor(*self as i64) as Self;
    }
}

impl Sizes for isize {
    fn visit(&mut self, visitor: Visitor<'_>) {
        *self = visitor(*self as i64) as Self;
    }
}

impl<T: Sizes> Sizes for Option<T> {
    fn visit(&mut self, visitor: Visitor<'_>) {
        self.iter_mut().for_each(|it| it.visit(visitor));
    }
}

impl<T: Sizes> Sizes for Vec<T> {
    fn visit(&mut self, visitor: Visitor<'_>) {
        self.iter_mut().for_each(|it| it.visit(visitor));
    }
}

impl Sizes for Dims {
    fn visit(&mut self, visitor: Visitor<'_>) {
        self.iter_mut().for_each(|length| length.visit(visitor));
    }
}

impl Sizes for TensorInfo {
    fn visit(&mut self, visitor: Visitor<'_>) {
        *self = self.with_shape(self.shape().iter().map(|&length| visitor(length as i64) as usize).collect::<Dims>());
    }
}

impl Sizes for Layout {
    fn visit(&mut self, visitor: Visitor<'_>) {
        self.offset.visit(visitor);
        for axis in &mut self.axes {
            axis.length.visit(visitor);
            axis.stride.visit(visitor);
        }
    }
}

/// Its elements, and not its shape.
impl Sizes for TensorData {
    fn visit(&mut self, visitor: Visitor<'_>) {
        let data_type = self.data_type();
        self.bytes_mut().into_iter().for_each(|bytes| visit_elements(data_type, bytes, visitor));
    }
}

/// Visits the whole numbers among elements of the types that hold lengths.
fn visit_elements(data_type: DataType, bytes: &mut [u8], visitor: Visitor<'_>) {
    use bytemuck::pod_read_unaligned as read;
    for element in bytes.chunks_exact_mut(data_type.size()) {
        match data_type {
            DataType::I64 => element.copy_from_slice(&visitor(read(element)).to_ne_bytes()),
            DataType::I32 => element.copy_from_slice(&(visitor(read::<i32>(element).into()) as i32).to_ne_bytes()),
            DataType::F32 if (read::<f32>(element) as i64 as f32).to_bits() == read::<u32>(element) => {
                element.copy_from_slice(&(visitor(read::<f32>(element) as i64) as f32).to_ne_bytes());
            }
            _ => {}
        }
    }
}

impl Sizes for Computation {
    fn visit(&mut self, visitor: Visitor<'_>) {
        self.operation.visit(visitor);
        self.views.iter_mut().for_each(|view| view.layout.visit(visitor));
        self.result.visit(visitor);
        for term in &mut self.formula.terms {
            if let Term::Constant(data_type, bytes) = term {
                visit_elements(*data_type, bytes, visitor);
            }
        }
    }
}

/// Convolutions of floats are left out, since their algorithms and packings don't follow lengths in a line.
impl Sizes for Operation {
    fn visit(&mut self, visitor: Visitor<'_>) {
        match self {
            Self::Reduce { shape, .. }
            | Self::Primitive(Primitive::Reshape(shape) | Primitive::Broadcast(shape) | Primitive::RandomBits(shape)) => {
                shape.visit(visitor)
            }
            Self::Primitive(Primitive::DynamicSlice { size, .. } | Primitive::Sort { count: Some(size), .. }) => {
                size.visit(visitor)
            }
            Self::Primitive(Primitive::Pad(axes)) => {
                axes.iter_mut().flat_map(|axis| [&mut axis.before, &mut axis.after]).for_each(|pad| pad.visit(visitor))
            }
            Self::MatMul { packed: Some(weights), .. } => weights.layout.visit(visitor),
            Self::IntegerConv { spec, .. } => {
                let lengths = [&mut spec.batch, &mut spec.channels, &mut spec.filters, &mut spec.groups];
                lengths.into_iter().chain(&mut spec.spatial).for_each(|it| it.visit(visitor))
            }
            Self::BlockMatMul(spec) => spec.rows.visit(visitor),
            Self::Attention(attention) => {
                attention.result.visit(visitor);
                for mask in &mut attention.masks {
                    if let Mask::Causal { ahead, .. } = mask {
                        ahead.visit(visitor);
                    }
                }
            }
            Self::Recurrence(spec) => [&mut spec.time, &mut spec.batch].into_iter().for_each(|it| it.visit(visitor)),
            _ => {}
        }
    }
}
