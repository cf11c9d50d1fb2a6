//! Looking categories up. They are numbers, and text that they map to is given as positions.

use super::lists::{Numbers, Texts};
use crate::onnx::operators::casts::whole;
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::search::last_at_most;

const NO_TEXT: &str = "its keys are strings, and no input can hold those";
/// Whole keys that span less than this get a value for each number between them, and need no search.
const MAX_DENSE_SPAN: u64 = 1 << 16;
/// Comparing with this many categories takes less time than looking one up.
const MAX_COMPARED: usize = 16;

operators! {
    OneHotEncoder 1 (x) [cats_int64s: Numbers, cats_strings: Texts, zeros: bool = true] where encoder = match cats_int64s {
        Some(categories) if cats_strings.is_none_or(|texts| texts.is_empty()) => {
            let places = positions(categories.info().elements())?;
            (Table::new(&categories, places, TensorData::from_slice([1], &[-1i64])?)?, categories, zeros)
        }
        _ => bail!("{NO_TEXT}"),
    } => {
        let (table, categories, zeros) = &*encoder;
        let (last, x, count) = (x.rank(), reshape_axes(whole(x), x.rank(), 0, &[1]), categories.info().elements());
        let places = table.look_up(x)?;
        let is_known = greater_equal(places, 0);
        let y = if count <= MAX_COMPARED {
            converted(equal(x, constant(categories)), DataType::F32)
        } else {
            // An unknown category writes its 0 in the last column.
            let cold = broadcasted(scalar(DataType::F32, 0.0), x.info().with_length(last, count).shape());
            scatter_elements(cold, places, converted(is_known, DataType::F32), last, None)
        };
        if *zeros { y } else { asserted(y, is_known, "a category is unknown, and `zeros` is 0") }
    };
    CategoryMapper 1 (x) [cats_int64s: TensorData, cats_strings: Vec<String>, default_int64: i64 = -1, default_string: Option<String>]
    where table = Table::of_texts(&cats_int64s, &cats_strings)? => table.look_up(x)?;

    LabelEncoder 1 (x) [classes_strings: Vec<String>, default_int64: i64 = -1, default_string: Option<String>]
    where table = Table::of_texts(&positions(classes_strings.len())?, &classes_strings)? => table.look_up(x)?;
    LabelEncoder 2 (x) [
        keys_floats: Numbers, keys_int64s: Numbers, keys_tensor: Numbers, keys_strings: Texts,
        values_floats: Numbers, values_int64s: Numbers, values_tensor: Numbers, values_strings: Texts,
        default_float: f32 = -0.0, default_int64: i64 = -1, default_tensor: Numbers, default_string: Option<String>,
    ] where table = {
        let Some(keys) = keys_tensor.or(keys_floats).or(keys_int64s) else {
            bail!("{}", if keys_strings.is_some() { NO_TEXT } else { "it has no keys" })
        };
        match (values_strings, values_tensor.or(values_floats).or(values_int64s)) {
            (Some(texts), _) => Table::of_texts(&keys, &texts)?,
            (None, Some(values)) => Table::new(&keys, values.clone(), match default_tensor {
                Some(default) => default,
                None if values.data_type().is_float() => TensorData::from_slice([1], &[default_float])?,
                None => TensorData::from_slice([1], &[default_int64])?,
            })?,
            (None, None) => bail!("it has no values"),
        }
    } => table.look_up(x)?;
}

fn positions(count: usize) -> Result<TensorData> {
    TensorData::from_fn(TensorInfo::new(DataType::I64, [count]), |position| position as f64)
}

/// A map from numbers to numbers.
struct Table {
    /// In rising order, each once. NaN is last.
    keys: TensorData,
    values: TensorData,
    default: TensorData,
    has_nan: bool,
}

impl Table {
    fn of_texts(keys: &TensorData, texts: &[String]) -> Result<Self> {
        Self::new(keys, positions(texts.len())?, TensorData::from_slice([1], &[texts.len() as i64])?)
    }

    /// Of equal keys, the first counts.
    fn new(keys: &TensorData, values: TensorData, default: TensorData) -> Result<Self> {
        let (count, given) = (keys.info().elements(), values.info().elements());
        ensure!(count == given && count > 0, "it has {count} keys and {given} values");
        ensure!(default.info().elements() == 1, "its default is {}, and not one number", default.info());
        let floats = keys.to_f64s()?;
        // The bits of a float rise with its magnitude.
        let rank = |&x: &f64| if x.is_nan() { i64::MAX } else { x.abs().to_bits().cast_signed() * x.signum() as i64 };
        let ranks = if keys.data_type().is_float() { floats.iter().map(rank).collect() } else { keys.to_i64s()? };
        let mut order = Vec::from_iter(0..count);
        order.sort_by_key(|&at| ranks[at]);
        order.dedup_by_key(|at| ranks[*at]);
        let sorted = |data: &TensorData| {
            let size = data.data_type().size();
            let bytes = Vec::from_iter(order.iter().flat_map(|at| &data.bytes()[at * size..][..size]).copied());
            TensorData::from_bytes(data.info().with_shape([order.len()]), &bytes)
        };
        Ok(Self { keys: sorted(keys)?, values: sorted(&values)?, default, has_nan: floats.iter().any(|x| x.is_nan()) })
    }

    fn look_up(&self, x: Tensor) -> Result<Tensor> {
        let (keys, count) = (constant(&self.keys), self.keys.info().elements());
        ensure!(x.data_type() == keys.data_type(), "its keys are {}, but it is given {}", keys.data_type(), x.info());
        if keys.data_type() == DataType::I64
            && let [least, .., most] = self.keys.to_i64s()?[..]
            && let (Some(before), Some(after)) = (least.checked_sub(1), most.checked_add(1))
            && most.abs_diff(least) < MAX_DENSE_SPAN
        {
            let values = self.search(keys, count, iota(DataType::I64, (after - before) as usize + 1, 0) + before);
            return Ok(take_axis(values, clip(x, before, after) - before, 0, false));
        }
        Ok(self.search(keys, count, x))
    }

    fn search(&self, keys: Tensor, count: usize, x: Tensor) -> Tensor {
        let key = |at| take_axis(keys, at, 0, false);
        let mut at = last_at_most(x, count, key);
        let mut is_found = equal(key(at), x);
        if self.has_nan {
            (at, is_found) = (select(isnan(x), count - 1, at), is_found | isnan(x));
        }
        let default = converted(reshaped(constant(&self.default), &[]), self.values.data_type());
        select(is_found, take_axis(constant(&self.values), at, 0, false), default)
    }
}
