//! What `graph!` and `#[custom_op]` share: tensor types, signatures, and what the source says of a host value.

pub mod desugar;
pub mod keywords;
pub mod names;
pub mod signature;
pub mod types;
pub mod values;

/// The doc comments among some attributes.
pub fn docs(attributes: &[syn::Attribute]) -> Vec<syn::Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("doc")).cloned().collect()
}

/// The position of `item` in a list, to which it is added unless one of the same `key` is there.
pub fn intern<T, K: PartialEq>(list: &mut Vec<T>, item: T, key: impl Fn(&T) -> K) -> usize {
    list.iter().position(|other| key(other) == key(&item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
