//! Runs the table of cases: values against NumPy's and PyTorch's, and gradients against finite differences.

use std::path::Path;

use popart::ndarray::ArrayD;
use popart::ops::sum;
use popart::{DataType, Device, GradientCheck, Result, Tensor, TensorData, grad};
// Nothing public lists the ops.
use popart_core::ir::Schema;
use popart_core::trace::registered_ops;

use super::cases::{CASES, TESTED_ELSEWHERE};
use super::{Setting, assert_no_faults, epsilon, is_near, settings, sweep, typed, values};

pub struct Case {
    /// The Python whose result it must give, if there is any.
    pub reference: &'static [&'static str],
    /// Its inputs' names in `references.txt`.
    pub inputs: &'static [&'static str],
    /// Its Rust, which starts with the name of the op's function or type.
    pub source: &'static str,
    pub body: fn(&[Tensor]) -> Vec<Tensor>,
}

/// What an op's function gives.
pub trait Results {
    fn list(self) -> Vec<Tensor>;
}

macro_rules! results {
    ($($type:ty),*) => {$(
        impl Results for $type {
            fn list(self) -> Vec<Tensor> {
                <[Tensor; _]>::from(self).into()
            }
        }
    )*};
}

results!((Tensor, Tensor), (Tensor, Tensor, Tensor));

impl Results for Tensor {
    fn list(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl Results for Vec<Tensor> {
    fn list(self) -> Vec<Tensor> {
        self
    }
}

/// The arrays that `references.txt` has under a key, with floats as `float`.
fn arrays(key: &str, float: DataType) -> Vec<TensorData> {
    fn numbers<T: std::str::FromStr>(list: &str) -> Vec<T> {
        list.split(['[', ']', ',', ' ']).filter_map(|number| number.parse().ok()).collect()
    }
    let parse = |line: &str| {
        let [name, shape, elements] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("a bad line: {line}") };
        let data_type = *DataType::ALL.iter().find(|data_type| data_type.name() == name).unwrap();
        let values = ArrayD::from_shape_vec(numbers::<usize>(shape), numbers(elements)).unwrap();
        typed(&values, if data_type.is_float() { float } else { data_type })
    };
    let lines = include_str!("references.txt").lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix('\t'));
    let arrays: Vec<_> = lines.map(parse).collect();
    assert!(!arrays.is_empty(), "references.txt has no `{key}`: run scripts/op_references.py");
    arrays
}

impl Case {
    fn op(&self) -> &str {
        self.source.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
    }

    pub fn inputs(&self, float: DataType) -> Vec<TensorData> {
        self.inputs.iter().flat_map(|name| arrays(name, float)).collect()
    }

    fn has_floats(&self) -> bool {
        self.inputs(DataType::F64).iter().any(|input| input.data_type().is_float())
    }

    /// What it should give when its float inputs are of type `float`: with the right types, and as exactly as is known.
    fn expected(&self, float: DataType) -> Result<[Vec<TensorData>; 2]> {
        let Some(python) = self.reference.first() else {
            let [.., plain, _] = settings();
            return plain.run(&self.inputs(float), self.body).map(|results| [results.clone(), results]);
        };
        let float = if self.has_floats() { float } else { DataType::F64 };
        Ok([float, DataType::F64].map(|float| arrays(&format!("= {python}"), float)))
    }

    /// What is wrong with its values when its float inputs are of type `float`.
    fn value_fault(&self, setting: &Setting, float: DataType) -> Option<String> {
        let agree = |(found, exact): (&TensorData, &TensorData)| {
            let exact = values(exact);
            let largest = exact.iter().filter(|it| it.is_finite()).fold(1.0, |largest, it| it.abs().max(largest));
            let allowed = (3.0 * epsilon(found.data_type())).max(1e-9) * largest;
            values(found).iter().zip(&exact).all(|(&found, &exact)| is_near(found, exact, allowed))
        };
        let fault = match (setting.run(&self.inputs(float), self.body), self.expected(float)) {
            (Err(error), _) | (_, Err(error)) => error.to_string(),
            (Ok(found), Ok([typed, _]))
                if !found.iter().map(TensorData::info).eq(typed.iter().map(TensorData::info)) =>
            {
                format!("{found:?}, not {typed:?}")
            }
            (Ok(found), Ok([_, exact])) if found.iter().zip(&exact).all(agree) => return None,
            (Ok(found), Ok([_, exact])) => {
                format!(
                    "{:?}, not {:?}",
                    Vec::from_iter(found.iter().map(values)),
                    Vec::from_iter(exact.iter().map(values))
                )
            }
        };
        Some(format!("{} in {float} on the {}: {fault}", self.source, setting.name))
    }

    /// What is wrong with the gradients of `function`, which is given its results and its inputs.
    fn gradient_fault(
        &self,
        device: &Device,
        float: DataType,
        function: fn(Vec<Tensor>, Vec<Tensor>) -> Vec<Tensor>,
    ) -> Option<String> {
        let check = GradientCheck::from_fn(|inputs: Vec<Tensor>| function((self.body)(&inputs), inputs)).device(device);
        check.run(self.inputs(float)).err().map(|error| format!("{} in {float}: {error}", self.source))
    }
}

fn differentiable() -> impl Iterator<Item = &'static Case> {
    let schemas = registered_ops();
    let is_opted_out = move |op: &str| schemas.iter().any(|it| it.no_grad && [it.name, it.function].contains(&op));
    CASES.iter().filter(move |case| !is_opted_out(case.op()) && case.has_floats())
}

#[test]
fn ops_give_what_numpy_and_pytorch_do_on_both_devices() {
    let [cpu, ipu, plain, _] = &settings();
    let runs = [
        (plain, DataType::F64),
        (cpu, DataType::F32),
        (ipu, DataType::F32),
        (cpu, DataType::F16),
        (ipu, DataType::F16),
        (cpu, DataType::BF16),
    ];
    assert_no_faults(
        CASES.iter().filter_map(|case| runs.iter().find_map(|&(setting, float)| case.value_fault(setting, float))),
    );
}

#[test]
fn every_built_in_op_has_a_line() {
    let is_listed = |it: &Schema| {
        let has_line = |case: &Case| [it.name, it.function].contains(&case.op()) && (it.no_grad || case.has_floats());
        let is_elsewhere = |(place, _): &(&str, &str)| Path::new(it.declared_at.0).iter().any(|part| part == *place);
        CASES.iter().any(has_line) || TESTED_ELSEWHERE.iter().any(is_elsewhere)
    };
    let built_in: Vec<_> = registered_ops().into_iter().filter(|it| it.declared_at.0.contains("popart-core")).collect();
    assert!(built_in.iter().any(|it| it.function == "add"), "the built-in ops weren't found");
    let missing = built_in.into_iter().filter(|it| !is_listed(it));
    assert_no_faults(
        missing.map(|it| format!("{} needs a line in cases.rs, with floats unless it is `no_grad`", it.function)),
    );
}

#[test]
fn every_public_op_has_a_row_in_the_sweep() {
    let functions = include_str!("../../../api.txt").lines().filter_map(|it| it.strip_prefix("popart::ops: pub fn "));
    let names: Vec<_> = functions.filter_map(|signature| signature.split(['(', '<']).next()).collect();
    assert!(names.contains(&"add"), "the public ops weren't found");
    // These exchange data with the host or with other replicas, and compute nothing that a peer could.
    let transfers = ["host_", "remote_", "print_tensor", "all_gather", "all_reduce", "reduce_scatter", "replica_index"];
    let computations = names.into_iter().filter(|name| !transfers.iter().any(|start| name.starts_with(start)));
    let missing = computations.filter(|&name| sweep::ROWS.iter().all(|row| row.op() != name));
    assert_no_faults(missing.map(|name| format!("{name} needs a row in benches/sweep/rows.rs")));
}

#[test]
fn gradients_match_finite_differences() {
    let [cpu, ipu] = &crate::common::devices();
    let runs = [(cpu, DataType::F64), (cpu, DataType::F32), (ipu, DataType::F32), (cpu, DataType::F16)];
    let fault =
        |case: &Case| runs.iter().find_map(|&(device, float)| case.gradient_fault(device, float, |results, _| results));
    assert_no_faults(differentiable().filter_map(fault));
}

#[test]
fn second_derivatives_match_finite_differences() {
    fn gradients(mut results: Vec<Tensor>, mut inputs: Vec<Tensor>) -> Vec<Tensor> {
        [&mut results, &mut inputs].into_iter().for_each(|tensors| tensors.retain(|it| it.data_type().is_float()));
        grad(results.into_iter().map(|y| sum(y * (y + 1))).reduce(|a, b| a + b).unwrap(), inputs)
    }
    let cpu = Device::cpu();
    assert_no_faults(differentiable().filter_map(|case| case.gradient_fault(&cpu, DataType::F64, gradients)));
}
