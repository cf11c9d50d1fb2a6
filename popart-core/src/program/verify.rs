//! The verifier. In a program that it accepts:
//!
//! - every buffer, task and function that is named exists, and a function calls only earlier ones;
//! - a condition is one `bool`, and a copy's two buffers are of one size;
//! - a task's writes all differ, and none is an input, a constant or a derived buffer;
//! - a computation's views lie within its reads, each of which an earlier task has written if it is a temporary;
//! - a computation's result follows from its operands, its terms from earlier ones, and its writes have their sizes;
//! - a buffer is derived from earlier buffers that no task writes.

use super::{Action, BufferId, Computation, Operation, Point, Program, Step, Storage, Strided, Task, Term, timeline};
use crate::primitives::Primitive;
use crate::types::{DataType, Error, Result, ensure};

impl Program {
    /// Checks that it is well formed. An error is a fault of the compiler.
    pub fn verify(&self) -> Result<()> {
        self.verify_all().map_err(|error| error.note("the compiled program is malformed"))
    }

    fn verify_all(&self) -> Result<()> {
        self.tasks.iter().try_for_each(|task| self.verify_task(task).map_err(|error| error.at(&task.origin)))?;
        let mut bodies = self.functions.iter().chain([&self.steps]).enumerate();
        bodies.try_for_each(|(functions, steps)| self.verify_steps(steps, functions))?;
        let mut is_written = vec![false; self.buffers.len()];
        for point in timeline(self) {
            let Point::Run(task) = point else { continue };
            let Task { action, reads, writes, origin, .. } = &self[task];
            let is_unwritten = |&id: &BufferId| self.is_temporary(id) && self[id].info.bytes() > 0 && !is_written[id.0];
            if matches!(action, Action::Compute(it) if reads.iter().take(it.views.len()).any(is_unwritten)) {
                return Err(Error::new("it reads a buffer that nothing has written").at(origin));
            }
            writes.iter().for_each(|id| is_written[id.0] = true);
        }
        for (id, buffer) in self.buffers() {
            let Storage::Derived(derivation) = &buffer.storage else { continue };
            let is_fixed = |source: &BufferId| *source < id && !is_written[source.0] && !self.is_temporary(*source);
            ensure!(derivation.sources.iter().all(is_fixed), "buffer {} is derived from one that changes", id.0);
        }
        Ok(())
    }

    fn is_temporary(&self, id: BufferId) -> bool {
        matches!(self[id].storage, Storage::Temporary)
    }

    /// `functions` is how many the steps may call.
    fn verify_steps(&self, steps: &[Step], functions: usize) -> Result<()> {
        for step in steps {
            if let Step::While(id, _) | Step::If(id, ..) = step {
                let info = self.buffers.get(id.0).map(|buffer| (buffer.info.data_type(), buffer.info.elements()));
                ensure!(info == Some((DataType::Bool, 1)), "a condition isn't one bool");
            }
            match step {
                Step::Run(task) => ensure!(task.0 < self.tasks.len(), "there is no task {}", task.0),
                Step::Call(function, _) => ensure!(*function < functions, "function {function} is called too early"),
                Step::Repeat(_, body) | Step::While(_, body) => self.verify_steps(body, functions)?,
                Step::If(_, a, b) => [a, b].into_iter().try_for_each(|body| self.verify_steps(body, functions))?,
            }
        }
        Ok(())
    }

    fn verify_task(&self, Task { action, reads, writes, .. }: &Task) -> Result<()> {
        ensure!(reads.iter().chain(writes).all(|id| id.0 < self.buffers.len()), "it names a buffer that isn't there");
        for (index, id) in writes.iter().enumerate() {
            let is_writable =
                matches!(self[*id].storage, Storage::Temporary | Storage::Output(_) | Storage::Variable { .. });
            ensure!(is_writable && !writes[..index].contains(id), "it can't write buffer {}", id.0);
        }
        let bytes = |ids: &[BufferId]| ids.iter().map(|&id| self[id].info.bytes()).collect::<Vec<_>>();
        match action {
            Action::Copy => ensure!(reads.len() == 1 && bytes(reads) == bytes(writes), "it copies between sizes"),
            Action::Compute(computation) => {
                let (views, sizes) = (&computation.views, written_bytes(computation)?);
                let fits = views.len() <= reads.len() && views.iter().zip(bytes(reads)).all(lies_within);
                ensure!(fits, "a view reaches beyond its buffer");
                ensure!(bytes(writes).starts_with(&sizes), "it gives {sizes:?} bytes, but writes {:?}", bytes(writes));
            }
            Action::Custom(_) | Action::Host(_) => {}
        }
        Ok(())
    }
}

fn lies_within((view, bytes): (&Strided, usize)) -> bool {
    let reaches = view.layout.axes.iter().map(|axis| (axis.length as i128 - 1) * axis.stride as i128);
    let (back, forward) = reaches.fold((0, 0), |(back, forward), it| (back + it.min(0), forward + it.max(0)));
    let (first, elements) = (view.layout.offset as i128, (bytes / view.data_type.size()) as i128);
    view.layout.count() == 0 || (first + back >= 0 && first + forward < elements)
}

/// The size of each of a computation's results, if its types and shapes agree.
fn written_bytes(computation: &Computation) -> Result<Vec<usize>> {
    let Computation { operation, views, result, formula, .. } = computation;
    let mut types = Vec::<DataType>::new();
    let length =
        if let Operation::Reduce { shape, .. } = operation { shape.iter().product() } else { result.elements() };
    for term in &formula.terms {
        let data_type = match term {
            Term::Read(index) => views.get(*index).filter(|it| it.layout.count() == length).map(|it| it.data_type),
            Term::Root => Some(result.data_type()),
            Term::Constant(data_type, bytes) => Some(*data_type).filter(|it| it.size() == bytes.len()),
            Term::Apply(function, operands) => {
                let operands: Option<Vec<_>> = operands.iter().map(|&operand| types.get(operand).copied()).collect();
                operands.and_then(|operands| function.result(&operands))
            }
        };
        types.push(data_type.ok_or_else(|| Error::new(format!("{term:?} doesn't follow from its operands")))?);
    }
    ensure!(formula.outputs.iter().all(|&output| output < types.len()), "an output isn't a term");

    // A GEMM's operands may differ in type, so it is their shapes that must agree.
    let as_result = |view: &Strided| view.info().with_data_type(result.data_type());
    let expected = match (operation, computation.operands()) {
        (Operation::Primitive(primitive), operands) => {
            primitive.infer(&Vec::from_iter(operands.iter().map(Strided::info)))?
        }
        (Operation::Reduce { reduction, shape, axes }, []) if let [output] = formula.outputs[..] => {
            let operand = result.with_shape(shape).with_data_type(types[output]);
            Primitive::Reduce { reduction: *reduction, axes: axes.clone() }.infer(&[operand])?
        }
        (Operation::MatMul { packed, .. }, [left, right]) => {
            Primitive::MatMul.infer(&[left, packed.as_ref().unwrap_or(right)].map(as_result))?
        }
        (Operation::Attention(attention), [_, _, _, ..]) => result.with_shape([attention.result.count()]),
        (Operation::Recurrence(spec), [_, _, _, _] | [_, _, _, _, _]) => result.with_shape(spec.result_shape()),
        (Operation::Conv { spec, .. }, [_, _]) => result.with_shape(spec.output_shape()),
        (Operation::IntegerConv { spec, sums, .. }, [_, _, _, _, _, _, _, ..]) => {
            result.with_shape(spec.output_shape()).with_data_type(sums.data_type())
        }
        (Operation::BlockMatMul(spec), [_, _, _] | [_, _, _, _]) => result.with_shape([spec.rows, spec.columns]),
        (Operation::GatherPacked { table, wrap, .. }, [_, indices]) => {
            Primitive::Gather { wrap: *wrap }.infer(&[table.clone(), indices.info()])?
        }
        (Operation::PackMatrix { packing, .. }, [_]) => result.with_shape([packing.bytes()]),
        (Operation::PackFilters(packing), [_]) => result.with_shape([packing.bytes()]),
        (Operation::Map, []) | (Operation::Window(..) | Operation::Planar(..), [_] | [_, _]) => result.clone(),
        (_, operands) => return Err(Error::new(format!("{operation} can't take {} operands", operands.len()))),
    };
    ensure!(expected.bytes() == result.bytes(), "it gives {result}, but its operands make {expected}");
    Ok(match operation {
        _ if formula.terms.is_empty() => vec![result.bytes()],
        Operation::Reduce { .. } => vec![result.bytes()],
        _ => formula.outputs.iter().map(|&output| length * types[output].size()).collect(),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::primitives::Function;
    use crate::program::{Derivation, TaskId};
    use crate::types::{Origin, TensorInfo};

    /// Negates buffer 0, an input, into buffer 2, and copies that to buffer 1, an output.
    fn program() -> Program {
        let (mut program, origin) = (Program::default(), Origin::here("negative"));
        let infos = [TensorInfo::new(DataType::F32, [4])];
        let [x, y] =
            [Storage::Input(0), Storage::Output(0)].map(|it| program.buffer(infos[0].clone(), it, &origin).buffer);
        let computation = Computation::plain(&Primitive::Map(Function::Neg), &infos, &infos[0]);
        let negated = program.run_into(Action::Compute(Arc::new(computation)), vec![x], &infos, &origin);
        program.copy(negated[0].buffer, y, &origin);
        program
    }

    fn computation(program: &mut Program) -> &mut Computation {
        let Action::Compute(computation) = &mut program.tasks[0].action else { unreachable!() };
        Arc::make_mut(computation)
    }

    #[test]
    fn each_broken_invariant_is_found() {
        program().verify().unwrap();
        type Damage = fn(&mut Program);
        let faults: [(Damage, &str); _] = [
            (|it| it.steps.push(Step::Run(TaskId(2))), "no task 2"),
            (|it| it.functions.push(vec![Step::Call(0, Default::default())]), "called too early"),
            (|it| it.steps.push(Step::While(BufferId(0), Vec::new())), "isn't one bool"),
            (|it| it.tasks[1].reads[0] = BufferId(3), "isn't there"),
            (|it| it.tasks[1].writes[0] = BufferId(0), "can't write buffer 0"),
            (|it| it.buffers[1].info = TensorInfo::new(DataType::F32, [5]), "between sizes"),
            (|it| it.tasks[0].reads[0] = BufferId(2), "nothing has written"),
            (|it| computation(it).views[0].layout.offset = 1, "beyond its buffer"),
            (|it| computation(it).formula.terms[1] = Term::Apply(Function::Not, [0][..].into()), "doesn't follow"),
            (|it| computation(it).formula.outputs[0] = 2, "isn't a term"),
            (|it| it.buffers[2].info = TensorInfo::new(DataType::F32, [3]), "but writes [12]"),
            (
                |it| {
                    it.buffers[0].storage =
                        Storage::Derived(Derivation { sources: vec![BufferId(2)], program: Arc::default() })
                },
                "one that changes",
            ),
        ];
        for (fault, message) in faults {
            let mut program = program();
            fault(&mut program);
            let error = program.verify().expect_err(message).to_string();
            assert!(error.contains(message), "{message}: {error}");
        }
    }
}
