//! Types that mention tensors: `f32[batch, 64]`, and options, lists and tuples of those.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Error, Expr, GenericArgument, PathArguments, Result, Token, bracketed};

use super::{desugar, names};

pub const MISPLACED_BOUND: &str = "only an op's result can have a bound: write `_` for any length";

/// A type, as far as it describes tensors.
#[derive(Default)]
pub enum Type {
    Tensor(TensorType),
    Optional(Box<Type>),
    /// A `Vec`, a slice or an array.
    List(Box<Type>),
    Tuple(Vec<Type>),
    /// Any other Rust type.
    #[default]
    Host,
}

pub struct TensorType {
    /// A name or a chain of fields. `_` leaves it open.
    pub element: Option<Expr>,
    pub dims: Vec<Dimension>,
}

#[derive(Clone)]
pub enum Dimension {
    /// `_`
    Any,
    /// `..` or `..lead`: any number of dimensions.
    Rest(Option<Expr>),
    /// A name, or any other Rust expression.
    Single(Expr),
    /// `..=bound`, which only an op's result can have.
    Bounded(Expr),
}

impl Type {
    pub fn new(ty: &syn::Type) -> Result<Self> {
        let holding = |wrap: fn(Box<Self>) -> Self, inner| {
            Self::new(inner).map(|inner| if inner.is_host() { Self::Host } else { wrap(Box::new(inner)) })
        };
        match ty {
            syn::Type::Macro(marker) if marker.mac.path.is_ident(desugar::TENSOR) => {
                marker.mac.parse_body().map(Self::Tensor)
            }
            syn::Type::Group(inner) => Self::new(&inner.elem),
            syn::Type::Paren(inner) => Self::new(&inner.elem),
            syn::Type::Reference(inner) if inner.mutability.is_none() => Self::new(&inner.elem),
            syn::Type::Slice(inner) => holding(Self::List, &inner.elem),
            syn::Type::Array(inner) => holding(Self::List, &inner.elem),
            syn::Type::Tuple(tuple) => {
                let items = tuple.elems.iter().map(Self::new).collect::<Result<Vec<_>>>()?;
                Ok(if items.iter().all(Self::is_host) { Self::Host } else { Self::Tuple(items) })
            }
            _ => match last_segment(ty) {
                Some((name, None)) if name == "Tensor" => Ok(Self::Tensor(TensorType::any())),
                Some((name, Some(inner))) if name == "Option" => holding(Self::Optional, inner),
                Some((name, Some(inner))) if name == "Vec" => holding(Self::List, inner),
                _ => Ok(Self::Host),
            },
        }
    }

    pub fn is_host(&self) -> bool {
        matches!(self, Self::Host)
    }

    /// Every tensor type within.
    pub fn tensors(&self) -> Vec<&TensorType> {
        match self {
            Self::Tensor(tensor) => vec![tensor],
            Self::Optional(inner) | Self::List(inner) => inner.tensors(),
            Self::Tuple(items) => items.iter().flat_map(Self::tensors).collect(),
            Self::Host => Vec::new(),
        }
    }

    /// Whether there is anything to check.
    pub fn constrains(&self) -> bool {
        self.tensors().iter().any(|tensor| tensor.constrains())
    }
}

/// The name of a type, and its first type argument.
pub fn last_segment(ty: &syn::Type) -> Option<(&Ident, Option<&syn::Type>)> {
    let syn::Type::Path(path) = ty else { return None };
    let last = path.path.segments.last()?;
    match &last.arguments {
        PathArguments::None => Some((&last.ident, None)),
        PathArguments::AngleBracketed(list) => match list.args.first()? {
            GenericArgument::Type(inner) => Some((&last.ident, Some(inner))),
            _ => None,
        },
        PathArguments::Parenthesized(_) => None,
    }
}

impl TensorType {
    pub fn any() -> Self {
        Self { element: None, dims: vec![Dimension::Rest(None)] }
    }

    pub fn constrains(&self) -> bool {
        self.element.is_some() || !matches!(self.dims[..], [Dimension::Rest(None)])
    }

    /// The position of the `..`.
    pub fn rest(&self) -> Option<usize> {
        self.dims.iter().position(|dim| matches!(dim, Dimension::Rest(_)))
    }

    /// Whether the type leaves nothing open.
    pub fn is_complete(&self) -> bool {
        self.element.is_some() && !self.dims.iter().any(|dim| matches!(dim, Dimension::Any | Dimension::Rest(None)))
    }

    /// Puts each `..=bound`'s bound in its place, and gives their axes. Those after a `..` count from the end.
    pub fn take_bounds(&mut self) -> Vec<isize> {
        let (rest, rank, mut axes) = (self.rest(), self.dims.len(), Vec::new());
        for (axis, dim) in self.dims.iter_mut().enumerate() {
            if let Dimension::Bounded(bound) = dim {
                *dim = if let Expr::Infer(_) = bound { Dimension::Any } else { Dimension::Single(bound.clone()) };
                axes.push(axis as isize - if rest.is_some_and(|rest| rest < axis) { rank as isize } else { 0 });
            }
        }
        axes
    }
}

impl Parse for TensorType {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut element = TokenStream::new();
        while !input.peek(syn::token::Bracket) {
            element.extend([input.parse::<TokenTree>()?]);
        }
        let element = Some(syn::parse2(element)?).filter(|element| !matches!(element, Expr::Infer(_)));
        let list;
        let brackets = bracketed!(list in input);
        let dims = Vec::from_iter(Punctuated::<Dimension, Token![,]>::parse_terminated(&list)?);
        if dims.iter().filter(|dim| matches!(dim, Dimension::Rest(_))).count() > 1 {
            return Err(Error::new(brackets.span.join(), "a tensor type can have only one `..`"));
        }
        Ok(Self { element, dims })
    }
}

impl Parse for Dimension {
    fn parse(input: ParseStream) -> Result<Self> {
        Ok(match input.parse()? {
            Expr::Infer(_) => Self::Any,
            Expr::Range(syn::ExprRange {
                start: None, limits: syn::RangeLimits::Closed(_), end: Some(end), ..
            }) => Self::Bounded(*end),
            Expr::Range(range) if range.start.is_none() => Self::Rest(range.end.map(|end| *end)),
            expr => Self::Single(expr),
        })
    }
}

/// Replaces each tensor type within a piece of syntax by `Tensor`.
pub struct Erase<'a>(pub &'a TokenStream);

impl VisitMut for Erase<'_> {
    fn visit_type_mut(&mut self, ty: &mut syn::Type) {
        match ty {
            syn::Type::Macro(marker) if marker.mac.path.is_ident(desugar::TENSOR) => {
                let (private, tensor) = (self.0, quote_spanned!(marker.span()=> Tensor));
                *ty = syn::Type::Verbatim(quote!(#private::#tensor));
            }
            _ => syn::visit_mut::visit_type_mut(self, ty),
        }
    }
}

/// The Rust type that stands for `ty`.
pub fn erased(ty: &syn::Type, private: &TokenStream) -> syn::Type {
    let mut ty = ty.clone();
    Erase(private).visit_type_mut(&mut ty);
    ty
}

/// Desugared tokens as the user wrote them, for documentation.
pub fn written(tokens: &impl ToTokens) -> String {
    let mut text = String::new();
    write(tokens.to_token_stream(), &mut text);
    text
}

fn write(tokens: TokenStream, text: &mut String) {
    let mut tokens = tokens.into_iter().peekable();
    while let Some(token) = tokens.next() {
        let after_word = text.ends_with(|last: char| last.is_alphanumeric() || last == '_');
        match token {
            TokenTree::Ident(name) if name == desugar::TENSOR => {
                if let Some(TokenTree::Group(inner)) = tokens.nth(1) {
                    write(inner.stream(), text);
                }
            }
            TokenTree::Group(group) => {
                let delimiters = proc_macro2::Group::new(group.delimiter(), TokenStream::new()).to_string();
                text.extend(delimiters.chars().next());
                write(group.stream(), text);
                text.extend(delimiters.chars().last());
            }
            TokenTree::Punct(mark) => match (mark.as_char(), tokens.peek()) {
                (',', None) => {}
                (':', _) if text.ends_with(':') || mark.spacing() == proc_macro2::Spacing::Joint => text.push(':'),
                (mark @ (',' | ':' | ';'), _) => text.extend([mark, ' ']),
                ('-', Some(TokenTree::Punct(next))) if next.as_char() == '>' => {
                    tokens.next();
                    text.push_str(" -> ");
                }
                (mark @ ('+' | '-' | '*' | '/' | '%'), _) if after_word => text.extend([' ', mark, ' ']),
                (mark, _) => text.push(mark),
            },
            word => text.push_str(&format!("{}{word}", if after_word { " " } else { "" })),
        }
    }
}

/// `DataType::F32`, for an expression such as `f32`.
pub fn literal_data_type(expr: &Expr) -> Option<TokenStream> {
    names::of_expr(expr).and_then(names::data_type).map(|variant| quote!(__popart::DataType::#variant))
}

/// Where some syntax starts.
pub fn start(tokens: &impl ToTokens) -> Span {
    tokens.to_token_stream().into_iter().next().map_or_else(Span::call_site, |first| first.span())
}
