//! Classical machine learning, in the domain `ai.onnx.ml`. Where its text is unclear, onnxruntime's kernels decide.
//!
//! A model's tables are made from its attributes once, at loading.

mod coupling;
mod encoders;
mod ensembles;
mod forest;
mod linear;
mod lists;
mod preprocessing;
mod scores;
mod svm;
mod traversal;

use super::table::Operator;
use crate::ir::{AttributeValue, Attributes};
use crate::types::{Result, TensorData};

pub const ML: &str = "ai.onnx.ml";

pub const TABLES: &[&[Operator]] =
    &[encoders::OPERATORS, ensembles::OPERATORS, linear::OPERATORS, preprocessing::OPERATORS, svm::OPERATORS];

/// The list that an op's first output has positions in, or a column for each item of. An encoder's default comes last.
pub fn labels_given_by(op: &str, attributes: &Attributes) -> Result<Option<Vec<String>>> {
    let texts = |name| attributes.get(name).map(Vec::<String>::from_attribute).transpose();
    let classes = || texts("classlabels_strings").map(|it| it.filter(|labels| !labels.is_empty()));
    Ok(match op {
        "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => classes()?,
        "ZipMap" => match attributes.get("classlabels_int64s").map(TensorData::from_attribute).transpose()? {
            Some(numbers) if classes()?.is_none() => Some(numbers.to_i64s()?.iter().map(i64::to_string).collect()),
            _ => classes()?,
        },
        "CategoryMapper" | "LabelEncoder" => {
            let default = attributes.get("default_string").map_or(Ok("_Unused".into()), String::from_attribute)?;
            let values = texts("cats_strings")?.or(texts("classes_strings")?).or(texts("values_strings")?);
            values.map(|values| [values, vec![default]].concat())
        }
        _ => None,
    })
}
