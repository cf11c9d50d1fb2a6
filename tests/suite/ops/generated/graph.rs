//! A random graph, which can be recorded with popart or evaluated naively.

use std::fmt;
use std::ops::Range;

use fastrand::Rng;
use popart::ops::zeros_like;
use popart::{
    DataType, Subgraph, Tensor, TensorData, TensorInfo, VariableKind, cond, constant, init, repeat, variable,
};

use super::reference::Array;
use super::step::Step;
use super::steps;
use crate::ops::{epsilon, typed, values};

/// The most elements that a step may be applied to.
const MAX_ELEMENTS: usize = 2500;

/// What a graph is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Any type, any op, and values at the edges.
    Values,
    /// Ordinary values, and only ops that keep them finite.
    Gradients,
}

/// Each tensor is computed from earlier ones. All have one element type.
pub struct Generated {
    pub kind: Kind,
    pub data_type: DataType,
    pub random: Rng,
    nodes: Vec<Node>,
    /// The tensors whose steps are recorded in a subgraph.
    enclosed: Option<(Range<usize>, Enclosure)>,
}

struct Node {
    source: Source,
    operands: Vec<usize>,
    value: Array,
}

enum Source {
    Input,
    Constant,
    Weight,
    Step(Step),
}

/// Something on the device that runs a body and gives what it does.
#[derive(Clone, Copy, Debug)]
enum Enclosure {
    Call,
    Branch,
    Loop,
}

impl Generated {
    pub fn new(kind: Kind, number: u64) -> Self {
        use DataType::{BF16, F16, F32, F64, I16};
        let mut random = Rng::with_seed(number);
        let types = if kind == Kind::Values { &[F32, F32, F32, F32, F64, F16, BF16, I16][..] } else { &[F32, F64] };
        let mut graph =
            Self { kind, data_type: *random.choice(types).unwrap(), random, nodes: Vec::new(), enclosed: None };
        let shape = graph.any_shape();
        graph.leaf(&shape, Source::Input);
        for _ in 0..graph.random.usize(2..14) {
            let small: Vec<_> =
                (0..graph.nodes.len()).filter(|&at| graph.nodes[at].value.len() <= MAX_ELEMENTS).collect();
            let latest = small.last().copied().filter(|_| graph.random.u8(..4) > 0);
            let x = latest.or_else(|| graph.random.choice(small)).unwrap();
            steps::add_any(&mut graph, x);
        }
        let start = graph.random.usize(..graph.nodes.len());
        let range = start..graph.random.usize(start..graph.nodes.len()) + 1;
        let enclosure = [Enclosure::Call, Enclosure::Branch, Enclosure::Loop].get(graph.random.usize(..9));
        Self { enclosed: enclosure.map(|&enclosure| (range, enclosure)), ..graph }
    }

    pub fn shape(&self, tensor: usize) -> Vec<usize> {
        self.nodes[tensor].value.shape().to_vec()
    }

    pub fn is_finite(&self, tensor: usize) -> bool {
        self.nodes[tensor].value.iter().all(|element| element.is_finite())
    }

    pub fn any_length(&mut self) -> usize {
        let lengths = [0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, 7, 8, 16, 17, 35];
        self.random.choice(lengths).unwrap()
    }

    fn any_shape(&mut self) -> Vec<usize> {
        let shape: Vec<_> =
            (0..self.random.choice([0, 1, 2, 2, 3, 3, 4, 4]).unwrap()).map(|_| self.any_length()).collect();
        if shape.iter().product::<usize>() <= MAX_ELEMENTS { shape } else { self.any_shape() }
    }

    /// A tensor of this shape: one that there is, a new one, or a view of either.
    pub fn operand(&mut self, shape: &[usize]) -> usize {
        let existing: Vec<_> = (0..self.nodes.len()).filter(|&at| self.nodes[at].value.shape() == shape).collect();
        match (self.random.choice(existing), self.random.u8(..10)) {
            (Some(existing), ..4) => existing,
            (_, ..2 | 4) => steps::add_view(self, shape),
            (_, 5) => self.leaf(shape, Source::Constant),
            (_, 6 | 7) => self.leaf(shape, Source::Weight),
            _ => self.leaf(shape, Source::Input),
        }
    }

    pub fn weight(&mut self, shape: &[usize]) -> usize {
        self.leaf(shape, Source::Weight)
    }

    fn leaf(&mut self, shape: &[usize], source: Source) -> usize {
        const EDGES: [f64; 10] =
            [0.0, -0.0, 1.0, 1.0, 100.0, -100.0, 65504.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
        // A weight is finite, since the CPU folds a convolution's scales into its filters.
        let is_edgy = self.kind == Kind::Values && !matches!(source, Source::Weight) && self.random.u8(..4) == 0;
        let value = Array::from_shape_simple_fn(shape, || match self.kind {
            _ if is_edgy && self.random.u8(..4) == 0 => self.random.choice(EDGES).unwrap(),
            Kind::Values => f64::from(self.random.i8(-12..=12)) / if self.data_type.is_float() { 4.0 } else { 1.0 },
            Kind::Gradients => self.random.f64() * 2.0 - 1.0,
        });
        self.nodes.push(Node { source, operands: Vec::new(), value: values(&typed(&value, self.data_type)) });
        self.nodes.len() - 1
    }

    pub fn push(&mut self, step: Step, operands: &[usize]) -> usize {
        let arrays: Vec<_> = operands.iter().map(|&at| self.nodes[at].value.clone()).collect();
        let value = self.stored((step.define)(&arrays));
        self.nodes.push(Node { source: Source::Step(step), operands: operands.to_vec(), value });
        self.nodes.len() - 1
    }

    /// Floats round, and integers wrap.
    fn stored(&self, exact: Array) -> Array {
        if self.data_type.is_float() {
            values(&typed(&exact, self.data_type))
        } else {
            exact.mapv(|x| (x as i64 as i16).into())
        }
    }

    pub fn inputs(&self) -> Vec<TensorData> {
        let inputs = self.nodes.iter().filter(|node| matches!(node.source, Source::Input));
        inputs.map(|node| typed(&node.value, self.data_type)).collect()
    }

    /// The tensors that no step reads.
    pub fn results(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|at| !self.nodes.iter().any(|node| node.operands.contains(at))).collect()
    }

    /// Records every tensor.
    pub fn record(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let mut inputs = inputs.iter();
        // Each step's tensor starts as zeros, which are what a branch that isn't taken gives.
        let leaf = |(index, Node { source, value, .. }): (usize, &Node)| {
            let data = typed(value, self.data_type);
            match source {
                Source::Input => *inputs.next().unwrap(),
                Source::Constant => constant(data),
                Source::Weight => variable(VariableKind::Weight, &format!("t{index}"), data.info().clone(), data),
                Source::Step(_) => zeros_like(constant(data)),
            }
        };
        let tensors: Vec<_> = self.nodes.iter().enumerate().map(leaf).collect();
        let Some((range, enclosure)) = self.enclosed.clone() else { return self.with_steps(0..tensors.len(), tensors) };
        let mut tensors = self.with_steps(0..range.start, tensors);
        let before = tensors[range.clone()].to_vec();
        let body = || self.with_steps(range.clone(), tensors.clone())[range.clone()].to_vec();
        let after = match enclosure {
            Enclosure::Call => Subgraph::new("part", &[], |_| body()).call(&[]),
            Enclosure::Loop => repeat(2, before, |_| body()),
            Enclosure::Branch => {
                let holds = variable(VariableKind::Buffer, "holds", TensorInfo::new(DataType::Bool, []), init::ones());
                cond(holds, body, || before)
            }
        };
        tensors[range.clone()].copy_from_slice(&after);
        self.with_steps(range.end..tensors.len(), tensors)
    }

    fn with_steps(&self, range: Range<usize>, mut tensors: Vec<Tensor>) -> Vec<Tensor> {
        for index in range {
            if let Node { source: Source::Step(step), operands, .. } = &self.nodes[index] {
                tensors[index] = (step.record)(&Vec::from_iter(operands.iter().map(|&at| tensors[at])));
            }
        }
        tensors
    }

    /// Every tensor by the definitions. In a trial, what goes into and comes out of arithmetic is off by a rounding error.
    pub fn evaluate(&self, trial: Option<u64>) -> Vec<Array> {
        let Some(trial) = trial.filter(|_| self.data_type.is_float()) else {
            return self.nodes.iter().map(|node| node.value.clone()).collect();
        };
        let (mut random, mut arrays) = (Rng::with_seed(trial), Vec::<Array>::new());
        for node in &self.nodes {
            let Source::Step(step) = &node.source else {
                arrays.push(node.value.clone());
                continue;
            };
            let mut disturb = |array: &Array, is_result: bool| {
                array.mapv(|x| match if trial < 2 && is_result { trial == 0 } else { random.bool() } {
                    _ if step.is_exact => x,
                    // The sign of a zero is open where zeros of both signs are added or compared.
                    is_up if x == 0.0 && is_result => {
                        if is_up {
                            0.0
                        } else {
                            -0.0
                        }
                    }
                    is_up => x * (1.0 + epsilon(self.data_type) * if is_up { 1.0 } else { -1.0 }),
                })
            };
            let operands: Vec<_> = node.operands.iter().map(|&at| disturb(&arrays[at], false)).collect();
            arrays.push(self.stored(disturb(&(step.define)(&operands), true)));
        }
        arrays
    }
}

impl fmt::Display for Generated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Node { source, operands, value }) in self.nodes.iter().enumerate() {
            let name = match source {
                Source::Input => "input",
                Source::Constant => "constant",
                Source::Weight => "weight",
                Source::Step(step) => &step.name,
            };
            writeln!(f, "    t{index}: {}{:?} = {name} of {operands:?}", self.data_type, value.shape())?;
        }
        writeln!(f, "    enclosed: {:?}", self.enclosed)
    }
}
