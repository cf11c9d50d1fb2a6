//! An op, as popart records it and as its definition computes it.

use popart::Tensor;

use super::reference::Array;

pub struct Step {
    pub name: String,
    /// Whether it only moves or chooses elements.
    pub is_exact: bool,
    pub record: Record,
    pub define: Define,
}

type Record = Box<dyn Fn(&[Tensor]) -> Tensor>;
type Define = Box<dyn Fn(&[Array]) -> Array>;

/// Adds a step: `step!(graph, exact, [operands] => popart's code, the definition)`. Both know the operands by name.
macro_rules! step {
    ($graph:expr, $is_exact:expr, [$($x:ident),*] $(with $($with:ident),*)? => $record:expr, $define:expr) => {{
        let step = Step {
            name: [stringify!($record).to_string() $($(, format!("{} = {:?}", stringify!($with), $with))*)?].join("; "),
            is_exact: $is_exact,
            record: Box::new({
                $($(#[allow(unused_variables)] let $with = $with.clone();)*)?
                move |operands: &[Tensor]| { let &[$($x),*] = operands else { unreachable!() }; $record }
            }),
            define: Box::new({
                $($(#[allow(unused_variables)] let $with = $with.clone();)*)?
                move |operands: &[Array]| { let [$($x),*] = operands else { unreachable!() }; $define }
            }),
        };
        $graph.push(step, &[$($x),*])
    }};
}

/// Adds an elementwise step, whose definition is of one element of each operand.
macro_rules! map {
    ($graph:expr, [$($x:ident),*] $(with $with:ident)? => $record:expr, $define:expr) => {
        step!($graph, false, [$($x),*] $(with $with)? => $record, elementwise(&[$($x),*].map(Clone::clone), |elements| {
            let &[$($x),*] = elements else { unreachable!() };
            $define
        }))
    };
}

pub(super) use {map, step};
