//! The checks by which a file refuses sizes that the model refuses, where none of its ops would.

use num_integer::gcd;

use super::fit::{Series, tie, varies};
use super::formula::Formula;
use super::tracer::Dimension;
use crate::primitives::Function;

pub struct Limit {
    /// It is 0 within the limit, and otherwise positive.
    pub excess: Formula,
    /// What a runtime's error should say.
    pub text: String,
}

impl Limit {
    /// The product of the dimensions of these numbers can be no more than `most`.
    pub fn at_most(dimensions: &[Dimension], numbers: &[usize], most: i64) -> Self {
        let product = numbers.iter().fold(Formula::from(1), |product, &number| product * Formula::Dimension(number));
        let names = Vec::from_iter(numbers.iter().map(|&number| label(&dimensions[number]))).join(" * ");
        Self {
            excess: Formula::apply(Function::Max, [product - most, 0.into()]),
            text: format!("{names} must be at most {most}"),
        }
    }

    pub fn excludes(&self, sizes: &[usize]) -> bool {
        self.excess.at(sizes, &|_, _| 0) != 0.0
    }
}

/// Limits that hold for all the sizes that the file gets right, of which each dimension has a series.
pub fn candidates(dimensions: &[Dimension], series: &[Series]) -> Vec<Limit> {
    let mut limits = Vec::new();
    for (number, sizes) in series.iter().enumerate().filter(|(_, sizes)| varies(sizes)) {
        let (size, name) = (Formula::Dimension(number), label(&dimensions[number]));
        let mut add = |excess, rule: String| limits.push(Limit { excess, text: format!("{name} must {rule}") });
        if let Some(formula) = tie(number, series) {
            add(Formula::apply(Function::Abs, [size.clone() - formula]), "match the other dimensions".into());
        }
        let (least, most) = sizes.iter().fold((i64::MAX, 0), |(least, most), &size| (least.min(size), most.max(size)));
        let unit = sizes.iter().fold(0, |unit, size| gcd(unit, size - least));
        let remainder = Formula::apply(Function::Rem, [size.clone() + (-least).rem_euclid(unit), unit.into()]);
        add(remainder, format!("be {least} plus a multiple of {unit}"));
        add(Formula::apply(Function::Max, [Formula::from(least) - size, 0.into()]), format!("be at least {least}"));
        limits.push(Limit::at_most(dimensions, &[number], most));
    }
    limits
}

fn label(dimension: &Dimension) -> &str {
    if dimension.name.is_empty() { "a length" } else { &dimension.name }
}
