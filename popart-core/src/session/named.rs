//! Arrays by name.

use std::collections::{BTreeMap, btree_map};
use std::ops::Index;

use ndarray::{Array, Dimension};

use crate::types::{Element, Error, Result, TensorData, near_miss};

/// Arrays by name, in alphabetical order: a session's weights, or the results of a `run`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arrays(BTreeMap<String, TensorData>);

impl Arrays {
    /// No arrays.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array, and gives back the one that had its name.
    pub fn insert(&mut self, name: impl Into<String>, array: impl Into<TensorData>) -> Option<TensorData> {
        self.0.insert(name.into(), array.into())
    }

    /// Takes out the array of this name.
    pub fn remove(&mut self, name: &str) -> Option<TensorData> {
        self.0.remove(name)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Result<&TensorData> {
        self.0
            .get(name)
            .ok_or_else(|| Error::new(format!("there is no array '{name}'{}", near_miss(name, self.names()))))
    }

    pub(super) fn find(&self, name: &str) -> Option<&TensorData> {
        self.0.get(name)
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| keep(name));
    }

    /// A copy of the array of this name, whose element type and rank must be those asked for.
    pub fn array<T: Element, D: Dimension>(&self, name: &str) -> Result<Array<T, D>> {
        self.get(name)?.to_array().map_err(|error| error.context(format_args!("'{name}'")))
    }

    /// Whether an array has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Each name and array.
    pub fn iter(&self) -> btree_map::Iter<'_, String, TensorData> {
        self.0.iter()
    }

    /// How many arrays there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Panics where [`Arrays::get`] fails.
impl Index<&str> for Arrays {
    type Output = TensorData;

    #[track_caller]
    fn index(&self, name: &str) -> &TensorData {
        match self.get(name) {
            Ok(array) => array,
            Err(error) => panic!("{error}"),
        }
    }
}

impl<N: Into<String>, A: Into<TensorData>> Extend<(N, A)> for Arrays {
    fn extend<I: IntoIterator<Item = (N, A)>>(&mut self, arrays: I) {
        self.0.extend(arrays.into_iter().map(|(name, array)| (name.into(), array.into())));
    }
}

impl<N: Into<String>, A: Into<TensorData>> FromIterator<(N, A)> for Arrays {
    fn from_iter<I: IntoIterator<Item = (N, A)>>(arrays: I) -> Self {
        let mut all = Self::new();
        all.extend(arrays);
        all
    }
}

impl IntoIterator for Arrays {
    type Item = (String, TensorData);
    type IntoIter = btree_map::IntoIter<String, TensorData>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Arrays {
    type Item = (&'a String, &'a TensorData);
    type IntoIter = btree_map::Iter<'a, String, TensorData>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
