//! Fused programs are compared with the plain kernels, one primitive at a time, and their printed form with what is expected.

mod attention;
mod joins;
mod quantized;
mod rewrites;
mod windows;

use std::sync::atomic::AtomicBool;

use fastrand::Rng;
use popart_kernels::Isa;

use super::*;
use crate::ir::{Graph, Tensor};
use crate::passes::Patterns;
use crate::primitives::Function::{self, *};
use crate::primitives::{PadAxis, Primitive, Real, Reduction, SliceAxis};
use crate::program::Storage;
use crate::trace::{self, Settings};
use crate::types::{DataType, Dims, TensorData, TensorInfo};

/// A graph's outputs, and its printed program.
fn execute(cpu: &Cpu, graph: &Graph, inputs: &[TensorData], pool: &ThreadPool) -> (Vec<TensorData>, String) {
    let (executable, _) = cpu.compile(graph, pool).unwrap();
    let call = |it: &Executable, inputs: &[TensorData]| it.call(inputs, pool, &AtomicBool::new(false)).unwrap();
    // With no session to keep them, derived buffers become constants.
    let mut program = Program::clone(&executable.program);
    let planned = |program| Executable::new(program, &mut |_, it| kernels::kernel(it, pool), &|_, _| true).unwrap();
    for (id, buffer) in executable.program.buffers() {
        let Storage::Derived(derived) = &buffer.storage else { continue };
        let data = |&id: &crate::program::BufferId| {
            if let Storage::Constant(data) = &program[id].storage { data.clone() } else { unreachable!() }
        };
        let sources: Vec<_> = derived.sources.iter().map(data).collect();
        program[id].storage = Storage::Constant(call(&planned(derived.program.clone()), &sources).remove(0));
    }
    (call(&planned(Arc::new(program)), inputs), executable.program.to_string())
}

/// Makes random inputs and weights for a graph that is being traced.
pub struct Case {
    pub rng: Rng,
    /// Whether inputs have masked runs of zeros, outliers and values that aren't finite.
    pub is_awkward: bool,
    inputs: Vec<TensorData>,
}

impl Case {
    fn data(&mut self, shape: &[usize]) -> TensorData {
        TensorData::from_fn(TensorInfo::new(DataType::F32, shape), |_| self.rng.f64() * 2.0 - 1.0).unwrap()
    }

    pub fn input(&mut self, shape: &[usize]) -> Tensor {
        let mut data = self.data(shape);
        let values = data.as_slice_mut::<f32>().unwrap();
        for _ in 0..if self.is_awkward && !values.is_empty() { self.rng.usize(..4) } else { 0 } {
            let (at, kinds) =
                (self.rng.usize(..values.len()), [0.0, 0.0, 100.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
            let value = kinds[self.rng.usize(..kinds.len())];
            let end = if value == 0.0 { self.rng.usize(at..values.len()) } else { at };
            values[at..=end].fill(value);
        }
        self.feed(data)
    }

    fn feed(&mut self, data: TensorData) -> Tensor {
        self.inputs.push(data.clone());
        trace::input(&format!("x{}", self.inputs.len()), data.info().clone())
    }

    pub fn weight(&mut self, shape: &[usize]) -> Tensor {
        trace::constant(self.data(shape))
    }

    pub fn leaf(&mut self, shape: &[usize]) -> Tensor {
        if self.rng.bool() { self.input(shape) } else { self.weight(shape) }
    }
}

/// Checks a graph against the plain kernels and across numbers of threads. Gives the printed tasks that compute in each
/// run, [`abridged`].
pub fn check(seed: u64, body: impl FnOnce(&mut Case) -> Vec<Tensor>) -> Vec<String> {
    check_under(Patterns::default(), seed, body)
}

pub fn check_under(patterns: Patterns, seed: u64, body: impl FnOnce(&mut Case) -> Vec<Tensor>) -> Vec<String> {
    let mut case = Case { rng: Rng::with_seed(seed), is_awkward: false, inputs: Vec::new() };
    let name_outputs = || body(&mut case).into_iter().enumerate().for_each(|(i, y)| trace::output(&format!("y{i}"), y));
    let graph =
        trace::trace(Settings { expansion: trace::Expansion::All, ..Settings::default() }, name_outputs).unwrap();
    let isa = case.rng.choice(Isa::available().collect::<Vec<_>>()).unwrap();
    let run = |is_plain, threads| {
        execute(&Cpu::new(patterns.switches(), false, is_plain), &graph, &case.inputs, &ThreadPool::new(threads, isa))
    };
    let [(found, text), (threaded, _), (plain, _)] = [run(false, 1), run(false, 3), run(true, 1)];
    assert!(found == threaded, "seed {seed}: threads change the result");
    for (found, expected) in found.iter().zip(plain) {
        let [found, expected] = [found, &expected].map(|data| data.to_f64s().unwrap());
        let scale = expected.iter().filter(|x| x.is_finite()).fold(1.0, |scale, x| x.abs().max(scale));
        for (a, b) in found.into_iter().zip(expected) {
            assert!(
                a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() < 1e-4 * scale,
                "seed {seed}: {a} for {b} in\n{graph}{text}"
            );
        }
    }
    let tasks = text.lines().map(str::trim).filter_map(|line| line.split_once("  // "));
    let tasks = tasks.map(|(task, _)| task).filter(|task| !task.starts_with("once") && !task.contains("= Copy("));
    tasks.map(abridged).collect()
}

/// A task's right-hand side, with only the names of inputs. Numbers and packed sizes vary with the instruction set.
fn abridged(task: &str) -> String {
    let mut parts = task.split_once(" = ").unwrap().1.split('%');
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |text, part| {
        let (name, rest) = part.split_once(": ").unwrap();
        let mut rest = rest.split_once(']').unwrap().1;
        if rest.starts_with(" strides") {
            rest = rest.split_once(']').unwrap().1;
        }
        text + if name.starts_with('x') { name } else { "_" } + rest
    })
}

pub fn map<const N: usize>(function: Function, operands: [Tensor; N]) -> Tensor {
    trace::primitive(Primitive::Map(function), &operands)
}

pub fn number(value: f32) -> Tensor {
    trace::constant(ndarray::arr0(value))
}

fn shape_of(x: Tensor) -> Dims {
    x.info().shape().into()
}

fn matmul(a: Tensor, b: Tensor) -> Tensor {
    trace::primitive(Primitive::MatMul, &[a, b])
}

fn transpose(x: Tensor, order: &[usize]) -> Tensor {
    trace::primitive(Primitive::Transpose(order.into()), &[x])
}

fn reshape(x: Tensor, shape: &[usize]) -> Tensor {
    trace::primitive(Primitive::Reshape(shape.into()), &[x])
}

fn reduce(reduction: Reduction, x: Tensor, axes: &[usize]) -> Tensor {
    trace::primitive(Primitive::Reduce { reduction, axes: axes.into() }, &[x])
}

/// A random primitive of `x`, whose rank is three, and perhaps of an earlier tensor.
fn any_step(case: &mut Case, x: Tensor, earlier: &[Tensor]) -> Tensor {
    let (shape, axis) = (shape_of(x), case.rng.usize(..3));
    let mut order = [0, 1, 2];
    case.rng.shuffle(&mut order);
    let fits = |y: &&Tensor| shape_of(**y).iter().zip(&shape).all(|(&a, &b)| a == b || a == 1);
    let peer = match case.rng.u8(..6) {
        0 => number(0.25),
        1 => case.leaf(&shape[axis..]),
        _ => *case.rng.choice(earlier.iter().filter(fits).collect::<Vec<_>>()).unwrap_or(&x),
    };
    let primitive = match case.rng.u8(..20) {
        0..6 => {
            return map(
                [Add, Add, Sub, Mul, Max, Min][case.rng.usize(..6)],
                if case.rng.bool() { [x, peer] } else { [peer, x] },
            );
        }
        6 => return map(Select, [map(Less, [x, peer]), x, peer]),
        7 | 8 => Primitive::Map(Tanh),
        9 | 10 => Primitive::Transpose(order[..].into()),
        11 => Primitive::Reshape(order.iter().map(|&axis| shape[axis]).collect()),
        12 => {
            let mut axes: Vec<_> = shape.iter().map(|&length| SliceAxis::contiguous(0, length)).collect();
            let step = [1, -1, 2][case.rng.usize(..3)];
            axes[axis] = SliceAxis {
                start: shape[axis] / if step == 2 { usize::MAX } else { 2 },
                length: shape[axis] / 2,
                step,
            };
            Primitive::Slice(axes.into())
        }
        13 => return reduce(Reduction::Sum, x, &[[0, 2], [0, 1], [1, 2]][axis][case.rng.usize(..2)..]),
        14 if case.rng.bool() => Primitive::Softmax { axis, log: false },
        14 => Primitive::Normalize { epsilon: Real::new(0.5), centre: true },
        15 if x.info().elements() < 5000 => return trace::primitive(Primitive::Concat { axis }, &[x, map(Neg, [x])]),
        15 | 16 => {
            let pads = (0..3).map(|index| PadAxis { before: usize::from(index == axis), ..PadAxis::default() });
            return trace::primitive(Primitive::Pad(pads.collect()), &[x, number(0.5)]);
        }
        17 if shape[2] > 0 => return map(Tanh, [matmul(transpose(x, &[0, 2, 1]), map(Tanh, [x]))]),
        _ => {
            let columns = [1, 16, 70][axis];
            return matmul(x, map(Mul, [case.leaf(&[shape[2], columns]), number(0.2)]));
        }
    };
    trace::primitive(primitive, &[x])
}

fn any_graph(case: &mut Case) -> Vec<Tensor> {
    let shape = [[1, 2, 3], [0, 1, 5, 9, 33][case.rng.usize(..5)..][..1].repeat(3).try_into().unwrap(), [1, 7, 64]];
    let shape = shape.map(|lengths| lengths[case.rng.usize(..3)]);
    let mut tensors = vec![case.input(&shape), case.leaf(&shape)];
    for _ in 0..case.rng.usize(1..25) {
        let x = tensors[if case.rng.u8(..4) > 0 { tensors.len() - 1 } else { case.rng.usize(..tensors.len()) }];
        tensors.push(any_step(case, x, &tensors));
    }
    let last = tensors.pop();
    tensors.into_iter().filter(|_| case.rng.u8(..5) == 0).chain(last).collect()
}

#[test]
fn generated_graphs_match_the_plain_kernels() {
    for seed in 0..800 {
        check(seed, |case| {
            case.is_awkward = seed >= 400;
            any_graph(case)
        });
    }
}
