//! Checking arrays against the weights and inputs that they are meant for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Arrays;
use super::quantized::{find_layout, parts, restore_floats, weights_of};
use crate::ir::{Variable, VariableKind};
use crate::primitives::{Function, Primitive, Reduction};
use crate::training::matches;
use crate::types::{DataType, Error, Result, TensorData, TensorInfo, bail, near_miss};

/// Finding a near miss reads every name, so only this many are looked for.
const MAX_HINTS: usize = 16;

/// Where some weights come from, and which they may leave out.
#[derive(Clone)]
pub(super) struct Supply {
    /// A file's floats may have another width than the model's.
    pub file: Option<PathBuf>,
    /// Patterns for the weights that may be missing.
    pub optional: Vec<String>,
    /// What is known to be wrong with the rest of the file.
    pub faults: Vec<String>,
    /// Whether a weight that is `sharded` may come whole. A checkpoint's may not, since its optimiser's state would too.
    pub may_shard: bool,
}

pub(super) fn is_saved(variable: &Variable) -> bool {
    matches!(variable.kind, VariableKind::Weight | VariableKind::Buffer)
}

impl Supply {
    /// Any of the weights, from memory.
    pub fn partial() -> Self {
        Self { file: None, optional: vec!["*".into()], faults: Vec::new(), may_shard: true }
    }

    pub fn may_lack(&self, weight: &str) -> bool {
        self.optional.iter().any(|pattern| matches(pattern, weight))
    }

    /// The arrays in the types of `variables`, or one error that lists everything which keeps them from fitting.
    ///
    /// A matrix may come as floats or as the parts of any layout, however the session holds it.
    pub fn fit(&self, mut arrays: Arrays, variables: &[Arc<Variable>]) -> Result<Arrays> {
        let mut wanted = BTreeMap::new();
        for variable in variables.iter().filter(|it| is_saved(it)) {
            let (given, own) = (find_layout(&arrays, variable), variable.init.part_of.as_deref());
            let (name, info) = match given {
                _ if let Some(spread) = variable.per_group() => {
                    let whole = arrays.find(&variable.name).filter(|it| it.shape() == variable.unsharded().shape());
                    if let Some((weight, axis)) = whole.zip(variable.shard_axis()).filter(|_| self.may_shard) {
                        arrays.insert(&*variable.name, spread.shards(weight, axis)?);
                    }
                    (&variable.name, variable.whole())
                }
                Some(given) if own.is_some_and(|own| (own.names(), own.infos()) == (given.names(), given.infos())) => {
                    (&variable.name, &variable.info)
                }
                _ => {
                    given.iter().try_for_each(|it| restore_floats(&mut arrays, it)).map(|()| variable.as_declared())?
                }
            };
            wanted.insert(&**name, info);
        }
        let optional = variables.iter().filter(|it| it.init.is_optional).map(|it| &**it.as_declared().0).collect();
        let quantized = weights_of(variables);
        let mut faults = self.all_faults(&arrays, &wanted, &optional);
        let mut fitted = Arrays::new();
        for (name, data) in if faults.is_empty() { arrays } else { Arrays::new() } {
            let data_type = wanted[&*name].data_type();
            let converted = converted(data.clone(), data_type)?;
            faults.extend(overflow_fault(&name, &data, &converted)?);
            match quantized.get(&*name).map(|weight| parts(weight, &converted)) {
                Some(Ok(parts)) => fitted.extend(parts),
                Some(Err(error)) => faults.push(error.to_string()),
                None => _ = fitted.insert(name, converted),
            }
        }
        if faults.is_empty() { Ok(fitted) } else { Err(self.refusal(&faults)) }
    }

    /// As [`fit`](Self::fit), for only those of the arrays that are meant for `variables`.
    pub fn fit_some(&self, arrays: &Arrays, variables: &[Arc<Variable>]) -> Result<Arrays> {
        let saved = variables.iter().filter(|it| is_saved(it));
        let parts = saved.clone().filter_map(|it| find_layout(arrays, it)).flat_map(|weight| weight.names());
        let names = saved.map(|it| it.as_declared().0.to_string()).chain(parts);
        self.fit(names.filter_map(|name| arrays.find(&name).map(|data| (name, data))).collect(), variables)
    }

    pub fn refusal(&self, faults: &[String]) -> Error {
        let source = self.file.as_ref().map_or_else(String::new, |path| format!("{}: ", path.display()));
        Error::new(format!("{source}these weights don't suit the model:\n  {}", faults.join("\n  ")))
    }

    fn all_faults(
        &self,
        arrays: &Arrays,
        wanted: &BTreeMap<&str, &TensorInfo>,
        optional: &FxHashSet<&str>,
    ) -> Vec<String> {
        let absent: Vec<_> = wanted.keys().copied().filter(|name| !arrays.contains(name)).collect();
        let mut faults = Vec::new();
        for (name, data) in arrays {
            let converts = |to: DataType| self.file.is_some() && to.is_float() && data.data_type().is_float();
            match wanted.get(name.as_str()) {
                None if faults.len() >= MAX_HINTS => faults.push(format!("'{name}' is unexpected")),
                None => faults.push(format!("'{name}' is unexpected{}", hint(name, &absent))),
                Some(&info) if info == data.info() || (info.shape() == data.shape() && converts(info.data_type())) => {}
                Some(info) => faults.push(format!("'{name}' must be {info}, but is {}", data.info())),
            }
        }
        let missing = absent.iter().filter(|name| !self.may_lack(name) && !optional.contains(*name));
        faults.extend(missing.map(|name| format!("'{name}' is missing: {}", wanted[name])));
        faults.extend_from_slice(&self.faults);
        faults
    }
}

/// What is wrong with an array that has been converted, if that made a value overflow.
pub(super) fn overflow_fault(name: &str, data: &TensorData, converted: &TensorData) -> Result<Option<String>> {
    let fault = |value| format!("'{name}' holds {value}, which is too large for {}", converted.data_type());
    Ok(first_overflow(data, converted)?.map(fault))
}

/// An array as another type.
pub(super) fn converted(data: TensorData, to: DataType) -> Result<TensorData> {
    if data.data_type() == to { Ok(data) } else { Primitive::Map(Function::Cast(to)).evaluate(&[data]) }
}

/// An array as an input's type, if that changes no value. `f64`, which is NumPy's default, may also be rounded to other floats.
pub fn converted_input(data: TensorData, to: DataType) -> Result<TensorData> {
    let (from, result) = (data.data_type(), converted(data.clone(), to)?);
    if from == to {
        return Ok(result);
    }
    let [before, after] = [converted(data.clone(), DataType::F64)?, converted(result.clone(), DataType::F64)?];
    let (before, after) = (before.as_slice::<f64>()?, after.as_slice::<f64>()?);
    // Integers can differ by less than `f64` shows.
    let integer = |data: &TensorData, rounded: f64, at: usize| match data.data_type() {
        DataType::I64 => data.as_slice::<i64>().map(|all| all[at].into()),
        DataType::U64 => data.as_slice::<u64>().map(|all| all[at].into()),
        _ => Ok(rounded as i128),
    };
    for (at, (&old, &new)) in before.iter().zip(after).enumerate() {
        let exact = integer(&data, old, at)?;
        let is_kept = match from == DataType::F64 && to.is_float() {
            true => new.is_finite() || !old.is_finite(),
            false => (old == new && exact == integer(&result, new, at)?) || (old.is_nan() && new.is_nan()),
        };
        if !is_kept {
            let value = if from.is_float() { format!("{old:?}") } else { exact.to_string() };
            bail!("it is {}, and {to} can't hold its {value}", data.info());
        }
    }
    Ok(result)
}

/// The least or the greatest of some floats, which is NaN if any is.
pub(super) fn extreme(data: &TensorData, reduction: Reduction) -> Result<f64> {
    let flat = data.reinterpreted(data.info().with_shape([data.info().elements()]));
    match data.info().elements() {
        0 => Ok(0.0),
        _ => Ok(Primitive::Reduce { reduction, axes: [0][..].into() }.evaluate(&[flat])?.to_f64s()?[0]),
    }
}

/// The first finite value that converting has made infinite.
fn first_overflow(data: &TensorData, converted: &TensorData) -> Result<Option<f64>> {
    let (from, to) = (data.data_type(), converted.data_type());
    let is_finite = |reduction| extreme(converted, reduction).map(f64::is_finite);
    if from == to || from.size() < to.size() || (is_finite(Reduction::Min)? && is_finite(Reduction::Max)?) {
        return Ok(None);
    }
    let mut pairs = data.to_f64s()?.into_iter().zip(converted.to_f64s()?);
    Ok(pairs.find(|(before, after)| before.is_finite() && !after.is_finite()).map(|(before, _)| before))
}

fn hint(name: &str, absent: &[&str]) -> String {
    let prefixes = absent.iter().filter_map(|wanted| name.strip_suffix(wanted)).filter(|prefix| prefix.ends_with('.'));
    match prefixes.min_by_key(|prefix| prefix.len()) {
        Some(prefix) => format!("; strip the prefix '{prefix}'?"),
        None => near_miss(name, absent),
    }
}
