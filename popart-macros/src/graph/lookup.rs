//! Finds the twins of a callee, of which the macro knows only the name.
//!
//! The callee is a graph function or a user's op, whose twin has its name; a built-in op, whose twin is in `popart::ops`;
//! or any other function, which has none. What is written here compiles in all three cases, because of two facts:
//!
//! - `use name as __n` imports a type only if there is one, and otherwise leaves an outer `__n` in view.
//! - `use __n::*` brings the variant `__Twin` from a twin, and nothing of that name from a module, so that a helper may
//!   share its name with the module that it is in.
//!
//! A built-in op's rule applies only if the callee is that very function, and not a user's own of the same name. Only a real
//! call can tell, since nothing else infers a generic function's parameters. So each callee has a flag, whose type the calls in
//! the body decide, and the shape check is generic in the flags' types.

use std::collections::BTreeSet;
use std::rc::Rc;

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::Path;

use super::surroundings::Surroundings;
use crate::paths::{self, local};
use crate::syntax::{intern, names, types};

/// What one function looks up.
pub struct Lookups {
    /// Those of its `graph!`, unless it is inside another function of that.
    surroundings: Option<Rc<Surroundings>>,
    names: BTreeSet<Ident>,
    /// The callees whose rules the shape check uses.
    callees: Vec<Path>,
    /// The methods whose rules it uses.
    methods: Vec<Ident>,
}

impl Lookups {
    pub fn new(surroundings: Option<Rc<Surroundings>>) -> Self {
        Self { surroundings, names: BTreeSet::new(), callees: Vec::new(), methods: Vec::new() }
    }

    /// `expression`, which mentions `callee`, with a stand-in for that in case it isn't in scope.
    pub fn with_stand_in(&mut self, callee: &Path, expression: TokenStream) -> TokenStream {
        match self.surroundings.clone().filter(|_| callee.get_ident().is_some()) {
            Some(surroundings) => surroundings.with_stand_in(&self.name(callee), &expression),
            None => expression,
        }
    }

    /// The twin that has the name of `callee` where it is called, or `Opaque`.
    pub fn declared(&mut self, callee: &Path) -> TokenStream {
        let (name, alias) = (self.name(callee), alias(callee));
        match callee.get_ident() {
            Some(_) => quote!({ use __scope::#name as __n; use __n::*; __Twin }),
            None => quote!({ #[allow(unused_imports)] use #callee as #alias; use __n::*; __Twin }),
        }
    }

    /// An expression in which `__Twin` and `__function` are those of the built-in op with the name of `callee`, if there is one.
    pub fn built_in(&mut self, callee: &Path, expression: TokenStream) -> TokenStream {
        let twin = paths::built_in_twin(&self.name(callee));
        quote!({ use __built_in::#twin as __n; use __n::*; #expression })
    }

    /// A constant that says whether an op or a graph function with the name of `callee` gives a `Vec`.
    pub fn gives_list(&mut self, callee: &Path) -> TokenStream {
        let (declared, built_in) = (self.declared(callee), self.built_in(callee, quote!(__Twin)));
        quote!(__popart::gives_list(&#declared) || __popart::gives_list(&#built_in))
    }

    /// Notes the callee's name.
    fn name(&mut self, path: &Path) -> Ident {
        let name = names::neutral(&path.segments.last().expect("a path has a segment").ident);
        self.names.insert(name.clone());
        name
    }

    /// The verdict of the rule of `callee` on a call.
    pub fn rule(&mut self, callee: &Path, call: &TokenStream) -> TokenStream {
        let index = intern(&mut self.callees, callee.clone(), types::written);
        let (rule, flag) = (format_ident!("__rule_{index}"), flag_type(index));
        quote!(#rule(#flag::IS_BUILT_IN, #call))
    }

    /// The verdict on a call of the op that a method of this name is.
    pub fn method_rule(&mut self, method: &Ident, call: &TokenStream) -> TokenStream {
        let rule = format_ident!("__method_rule_{}", intern(&mut self.methods, method.clone(), Ident::to_string));
        quote!(#rule(#call))
    }

    /// The variable whose type tells the shape check whether `callee` is built in, if the check asks.
    pub fn flag(&self, callee: &Path) -> Option<Ident> {
        let written = types::written(callee);
        self.callees.iter().position(|path| types::written(path) == written).map(flag_variable)
    }

    /// Statements that declare the flags, and run the shape check's.
    ///
    /// The check is a constant in a pattern, because that is evaluated under `cargo check` even if it is generic. rustc gets to it
    /// only once the function's types are right, so a mistake that both would find is reported once.
    pub fn check(&mut self, statements: &TokenStream) -> TokenStream {
        let (call, is_built_in) = (local("call"), local("is_built_in"));
        let mut rules = TokenStream::new();
        for (index, path) in self.callees.clone().iter().enumerate() {
            let (rule, declared) = (format_ident!("__rule_{index}"), self.declared(path));
            let built_in = self.built_in(path, quote!(__Twin));
            rules.extend(quote! {
                const fn #rule(#is_built_in: bool, #call: &__popart::Call<'_>) -> __popart::Verdict {
                    match (#built_in, #declared) {
                        (twin, _) if #is_built_in => twin.__rule(#call),
                        (_, twin) if __popart::shape_check::is_users(&twin) => twin.__rule(#call),
                        _ => __Twin.__rule(#call),
                    }
                }
            });
        }
        for (index, name) in self.methods.clone().into_iter().enumerate() {
            let (rule, path) = (format_ident!("__method_rule_{index}"), name.into());
            let (declared, built_in) = (self.declared(&path), self.built_in(&path, quote!(__Twin)));
            rules.extend(quote! {
                const fn #rule(#call: &__popart::Call<'_>) -> __popart::Verdict {
                    match (#built_in, #declared) {
                        (_, twin) if __popart::shape_check::is_op(&twin) => twin.__rule(#call),
                        (twin, _) => twin.__rule(#call),
                    }
                }
            });
        }
        let flags = Vec::from_iter((0..self.callees.len()).map(flag_variable));
        let types = Vec::from_iter((0..self.callees.len()).map(flag_type));
        quote! {
            #[allow(unused, deprecated, clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction)]
            let (#(#flags,)*) = {
                #rules
                struct __Check<T>(T);
                impl<#(#types: __popart::Flag),*> __Check<(#(#types,)*)> {
                    const PASSED: ::core::marker::PhantomData<(#(#types,)*)> = { #statements ::core::marker::PhantomData };
                }
                #(let #flags = 0;)*
                let __Check::PASSED = __popart::type_of(&(#(#flags,)*));
                (#(#flags,)*)
            };
        }
    }

    /// A function's code, with the items that its look-ups rely on.
    pub fn around(&self, private: &TokenStream, code: &TokenStream) -> TokenStream {
        if self.names.is_empty() {
            return code.clone();
        }
        let (names, twins) = (self.names.iter(), Vec::from_iter(self.names.iter().map(paths::built_in_twin)));
        let module = Vec::from_iter(self.surroundings.iter().map(|it| &it.name));
        // The empty functions let each name be imported whether or not it is also a type's.
        quote! {
            #[allow(unused, non_snake_case)]
            mod __scope {
                pub(super) use super::*;
                #(pub(super) fn #names() {})*
                #(pub(super) fn #module() {})*
            }
            #[allow(unused, non_snake_case)]
            mod __built_in {
                pub(super) use #private::ops::*;
                #(pub(super) fn #twins() {})*
            }
            #[allow(unused, non_snake_case)]
            mod __module {
                pub(super) mod __stand_ins {
                    #(pub(crate) fn #twins() {})*
                }
            }
            mod __n {}
            #[allow(unused_imports)]
            use #private::{Opaque::__Twin, no_function as __function};
            {
                #(#[allow(unused_imports)] use __scope::#module as __module;)*
                #code
            }
        }
    }
}

fn flag_variable(index: usize) -> Ident {
    local(format_args!("flag_{index}"))
}

fn flag_type(index: usize) -> Ident {
    format_ident!("__Flag{index}")
}

/// The twin of a callee that must have one.
pub fn twin(callee: &Path) -> TokenStream {
    quote_spanned!(types::start(callee)=> #callee::__Twin)
}

/// The callee itself. One with a path comes through an import, as its twin does, so that a wrong path is reported once.
pub fn function(callee: &Path) -> TokenStream {
    let alias = alias(callee);
    if callee.get_ident().is_some() { quote!(#callee) } else { quote!({ use #callee as #alias; #alias }) }
}

/// All imports of a path that doesn't exist have one span, and so rustc reports them as one.
fn alias(callee: &Path) -> Ident {
    Ident::new("__n", callee.segments.last().expect("a path has a segment").ident.span())
}
