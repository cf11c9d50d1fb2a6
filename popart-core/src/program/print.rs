//! A program's printed form: one task a line, with the types and shapes of its operands, and then its source.
//!
//! Inputs, outputs and variables go by their names, and other buffers by their numbers. A line that starts with `once`
//! makes a derived buffer, and runs only when the weights have changed.

use std::fmt::{self, Display, Formatter};
use std::hash::BuildHasher;

use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::quantized::{BlockSpec, Sums, Zeros};
use popart_kernels::{Layout, WindowAxis};
use rustc_hash::FxBuildHasher;

use super::{
    Action, Attention, BufferId, Computation, Epilogue, Mask, Operation, Program, Step, Storage, Strided, Task, Term,
};
use crate::primitives::{Pass, Primitive, Real};
use crate::types::{DataType, Origin, Result, Source, TensorData, TensorInfo};

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Exporters name tensors with numbers, which must not be taken for those of temporaries.
        let is_plain = |name: &str| {
            !name.starts_with(char::is_numeric) && name.chars().all(|it| it.is_alphanumeric() || "_./".contains(it))
        };
        let name = |id: BufferId| match self[id].name.as_ref().filter(|_| self[id].storage != Storage::Temporary) {
            Some(name) if is_plain(name) => format!("%{name}"),
            Some(name) => format!("%{name:?}"),
            None => format!("%{}", id.0),
        };
        let main = Printer { program: self, name: &name };
        let ports = |is_port: fn(&Storage) -> bool| {
            list(self.buffers().filter(|(_, buffer)| is_port(&buffer.storage)).map(|(id, _)| main.typed(id)))
        };
        let [inputs, outputs] =
            [ports(|it| matches!(it, Storage::Input(_))), ports(|it| matches!(it, Storage::Output(_)))];
        writeln!(f, "program {:016x}({inputs}) -> ({outputs}) {{", FxBuildHasher.hash_one(self))?;
        for (id, buffer) in self.buffers() {
            let Storage::Derived(derivation) = &buffer.storage else { continue };
            let name = |inner: BufferId| match derivation.program[inner].storage {
                Storage::Input(index) => name(derivation.sources[index]),
                Storage::Output(_) => name(id),
                _ => format!("%{}.{}", id.0, inner.0),
            };
            let printer = Printer { program: &derivation.program, name: &name };
            for task in &derivation.program.tasks {
                writeln!(f, "    once {}  // {}", printer.task(task), source(&buffer.origin))?;
            }
        }
        for (number, steps) in self.functions.iter().enumerate() {
            main.block(f, &format!("function {number}"), steps, 1)?;
        }
        main.steps(f, &self.steps, 1)?;
        f.write_str("}")
    }
}

struct Printer<'a> {
    program: &'a Program,
    name: &'a dyn Fn(BufferId) -> String,
}

impl Printer<'_> {
    fn steps(&self, f: &mut Formatter<'_>, steps: &[Step], depth: usize) -> fmt::Result {
        let indent = "    ".repeat(depth);
        steps.iter().try_for_each(|step| match step {
            Step::Run(id) => {
                let task = &self.program[*id];
                let origins = if task.fused.is_empty() { std::slice::from_ref(&task.origin) } else { &task.fused };
                let mut sources: Vec<_> = origins.iter().map(source).collect();
                sources.dedup();
                writeln!(f, "{indent}{}  // {}", self.task(task), sources.join(", "))
            }
            Step::Repeat(count, body) => self.block(f, &format!("repeat {count}"), body, depth),
            Step::While(condition, body) => self.block(f, &format!("while {}", (self.name)(*condition)), body, depth),
            Step::If(condition, then, otherwise) => {
                self.block(f, &format!("if {}", (self.name)(*condition)), then, depth)?;
                self.block(f, "else", otherwise, depth)
            }
            Step::Call(function, _) => writeln!(f, "{indent}call {function}"),
        })
    }

    fn block(&self, f: &mut Formatter<'_>, heading: &str, steps: &[Step], depth: usize) -> fmt::Result {
        let indent = "    ".repeat(depth);
        writeln!(f, "{indent}{heading} {{")?;
        self.steps(f, steps, depth + 1)?;
        writeln!(f, "{indent}}}")
    }

    fn typed(&self, id: BufferId) -> String {
        format!("{}: {}", (self.name)(id), self.program[id].info)
    }

    fn task(&self, task: &Task) -> String {
        let [reads, writes] = [&task.reads, &task.writes].map(|ids| list(ids.iter().map(|&id| self.typed(id))));
        let work = match &task.action {
            Action::Compute(computation) => self.computation(computation, &task.reads),
            Action::Custom(custom) => format!("Custom<{}>({reads})", custom.name.escape_debug()),
            Action::Copy => format!("Copy({reads})"),
            Action::Host(request) => format!("Host<{request:?}>({reads})"),
        };
        if writes.is_empty() { work } else { format!("{writes} = {work}") }
    }

    /// One expression for each write. A term that is used more than once is named, and defined after `where`.
    fn computation(&self, computation: &Computation, reads: &[BufferId]) -> String {
        let Computation { operation, views, epilogue: Epilogue { bias, addend, clamp }, formula, .. } = computation;
        let read = |index: usize| format!("{}: {}", (self.name)(reads[index]), view(&views[index]));
        let mut root = format!("{operation}({})", list((0..computation.operands().len()).map(read)));
        root = bias.iter().chain(addend).fold(root, |sums, &index| format!("{sums} + {}", read(index)));
        root = clamp.iter().fold(root, |sums, [low, high]| format!("Clamp({sums}, {low:?}, {high:?})"));

        let mut uses = vec![0; formula.terms.len()];
        let operands = formula.terms.iter().flat_map(|term| if let Term::Apply(_, it) = term { &it[..] } else { &[] });
        operands.chain(&formula.outputs).for_each(|&term| uses[term] += 1);
        let (mut texts, mut shared) = (Vec::<String>::new(), Vec::new());
        for (term, uses) in formula.terms.iter().zip(uses) {
            let text = match term {
                Term::Read(index) => read(*index),
                Term::Root => root.clone(),
                Term::Constant(data_type, bytes) => {
                    constant(*data_type, bytes).unwrap_or_else(|_| format!("{bytes:?}"))
                }
                Term::Apply(function, operands) => {
                    format!("{function:?}({})", list(operands.iter().map(|&operand| texts[operand].clone())))
                }
            };
            if uses > 1 && matches!(term, Term::Root | Term::Apply(..)) {
                texts.push(format!("${}", shared.len()));
                shared.push(format!("${} = {text}", shared.len()));
            } else {
                texts.push(text);
            }
        }
        let outputs = list(formula.outputs.iter().map(|&output| texts[output].clone()));
        let expression = match operation {
            Operation::Reduce { .. } => format!("{operation}({outputs})"),
            _ if formula.terms.is_empty() => root,
            _ => outputs,
        };
        if shared.is_empty() { expression } else { format!("{expression} where {}", shared.join(", ")) }
    }
}

impl Display for Operation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bf16 = |is_on: &bool| if *is_on { ", bf16" } else { "" };
        match self {
            Self::Map => f.write_str("Map"),
            Self::Reduce { reduction, axes, .. } => write!(f, "Reduce<{reduction:?}, axes {axes:?}>"),
            // A reshape is a task only where it has to copy.
            Self::Primitive(Primitive::Reshape(_)) => f.write_str("Contiguous"),
            Self::Primitive(primitive) => write!(f, "{primitive:?}"),
            Self::MatMul { bf16_products, packed } => {
                write!(f, "MatMul<{}{}>", if packed.is_some() { "packed" } else { "unpacked" }, bf16(bf16_products))
            }
            Self::Attention(Attention { scale, masks, bf16_products, .. }) => {
                let masks: String = masks.iter().map(mask).collect();
                write!(f, "Attention<scale {:?}{masks}{}>", scale.get() as f32, bf16(bf16_products))
            }
            Self::Recurrence(spec) => {
                let pass =
                    if spec.layer.pass == Pass::Forward { String::new() } else { format!(", {:?}", spec.layer.pass) };
                write!(
                    f,
                    "Recurrence<{:?}{}{pass}>",
                    spec.layer.cell,
                    if spec.layer.reverse { ", reverse" } else { "" }
                )
            }
            Self::Conv { spec, algorithm, bf16_products } => {
                write!(f, "Conv<NHWC, {algorithm:?}, {}{}>", geometry(spec), bf16(bf16_products))
            }
            Self::IntegerConv { spec, sums, packed } => {
                let is_product = spec.window.iter().all(|it| it.size == 1 && it.stride == 1);
                let geometry = if is_product { format!("groups {}", spec.groups) } else { geometry(spec) };
                write!(f, "IntegerConv<NHWC, {geometry}, {}packed", if packed.is_some() { "" } else { "un" })?;
                match sums {
                    Sums::Requantized { zero, least, most, residual, .. } => {
                        write!(
                            f,
                            ", zero {zero}, clamp {least}:{most}{}>",
                            if residual.is_some() { ", residual" } else { "" }
                        )
                    }
                    _ => f.write_str(">"),
                }
            }
            Self::BlockMatMul(BlockSpec { code, block_size, zeros, quantizes_left, .. }) => {
                let zero = if let Zeros::Shared(zero) = zeros { format!(", zero {zero}") } else { String::new() };
                let left = if *quantizes_left { "i8" } else { "f32" };
                write!(f, "BlockMatMul<{left} by {} bits, blocks of {block_size}{zero}>", code.bits)
            }
            Self::GatherPacked { .. } => f.write_str("GatherPacked"),
            Self::Window(op, spec) => write!(f, "{op:?}<NHWC, {}>", geometry(spec)),
            Self::Planar(None, spec) => write!(f, "Conv<NCHW, {}>", geometry(spec)),
            Self::Planar(Some(reduction), spec) => write!(f, "Pool({reduction:?})<NCHW, {}>", geometry(spec)),
            Self::PackMatrix { .. } => f.write_str("PackMatrix"),
            Self::PackFilters(_) => f.write_str("PackFilters"),
        }
    }
}

fn constant(data_type: DataType, bytes: &[u8]) -> Result<String> {
    let element = TensorData::from_bytes(TensorInfo::new(data_type, []), bytes)?;
    Ok(if data_type.is_float() { format!("{:?}", Real::new(element.to_f64s()?[0])) } else { element.to_string() })
}

fn mask(mask: &Mask) -> String {
    match mask {
        Mask::Add => ", add mask".into(),
        Mask::Select { keeps, fill } => format!(", {fill:?} where mask is {}", !keeps),
        Mask::Causal { ahead, window, .. } => {
            let window = window.map(|window| format!(", window {window}")).unwrap_or_default();
            format!(", causal from {}{window}", ahead.map_or("offset".into(), |ahead| ahead.to_string()))
        }
    }
}

fn geometry(ConvSpec { window, groups, .. }: &ConvSpec) -> String {
    let each = |part: fn(&WindowAxis) -> String| window.iter().map(part).collect::<Vec<_>>().join("x");
    let (size, stride) = (each(|axis| axis.size.to_string()), each(|axis| axis.stride.to_string()));
    let (dilation, padding) = (each(|it| it.dilation.to_string()), each(|it| format!("{}:{}", it.before, it.after)));
    format!("{size}, stride {stride}, dilation {dilation}, padding {padding}, groups {groups}")
}

/// A view's type and shape, and its strides and offset unless those go without saying.
fn view(view: &Strided) -> String {
    let Layout { offset, axes } = &view.layout;
    let strides: Vec<_> = axes.iter().map(|axis| axis.stride).collect();
    let strides = if view.layout.is_contiguous() { String::new() } else { format!(" strides {strides:?}") };
    format!("{}{strides}{}", view.info(), if *offset == 0 { String::new() } else { format!(" offset {offset}") })
}

fn source(origin: &Origin) -> String {
    let text = match &origin.source {
        Source::Code(location) if !origin.op.is_empty() => format!("{} at {location}", origin.op),
        source => source.to_string(),
    };
    // A name from a file may hold anything, and a task has one line.
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
