//! The integers that graph code compares things with. An export tries those sizes, since the code may branch there.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::Location;

use rustc_hash::FxHashMap;

/// An operand that has had more values than this is a length or a counter, and no threshold.
const MAX_VALUES: usize = 16;

/// The address of a `Location` in the code.
type Place = usize;

/// How the operands of each comparison were ordered, the first time that a trace reached it.
pub(crate) type Outcomes = BTreeMap<Place, Ordering>;

/// What the conditions of graph code have read, in any number of traces.
#[derive(Default)]
pub(crate) struct Thresholds {
    certain: BTreeSet<usize>,
    /// Those of each operand at each place.
    values: FxHashMap<(Place, usize), Vec<usize>>,
    outcomes: Outcomes,
}

thread_local! {
    static NOTED: RefCell<Option<Thresholds>> = const { RefCell::new(None) };
}

impl Thresholds {
    /// Runs graph code, and adds what it reads.
    pub fn watch<T>(&mut self, body: impl FnOnce() -> T) -> (T, Outcomes) {
        let outer = NOTED.replace(Some(std::mem::take(self)));
        let result = body();
        *self = NOTED.replace(outer).unwrap_or_default();
        (result, std::mem::take(&mut self.outcomes))
    }

    pub fn add(&mut self, threshold: usize) {
        self.certain.insert(threshold);
    }

    pub fn all(&self) -> BTreeSet<usize> {
        let steady = self.values.values().filter(|values| values.len() <= MAX_VALUES);
        steady.flatten().chain(&self.certain).copied().collect()
    }
}

/// Is called with the literals in the conditions of each graph function that runs.
pub fn compares_with(literals: &[u32]) {
    let literals = literals.iter().map(|&literal| literal as usize);
    NOTED.with_borrow_mut(|noted| noted.as_mut().map(|noted| noted.certain.extend(literals)));
}

/// Notes the values of the operands at the caller's place, and their order if they are compared.
#[track_caller]
pub(super) fn note<T: Integers + ?Sized>(operands: &[&T], order: Option<Ordering>) {
    let place = std::ptr::from_ref(Location::caller()).addr();
    NOTED.with_borrow_mut(|noted| {
        let Some(noted) = noted else { return };
        if let Some(order) = order {
            noted.outcomes.entry(place).or_insert(order);
        }
        for (side, operand) in operands.iter().enumerate() {
            let values = noted.values.entry((place, side)).or_default();
            operand.each(&mut |value| {
                if values.len() <= MAX_VALUES && !values.contains(&value) {
                    values.push(value);
                }
            });
        }
    });
}

/// A host integer, or a list of them.
pub trait Integers {
    /// Visits those that could be lengths.
    fn each(&self, visit: &mut impl FnMut(usize));
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Integers for $integer {
            fn each(&self, visit: &mut impl FnMut(usize)) {
                usize::try_from(*self).into_iter().for_each(visit);
            }
        }
    )*};
}

integers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);

impl<T: Integers + ?Sized> Integers for &T {
    fn each(&self, visit: &mut impl FnMut(usize)) {
        T::each(self, visit);
    }
}

impl<T: Integers> Integers for [T] {
    fn each(&self, visit: &mut impl FnMut(usize)) {
        self.iter().for_each(|item| item.each(visit));
    }
}

impl<T: Integers, const N: usize> Integers for [T; N] {
    fn each(&self, visit: &mut impl FnMut(usize)) {
        self[..].each(visit);
    }
}
