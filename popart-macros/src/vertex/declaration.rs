//! Parsing and checking a vertex.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Fields, ItemStruct, Result, Token, Type, parenthesized};

use crate::syntax::{self, names};

pub struct Declaration {
    /// The types that its type parameters stand for, for each instance. There is at least one.
    pub instances: Vec<Vec<Type>>,
    pub cycles: Option<Expr>,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: Ident,
    pub ty: Type,
    pub kind: Kind,
    pub docs: Vec<syn::Attribute>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// An `Input`, an `Output` or an `InOut`.
    Tensor,
    /// State whose type is one of the type parameters.
    Number,
    /// Any other state.
    State,
}

impl Declaration {
    pub fn new(options: TokenStream, item: &ItemStruct) -> Result<Self> {
        let (types, cycles) = parse_options(options)?;
        let Fields::Named(fields) = &item.fields else {
            return Err(Error::new_spanned(&item.ident, "a vertex's fields need names"));
        };
        if let Some(constant) = item.generics.const_params().next() {
            return Err(Error::new_spanned(constant, "a vertex can't have a const parameter: make it a field"));
        }
        if let Some(lifetime) = item.generics.lifetimes().nth(1) {
            return Err(Error::new_spanned(lifetime, "a vertex has one lifetime, which all its fields share"));
        }
        let parameters: Vec<_> = item.generics.type_params().map(|parameter| &parameter.ident).collect();
        let fields = fields.named.iter().map(|field| Field::new(field, &parameters)).collect::<Result<_>>()?;
        Ok(Self { instances: instances(types, &parameters)?, cycles, fields })
    }

    /// The struct's type for one instance.
    pub fn instance_type(item: &ItemStruct, types: &[Type]) -> TokenStream {
        let (name, lifetime) = (&item.ident, item.generics.lifetimes().map(|_| quote!('_)));
        quote!(#name<#(#lifetime,)* #(#types),*>)
    }
}

fn parse_options(options: TokenStream) -> Result<(Option<Vec<Type>>, Option<Expr>)> {
    let (mut types, mut cycles) = (None, None);
    let parser = syn::meta::parser(|option| {
        let is_repeated = if option.path.is_ident("types") {
            let list;
            parenthesized!(list in option.input);
            types.replace(Vec::from_iter(Punctuated::<Type, Token![,]>::parse_terminated(&list)?)).is_some()
        } else if option.path.is_ident("cycles") {
            cycles.replace(option.value()?.parse()?).is_some()
        } else {
            return Err(option.error("unknown option: a vertex takes `types(…)` and `cycles = …`"));
        };
        if is_repeated { Err(Error::new_spanned(option.path, "this option is given twice")) } else { Ok(()) }
    });
    parser.parse2(options)?;
    Ok((types, cycles))
}

fn instances(types: Option<Vec<Type>>, parameters: &[&Ident]) -> Result<Vec<Vec<Type>>> {
    let instance = |ty: Type| match ty {
        _ if parameters.is_empty() => Err(Error::new_spanned(ty, "the vertex has no type parameter to stand for this")),
        Type::Tuple(tuple) if tuple.elems.len() == parameters.len() => Ok(tuple.elems.into_iter().collect()),
        _ if parameters.len() == 1 => Ok(vec![ty]),
        _ => Err(Error::new_spanned(ty, format!("expected a tuple of {} types, one a parameter", parameters.len()))),
    };
    match (types.filter(|types| !types.is_empty()), parameters.first()) {
        (Some(types), _) => types.into_iter().map(instance).collect(),
        (None, None) => Ok(vec![Vec::new()]),
        (None, Some(first)) => {
            Err(Error::new_spanned(first, format!("say what `{first}` can be: `#[vertex(types(f16, f32))]`")))
        }
    }
}

impl Field {
    fn new(field: &syn::Field, parameters: &[&Ident]) -> Result<Self> {
        let (name, ty) = (field.ident.clone().expect("the fields have names"), field.ty.clone());
        if name == "on_tile" {
            return Err(Error::new_spanned(name, "`on_tile` maps a vertex, so no field can have that name"));
        }
        let kind = kind(&ty, parameters)?;
        Ok(Self { name, ty, kind, docs: syntax::docs(&field.attrs) })
    }
}

fn kind(ty: &Type, parameters: &[&Ident]) -> Result<Kind> {
    let is_tensor = |name: &Ident| ["Input", "Output", "InOut"].iter().any(|tensor| name == tensor);
    match ty {
        Type::Group(group) => kind(&group.elem, parameters),
        Type::Path(it) if it.path.segments.last().is_some_and(|last| is_tensor(&last.ident)) => Ok(Kind::Tensor),
        Type::Path(it) if parameters.iter().any(|parameter| it.path.is_ident(*parameter)) => Ok(Kind::Number),
        Type::Reference(_) => Err(Error::new_spanned(ty, "a vertex sees tensors through `Input`, `Output` or `InOut`")),
        _ if names::within(ty.to_token_stream()).iter().any(|name| parameters.contains(&name)) => {
            Err(Error::new_spanned(ty, "state can be a type parameter, but can't be made from one"))
        }
        _ => Ok(Kind::State),
    }
}
