//! What each op of a file means, in each opset, as graph code. Related ops share a file.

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
mod ngrams;
mod normalization;
mod packing;
mod prelude;
mod quantization;
mod recurrent;
mod reductions;
mod resampling;
mod selection;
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
    signals::OPERATORS,
    transformers::OPERATORS,
    views::OPERATORS,
    windows::OPERATORS,
];

const DOMAINS: &[(&str, &[&[Operator]])] = &[("ai.onnx", STANDARD), ("ai.graphcore", graphcore::TABLES)];

/// For each domain and name, the op's versions, oldest first.
static INDEX: LazyLock<BTreeMap<&str, BTreeMap<&str, Vec<&Operator>>>> = LazyLock::new(|| {
    let by_name = |tables: &[&'static [Operator]]| {
        let mut ops = BTreeMap::<_, Vec<_>>::new();
        tables.iter().copied().flatten().for_each(|operator| ops.entry(operator.name).or_default().push(operator));
        ops.values_mut().for_each(|versions| versions.sort_by_key(|operator| operator.since));
        ops
    };
    DOMAINS.iter().map(|(domain, tables)| (*domain, by_name(tables))).collect()
});

/// An op as it was in an opset, if the domain is one of the tables'.
pub fn find(domain: &str, name: &str, opset: u32) -> Option<Result<&'static Operator>> {
    let ops = INDEX.get(domain)?;
    let problem = match ops.get(name) {
        _ if opset > NEWEST_OPSET => format!("opset {opset} is newer than the newest that is known, {NEWEST_OPSET}"),
        None => format!("unsupported op {domain}.{name}{}", near_miss(name, ops.keys())),
        Some(versions) => match versions.iter().rfind(|operator| operator.since <= opset) {
            Some(operator) => return Some(Ok(operator)),
            None => format!("{name} isn't in opset {opset}: it came with {}", versions[0].since),
        },
    };
    Some(Err(Error::new(problem)))
}

/// A Markdown page of the ops that can be imported.
pub fn supported_ops() -> String {
    let mut page = format!(
        "# ONNX ops\n\n`popart ops` writes this page. An op loads in every opset from its first up to {NEWEST_OPSET}. \
         Its later opsets here are\nthose from which it is read differently.\n"
    );
    for (domain, ops) in INDEX.iter().rev() {
        page += &format!("\n## `{domain}`: {} ops\n\n| Op | Opsets | Attributes |\n|---|---|---|\n", ops.len());
        for (name, versions) in ops {
            let opsets: Vec<_> = versions.iter().map(|version| version.since.to_string()).collect();
            let attributes: BTreeSet<_> = versions.iter().flat_map(|version| version.attributes).copied().collect();
            page += &format!("| {name} | {} | {} |\n", opsets.join(", "), Vec::from_iter(attributes).join(", "));
        }
    }
    page
}
