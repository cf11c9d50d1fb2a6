//! Einstein summation, as a chain of matrix products.

use super::prelude::*;
use crate::primitives::SliceAxis;
use crate::types::{Result, bail, ensure};

/// Sums of products in Einstein's notation, as in NumPy: `einsum([a, b], "bij,bjk->bik")`.
///
/// A letter that an operand repeats takes its diagonal, `...` stands for axes that broadcast, and with no `->` the result
/// has the letters that occur once, in alphabetical order. Operands are multiplied from left to right.
#[custom_op(signature = <T: Number>(operands: Vec<T[..]>) -> T[..])]
pub struct Einsum {
    /// A letter for each axis of each operand, and then of the result.
    equation: String,
}

impl Expand for Einsum {
    fn expand(&self, operands: Vec<Tensor>) -> Tensor {
        contract(&self.equation, &operands)
            .unwrap_or_else(|error| fail(error.context(format_args!("{:?}", self.equation))))
    }
}

/// What names an axis. The order is that of an implicit result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of the `...`, counted from its end as -1, -2 and so on.
    Unnamed(isize),
    Letter(char),
}

/// A tensor with a label for each axis.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

fn contract(equation: &str, operands: &[Tensor]) -> Result<Tensor> {
    let (terms, result) = parse(&equation.replace(' ', ""), operands)?;
    let shape = result.iter().map(|label| length(&terms, *label)).collect::<Result<Dims>>()?;
    terms.iter().flat_map(|term| &term.labels).try_for_each(|label| length(&terms, *label).map(drop))?;
    let mut terms = terms.into_iter().map(Term::simplified).collect::<Result<Vec<_>>>()?.into_iter();
    let Some(mut product) = terms.next() else { bail!("there are no operands") };
    while let Some(next) = terms.next() {
        // A label can be summed over as soon as no later operand has it, nor the result.
        let needed: Vec<_> = terms.as_slice().iter().flat_map(|term| &term.labels).chain(&result).copied().collect();
        product = product.contract_with(next, &needed);
    }
    let product = product.summed_to(&result);
    let order: Vec<_> = result.into_iter().filter(|label| product.labels.contains(label)).collect();
    Ok(reshaped(product.arranged(&order), &shape))
}

fn parse(equation: &str, operands: &[Tensor]) -> Result<(Vec<Term>, Vec<Label>)> {
    let (left, right) = equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    let count = left.split(',').count();
    ensure!(count == operands.len(), "the equation has {count} operands, but there are {}", operands.len());
    let term = |(text, &tensor): (&str, &Tensor)| {
        let labels = labels(text, tensor.rank().saturating_sub(text.replace("...", "").len()))?;
        let (count, info) = (labels.len(), tensor.info());
        ensure!(count == info.rank(), "'{text}' names {count} axes, but its operand is {info}");
        Ok(Term { tensor, labels })
    };
    let terms = left.split(',').zip(operands).map(term).collect::<Result<Vec<_>>>()?;
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let runs = || all.chunk_by(PartialEq::eq);
    let is_unnamed = |run: &[Label]| matches!(run[0], Label::Unnamed(_));
    let Some(right) = right else {
        return Ok((terms, runs().filter(|run| run.len() == 1 || is_unnamed(run)).map(|run| run[0]).collect()));
    };
    let result = labels(right, runs().filter(|run| is_unnamed(run)).count())?;
    let is_sound = |(index, label)| all.contains(label) && !result[..index].contains(label);
    ensure!(
        result.iter().enumerate().all(is_sound),
        "each letter of '{right}' must be an operand's, and be there once"
    );
    Ok((terms, result))
}

/// The labels of some subscripts, whose `...`, if they have one, stands for `unnamed` axes.
fn labels(text: &str, unnamed: usize) -> Result<Vec<Label>> {
    let (before, unnamed, after) =
        text.split_once("...").map_or((text, 0, ""), |(before, after)| (before, unnamed, after));
    if let Some(stray) = before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
        bail!("'{stray}' in '{text}' isn't a letter");
    }
    let middle = (-(unnamed as isize)..0).map(Label::Unnamed);
    Ok(before.chars().map(Label::Letter).chain(middle).chain(after.chars().map(Label::Letter)).collect())
}

/// The length that the axes with a label broadcast to.
fn length(terms: &[Term], label: Label) -> Result<usize> {
    let axes = terms.iter().flat_map(|term| term.labels.iter().zip(term.tensor.dims()));
    let mut lengths = axes.filter(|&(other, length)| *other == label && length != 1).map(|(_, length)| length);
    let first = lengths.next().unwrap_or(1);
    match (lengths.find(|other| *other != first), label) {
        (None, _) => Ok(first),
        (Some(other), Label::Letter(letter)) => bail!("'{letter}' is both {first} and {other}"),
        (Some(other), Label::Unnamed(_)) => bail!("an axis of '...' is both {first} and {other}"),
    }
}

impl Term {
    fn axis(&self, label: Label) -> usize {
        self.labels.iter().position(|other| *other == label).expect("the term has the label")
    }

    fn lengths(&self, labels: &[Label]) -> Dims {
        labels.iter().map(|label| self.tensor.dims()[self.axis(*label)]).collect()
    }

    fn arranged(&self, order: &[Label]) -> Tensor {
        permuted(self.tensor, &order.iter().map(|label| self.axis(*label)).collect::<Dims>())
    }

    /// Takes the diagonal of axes that share a label, and drops axes of length 1, which makes them broadcast.
    fn simplified(mut self) -> Result<Self> {
        while let Some(second) = (0..self.labels.len()).find(|&axis| self.axis(self.labels[axis]) != axis) {
            let (first, shape) = (self.axis(self.labels[second]), self.tensor.dims());
            let length = shape[first];
            ensure!(shape[second] == length, "{} has no diagonal along axes {first} and {second}", self.tensor.info());
            let order: Dims =
                [first, second].into_iter().chain((0..shape.len()).filter(|a| ![first, second].contains(a))).collect();
            let pairs = reshape_axes(permuted(self.tensor, &order), 0, 2, &[length * length]);
            // In a flattened square, the diagonal is every element at a stride of one more than the side.
            let diagonal = SliceAxis { start: 0, length, step: length as isize + 1 };
            let labels = order[1..].iter().map(|&axis| self.labels[axis]).collect();
            self = Self { tensor: strided_slice(pairs, |axis, _| (axis == 0).then_some(diagonal)), labels };
        }
        let long: Vec<_> = self.labels.iter().copied().filter(|label| self.lengths(&[*label])[0] != 1).collect();
        Ok(self.summed_to(&long))
    }

    /// Summed along every axis whose label isn't among `kept`.
    fn summed_to(mut self, kept: &[Label]) -> Self {
        let axes: Dims = (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis])).collect();
        self.labels.retain(|label| kept.contains(label));
        Self { tensor: squeezed(summed(self.tensor, &axes), &axes), ..self }
    }

    /// The product, summed along every axis whose label isn't `needed`.
    fn contract_with(self, other: Self, needed: &[Label]) -> Self {
        let left = self.summed_to(&[needed, &other.labels].concat());
        let right = other.summed_to(&[needed, &left.labels].concat());
        // Each label is a batch, row, column or inner axis of one batched matrix product.
        let (shared, rows): (Vec<_>, Vec<_>) = left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let matrices = |term: &Self, groups: [&[Label]; 3]| {
            reshaped(term.arranged(&groups.concat()), &groups.map(|group| term.lengths(group).iter().product()))
        };
        let (a, b) = (matrices(&left, [&batch, &rows, &inner]), matrices(&right, [&batch, &inner, &columns]));
        let product = if inner.is_empty() { a * b } else { matmul(a, b) };
        let shape = [left.lengths(&batch), left.lengths(&rows), right.lengths(&columns)].concat();
        Self { tensor: reshaped(product, &shape), labels: [batch, rows, columns].concat() }
    }
}
