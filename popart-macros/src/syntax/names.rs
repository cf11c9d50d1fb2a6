//! What the spelling of a name says, and where names occur.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::visit::Visit;
use syn::{Expr, Pat, PatIdent};

const INTEGERS: &[&str] = &["u8", "u16", "u32", "u64", "u128", "usize", "i8", "i16", "i32", "i64", "i128", "isize"];

#[rustfmt::skip]
const ELEMENT_TYPES: &[&str] = &[
    "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64",
    "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "f8e8m0", "f4e2m1", "u4", "i4", "u2", "i2",
];

/// The variant of `DataType` that a name such as `f32` stands for.
pub fn data_type(name: &Ident) -> Option<Ident> {
    let text = name.to_string();
    if text == "bool" {
        return Some(Ident::new("Bool", name.span()));
    }
    ELEMENT_TYPES.contains(&text.as_str()).then(|| Ident::new(&text.to_uppercase(), name.span()))
}

/// Whether this is one of Rust's number types.
pub fn is_number(name: &Ident) -> bool {
    INTEGERS.iter().any(|integer| name == integer) || name == "f32" || name == "f64"
}

/// Whether this is a type whose name is in lower case.
pub fn is_primitive(name: &Ident) -> bool {
    is_number(name) || data_type(name).is_some() || name == "str" || name == "char"
}

/// Whether this is spelled like a variable, a function or a module.
pub fn is_lower_case(name: &Ident) -> bool {
    !text(name).trim_start_matches('_').starts_with(char::is_uppercase)
}

/// Whether this is spelled like a constant.
pub fn is_upper_case(name: &Ident) -> bool {
    !is_lower_case(name) && !text(name).contains(char::is_lowercase)
}

/// The name without any `r#`.
pub fn text(name: &Ident) -> String {
    name.unraw().to_string()
}

/// The same name with a span that sends no editor and no lint to the user's token. It is raw, since it may be a keyword in this
/// crate's edition and not in the user's.
pub fn neutral(name: &Ident) -> Ident {
    match text(name).as_str() {
        keyword @ ("crate" | "self" | "Self" | "super") => Ident::new(&format!("{keyword}_"), Span::call_site()),
        text => Ident::new_raw(text, Span::call_site()),
    }
}

/// The name that an expression consists of.
pub fn of_expr(expr: &Expr) -> Option<&Ident> {
    match peel(expr) {
        Expr::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

/// The name that a type consists of.
pub fn of_type(ty: &syn::Type) -> Option<&Ident> {
    match ty {
        syn::Type::Group(group) => of_type(&group.elem),
        syn::Type::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

/// An expression without its parentheses, or the invisible ones of a `macro_rules!` fragment.
pub fn peel(expr: &Expr) -> &Expr {
    match expr {
        Expr::Paren(inner) if inner.attrs.is_empty() => peel(&inner.expr),
        Expr::Group(inner) => peel(&inner.expr),
        _ => expr,
    }
}

/// The variables that a pattern binds.
pub fn bound_by(pattern: &Pat) -> Vec<&PatIdent> {
    struct Bindings<'a>(Vec<&'a PatIdent>);
    impl<'a> Visit<'a> for Bindings<'a> {
        fn visit_pat_ident(&mut self, binding: &'a PatIdent) {
            if is_lower_case(&binding.ident) {
                self.0.push(binding);
            }
            syn::visit::visit_pat_ident(self, binding);
        }
    }
    let mut bindings = Bindings(Vec::new());
    bindings.visit_pat(pattern);
    bindings.0
}

/// Every identifier among some tokens.
pub fn within(tokens: TokenStream) -> Vec<Ident> {
    let names = tokens.into_iter().flat_map(|token| match token {
        TokenTree::Ident(name) => vec![name],
        TokenTree::Group(group) => within(group.stream()),
        _ => Vec::new(),
    });
    names.collect()
}

/// `LayerNorm` as `layer_norm`, `RMSNorm` as `rms_norm`, `Conv2d` as `conv2d`.
pub fn snake_case(name: &str) -> String {
    let letters: Vec<char> = name.chars().collect();
    let mut snake = String::new();
    for (index, letter) in letters.iter().enumerate() {
        let ends_acronym = letters.get(index + 1).is_some_and(|next| next.is_lowercase());
        if index > 0 && letter.is_uppercase() && (!letters[index - 1].is_uppercase() || ends_acronym) {
            snake.push('_');
        }
        snake.extend(letter.to_lowercase());
    }
    snake
}

/// The local names in scope, innermost last, and what is known of each.
#[derive(Clone)]
pub struct Scope<T>(Vec<(String, T)>);

impl<T> Default for Scope<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Scope<T> {
    pub fn bind(&mut self, name: &Ident, meaning: T) {
        self.0.push((text(name), meaning));
    }

    pub fn get(&self, name: &Ident) -> Option<&T> {
        let name = text(name);
        self.0.iter().rev().find(|(bound, _)| *bound == name).map(|(_, meaning)| meaning)
    }

    pub fn get_mut(&mut self, name: &Ident) -> Option<&mut T> {
        let name = text(name);
        self.0.iter_mut().rev().find(|(bound, _)| *bound == name).map(|(_, meaning)| meaning)
    }

    /// A mark to [`leave`](Self::leave) at, which forgets the names bound since.
    pub fn enter(&self) -> usize {
        self.0.len()
    }

    pub fn leave(&mut self, mark: usize) {
        self.0.truncate(mark);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn type_names_become_function_names() {
        let names = ["Add", "LayerNorm", "RMSNorm", "Conv2d", "L1Loss", "LSTM", "TopK"].map(super::snake_case);
        assert_eq!(names, ["add", "layer_norm", "rms_norm", "conv2d", "l1_loss", "lstm", "top_k"]);
    }
}
