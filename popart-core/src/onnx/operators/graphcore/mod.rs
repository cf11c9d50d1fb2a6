//! PopART's own domain, `ai.graphcore`.

mod effects;
mod elementwise;
mod indexing;
mod layers;
mod views;

use super::Operator;

pub const TABLES: &[&[Operator]] =
    &[effects::OPERATORS, elementwise::OPERATORS, indexing::OPERATORS, layers::OPERATORS, views::OPERATORS];
