//! What each op of a file means, in each opset, as graph code. Related ops share a file.

mod attention;
mod casts;
mod cells;
mod control;
mod creation;
mod detection;
mod elementwise;
mod gguf;
mod graphcore;
mod indexing;
mod linalg;
mod microsoft;
pub mod ml;
mod ngrams;
mod normalization;
mod packing;
mod prelude;
mod quantization;
mod recurrent;
mod reductions;
mod resampling;
mod search;
mod selection;
mod sequences;
mod signals;
pub mod table;
mod transformers;
mod views;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use table::Operator;

use crate::types::{Error, Result, near_miss};

/// The newest opset of the default domain whose meanings are known.
const NEWEST_OPSET: u32 = 29;

const STANDARD: &[&[Operator]] = &[
    casts::OPERATORS,
    control::OPERATORS,
    creation::OPERATORS,
    detection::OPERATORS,
    elementwise::OPERATORS,
    gguf::OPERATORS,
    ngrams::OPERATORS,
    indexing::OPERATORS,
    normalization::OPERATORS,
    packing::OPERATORS,
    linalg::OPERATORS,
    quantization::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resampling::OPERATORS,
    selection::OPERATORS,
    sequences::OPERATORS,
    signals::OPERATORS,
    transformers::OPERATORS,
    views::OPERATORS,
    windows::OPERATORS,
];

/// Each set of tables, with its domain and the rest of its heading on the page of ops.
const SETS: &[(&str, &str, &[&[Operator]])] = &[
    ("ai.onnx", "", STANDARD),
    ("ai.graphcore", "", graphcore::TABLES),
    ("com.microsoft", "", microsoft::TABLES),
    ("ai.onnx", ", as onnxruntime extends it", microsoft::IN_DEFAULT_DOMAIN),
    (ml::ML, "", ml::TABLES),
];

/// For each name, the op's versions, oldest first.
type Versions = BTreeMap<&'static str, Vec<&'static Operator>>;

fn by_name(tables: impl Iterator<Item = &'static &'static [Operator]>) -> Versions {
    let mut ops = Versions::new();
    tables.copied().flatten().for_each(|operator| ops.entry(operator.name).or_default().push(operator));
    ops.values_mut().for_each(|versions| versions.sort_by_key(|operator| operator.since));
    ops
}

static INDEX: LazyLock<BTreeMap<&str, Versions>> = LazyLock::new(|| {
    let tables = |domain| SETS.iter().filter(move |set| set.0 == domain).flat_map(|set| set.2);
    SETS.iter().map(|&(domain, ..)| (domain, by_name(tables(domain)))).collect()
});

/// An op as it was in an opset, unless the domain is left to custom ops. One that is newer than the opset has its first
/// meaning, since exporters wrote some before ONNX had them.
pub fn find(domain: &str, name: &str, opset: u32) -> Option<Result<&'static Operator>> {
    let Some(ops) = INDEX.get(domain) else {
        let is_reserved = ["ai.onnx.", "com.microsoft.", "com.ms.internal."].iter().any(|it| domain.starts_with(it));
        return is_reserved.then(|| Err(unsupported(domain, name, "")));
    };
    Some(match ops.get(name) {
        _ if opset > NEWEST_OPSET => {
            Err(Error::new(format!("opset {opset} is newer than the newest that is known, {NEWEST_OPSET}")))
        }
        None => Err(unsupported(domain, name, &near_miss(name, ops.keys()))),
        Some(versions) => Ok(versions.iter().rfind(|operator| operator.since <= opset).unwrap_or(&versions[0])),
    })
}

fn unsupported(domain: &str, name: &str, hint: &str) -> Error {
    let advice = match domain {
        "com.microsoft" => "; use the model as it was before onnxruntime's tools rewrote it, or see `popart ops`",
        _ if domain.starts_with("com.") => {
            "; save the model with onnxruntime's optimisation level at extended or below"
        }
        _ if domain.starts_with("ai.onnx.") => "; `popart ops` lists the ops that load",
        _ => hint,
    };
    Error::new(format!("unsupported op {domain}.{name}{advice}"))
}

/// A Markdown page of the ops that can be imported.
pub fn supported_ops() -> String {
    let mut page = format!(
        "# ONNX ops\n\n`popart ops` writes this page. An op loads in every opset up to {NEWEST_OPSET}. \
         Its later opsets here are\nthose from which it is read differently.\n"
    );
    for (domain, remark, tables) in SETS {
        let ops = by_name(tables.iter());
        page += &format!("\n## `{domain}`{remark}: {} ops\n\n| Op | Opsets | Attributes |\n|---|---|---|\n", ops.len());
        for (name, versions) in ops {
            let opsets: Vec<_> = versions.iter().map(|version| version.since.to_string()).collect();
            let attributes: BTreeSet<_> = versions.iter().flat_map(|version| version.attributes).copied().collect();
            page += &format!("| {name} | {} | {} |\n", opsets.join(", "), Vec::from_iter(attributes).join(", "));
        }
    }
    page
}
