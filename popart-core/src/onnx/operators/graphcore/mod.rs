//! PopART's own domain, `ai.graphcore`.

mod collectives;
mod effects;
mod elementwise;
mod indexing;
mod layers;
mod views;

use super::table::Operator;

pub const TABLES: &[&[Operator]] = &[
    collectives::OPERATORS,
    effects::OPERATORS,
    elementwise::OPERATORS,
    indexing::OPERATORS,
    layers::OPERATORS,
    views::OPERATORS,
];
