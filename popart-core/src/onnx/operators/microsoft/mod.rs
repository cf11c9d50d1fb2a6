//! onnxruntime's contrib ops, in the domain `com.microsoft`. Where their text is unclear, its CPU kernels decide.

mod attention;
mod blocks;
mod caches;
mod default_domain;
mod experts;
mod fused;
mod grouped_query;
mod lstm;
mod norms;
mod off;
mod products;
mod qlinear;
mod retired;
mod rotary;

use super::table::Operator;

pub const TABLES: &[&[Operator]] = &[
    attention::OPERATORS,
    blocks::OPERATORS,
    experts::OPERATORS,
    fused::OPERATORS,
    grouped_query::OPERATORS,
    lstm::OPERATORS,
    norms::OPERATORS,
    products::OPERATORS,
    qlinear::OPERATORS,
    rotary::OPERATORS,
];

pub const IN_DEFAULT_DOMAIN: &[&[Operator]] = &[default_domain::OPERATORS, retired::OPERATORS];
