//! Lets popart, and not rustc, report a callee that isn't in scope, if it is an op's name or a habit from elsewhere.
//!
//! That takes a stand-in which every other meaning of the name hides. Nothing can be declared outside the user's module, so a
//! call imports the stand-in, and then the module's names over it. Those would also hide what an enclosing function declares.
//! So they come from a module beside the `graph!`, which `super` can reach only if no function encloses that.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::visit_mut::VisitMut;
use syn::{Block, Item};

use crate::paths;
use crate::syntax::types;

/// The module beside one `graph!`.
pub struct Surroundings {
    pub name: Ident,
    /// The modules of stand-ins that calls ask it for.
    stand_ins: RefCell<BTreeSet<Ident>>,
}

impl Surroundings {
    /// The name differs between any two `graph!`s in sight of each other. An edit to a function's body leaves it as it is, so
    /// that rustc can keep what it knows of the other functions.
    pub fn new(items: &[Item]) -> Self {
        struct Bodiless;
        impl VisitMut for Bodiless {
            fn visit_block_mut(&mut self, block: &mut Block) {
                block.stmts.clear();
            }
        }
        let (mut hasher, mut items) = (DefaultHasher::new(), items.to_vec());
        items.iter_mut().for_each(|item| Bodiless.visit_item_mut(item));
        (proc_macro::Span::call_site().line(), quote!(#(#items)*).to_string()).hash(&mut hasher);
        Self { name: format_ident!("__graph_{:x}", hasher.finish()), stand_ins: RefCell::default() }
    }

    /// `expression`, in which the name of `callee` has a stand-in. `__module` is this module or an empty one.
    pub fn with_stand_in(&self, callee: &Ident, expression: &TokenStream) -> TokenStream {
        let stand_in = paths::built_in_twin(callee);
        self.stand_ins.borrow_mut().insert(stand_in.clone());
        let inner = quote!(use __module::__stand_ins::#stand_in as __n; use __n::*; { use __module::*; #expression });
        quote_spanned!(types::start(expression)=> { #inner })
    }

    pub fn declare(&self, private: &TokenStream) -> Option<TokenStream> {
        let (name, stand_ins) = (&self.name, Vec::from_iter(self.stand_ins.take()));
        (!stand_ins.is_empty()).then(|| {
            quote! {
                #[allow(unused, non_snake_case)]
                mod #name {
                    pub(super) use super::*;
                    pub(super) mod __stand_ins {
                        pub(crate) use #private::{foreign::*, ops::*};
                        #(pub(crate) fn #stand_ins() {})*
                    }
                }
            }
        })
    }
}
