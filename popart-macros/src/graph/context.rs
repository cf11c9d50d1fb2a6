//! What a function can know of the code around it.

use std::rc::Rc;

use proc_macro2::{Ident, TokenStream};

use super::methods::Methods;
use super::surroundings::Surroundings;

/// What the items of one `graph!` share.
#[derive(Clone)]
pub struct Context {
    pub private: TokenStream,
    pub siblings: Vec<Sibling>,
    pub surroundings: Rc<Surroundings>,
    /// Inside a function, the methods that it has declared.
    pub methods: Option<Methods>,
}

/// A function of the same `graph!`.
#[derive(Clone)]
pub struct Sibling {
    pub name: Ident,
    pub has_defaults: bool,
}

impl Context {
    /// The function of its own that a path names.
    pub fn sibling(&self, path: &syn::Path) -> Option<&Sibling> {
        self.siblings.iter().find(|sibling| path.is_ident(&sibling.name))
    }
}
