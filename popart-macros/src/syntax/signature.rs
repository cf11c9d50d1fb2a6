//! Signatures, and the code that binds their names from arguments and checks arguments against them.
//!
//! That code works on `shape::Value`s and calls only `const fn`s, so it serves under `cargo check` and while a graph is
//! built. The two differ in what they know of host expressions, which a [`Meaning`] supplies.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::{Error, Expr, Generics, Result, TypeParamBound, WherePredicate};

use super::types::{self, Dimension, TensorType, Type};
use super::{names, values};
use crate::paths::local;

#[derive(Default)]
pub struct Signature {
    pub parameters: Vec<Parameter>,
    pub result: Type,
    /// The names that the arguments bind.
    pub names: Vec<(Ident, Role)>,
    /// Bounds such as `T: Float`.
    classes: Vec<(Ident, Ident)>,
}

pub struct Parameter {
    pub name: Ident,
    pub ty: Type,
}

/// What a name or an expression in a tensor type stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Element,
    Length,
    Lengths,
}

/// Gives the `Value` of an expression in a tensor type.
pub type Meaning<'a> = &'a dyn Fn(&Expr, Role) -> TokenStream;

/// Turns a `Ruling` into what it accepts, and deals with a refusal.
pub type Enforce<'a> = &'a dyn Fn(TokenStream) -> TokenStream;

impl Signature {
    pub fn new(generics: &Generics, parameters: Vec<Parameter>, result: Type) -> Result<Self> {
        let mut names: Vec<(Ident, Role)> = Vec::new();
        let tensors = parameters.iter().flat_map(|parameter| parameter.ty.tensors());
        for (name, role) in tensors.flat_map(mentions).filter(|(name, role)| is_new(name, *role, generics)) {
            match names.iter().find(|(bound, _)| bound == name) {
                Some((_, first)) if *first != role => {
                    return Err(Error::new(name.span(), format!("`{name}` names both one dimension and several")));
                }
                None if parameters.iter().all(|parameter| parameter.name != *name) => names.push((name.clone(), role)),
                _ => {}
            }
        }
        let classes = classes(generics, &names)?;
        Ok(Self { parameters, result, names, classes })
    }

    pub fn binds(&self, name: &Ident) -> bool {
        self.names.iter().any(|(bound, _)| bound == name)
    }

    /// Every lone name in a tensor type.
    pub fn lone_names(&self) -> impl Iterator<Item = &Ident> {
        let types = self.parameters.iter().map(|parameter| &parameter.ty).chain([&self.result]);
        types.flat_map(Type::tensors).flat_map(mentions).map(|(name, _)| name)
    }

    /// The variable that holds the `Value` of a parameter, or of a name that the arguments bind.
    pub fn variable(name: &Ident) -> Ident {
        local(format_args!("value_of_{}", names::text(name)))
    }

    /// The variable that holds the `Value` of `expr`, if that is a parameter or a name that the arguments bind.
    pub fn known(&self, expr: &Expr) -> Option<TokenStream> {
        let name = names::of_expr(expr)?;
        let variable = Self::variable(name);
        (self.binds(name) || self.parameters.iter().any(|parameter| parameter.name == *name)).then(|| quote!(#variable))
    }

    /// Binds each name's variable from those of the parameters.
    pub fn bind(&self) -> TokenStream {
        let bindings = self.names.iter().map(|(name, role)| {
            let mut sources = Vec::new();
            for Parameter { name: parameter, ty } in &self.parameters {
                let variable = Self::variable(parameter);
                find_sources(name, ty, &quote!(#variable), &mut sources);
            }
            let sources = sources.into_iter();
            let (wrap, best) = match role {
                Role::Element => (quote!(from_type), sources.reduce(|a, b| quote!(__popart::either_type(#a, #b)))),
                Role::Length => (quote!(from_dim), sources.reduce(|a, b| quote!(#a.or(#b)))),
                Role::Lengths => (quote!(Lengths), sources.reduce(|a, b| quote!(__popart::either_rank(#a, #b)))),
            };
            let variable = Self::variable(name);
            quote!(let #variable = __popart::Value::#wrap(#best);)
        });
        bindings.collect()
    }

    /// Checks each parameter's variable against its type.
    pub fn check(&self, meaning: Meaning, enforce: Enforce) -> TokenStream {
        let checks = self.parameters.iter().map(|Parameter { name, ty }| {
            let (what, variable) = (names::text(name), Self::variable(name));
            each_tensor(ty, &quote!(#variable), &mut |tensor, actual| {
                let class = self.class_of(tensor).map(|class| {
                    let check = enforce(quote!(__popart::expect_class(#what, #actual, __popart::TypeClass::#class)));
                    quote!(let _ = #check;)
                });
                let fit =
                    self.can_misfit(tensor).then(|| conform(&format!("`{what}`"), tensor, actual, meaning, enforce));
                quote!(#class #fit)
            })
        });
        checks.collect()
    }

    /// The `Outputs` that the result's type declares.
    pub fn outputs(&self, meaning: Meaning) -> TokenStream {
        let shape = |ty: &Type| match ty {
            Type::Tensor(tensor) => Some(declared(tensor, None, meaning)),
            _ => None,
        };
        match (&self.result, shape(&self.result)) {
            (_, Some(shape)) => quote!(__popart::Outputs::one(#shape)),
            (Type::Tuple(items), _) => {
                let unknown = || quote!(__popart::Shape::UNKNOWN);
                let shapes = items.iter().map(|item| shape(item).unwrap_or_else(unknown));
                quote!(__popart::Outputs::several(&[#(#shapes),*]))
            }
            _ => quote!(__popart::Outputs::UNKNOWN),
        }
    }

    fn class_of(&self, tensor: &TensorType) -> Option<&Ident> {
        let element = names::of_expr(tensor.element.as_ref()?)?;
        self.classes.iter().find(|(name, _)| name == element).map(|(_, class)| class)
    }

    /// Whether some tensor fails to have this type. None fails to be a `T[..s]`, unless those names recur.
    fn can_misfit(&self, tensor: &TensorType) -> bool {
        let is_free = |expr: &Option<Expr>| {
            let occurrences = |name: &Ident| -> usize {
                let count = |Parameter { ty, .. }: &Parameter| {
                    let within = ty.tensors().into_iter().flat_map(mentions).filter(|(other, _)| *other == name);
                    within.count() * if matches!(ty, Type::List(_)) { 2 } else { 1 }
                };
                self.parameters.iter().map(count).sum()
            };
            expr.as_ref().is_none_or(|expr| names::of_expr(expr).is_some_and(|n| self.binds(n) && occurrences(n) == 1))
        };
        !matches!(&tensor.dims[..], [Dimension::Rest(rest)] if is_free(rest) && is_free(&tensor.element))
    }
}

/// The lone names in a tensor type.
fn mentions(tensor: &TensorType) -> impl Iterator<Item = (&Ident, Role)> {
    let dims = tensor.dims.iter().filter_map(|dim| match dim {
        Dimension::Single(expr) => Some((expr, Role::Length)),
        Dimension::Rest(Some(expr)) => Some((expr, Role::Lengths)),
        _ => None,
    });
    let exprs = tensor.element.iter().map(|expr| (expr, Role::Element)).chain(dims);
    exprs.filter_map(|(expr, role)| Some((names::of_expr(expr)?, role)))
}

fn is_new(name: &Ident, role: Role, generics: &Generics) -> bool {
    match role {
        Role::Element => is_letter(name) || generics.type_params().any(|parameter| parameter.ident == *name),
        Role::Length | Role::Lengths => names::is_lower_case(name),
    }
}

/// Whether this is `T`, `T1` or the like.
fn is_letter(name: &Ident) -> bool {
    names::is_upper_case(name) && name.to_string().trim_end_matches(char::is_numeric).len() == 1
}

fn classes(generics: &Generics, names: &[(Ident, Role)]) -> Result<Vec<(Ident, Ident)>> {
    let inline = generics.type_params().map(|parameter| (&parameter.ident, &parameter.bounds));
    let clauses = generics.where_clause.iter().flat_map(|clause| &clause.predicates).filter_map(|predicate| {
        let WherePredicate::Type(predicate) = predicate else { return None };
        Some((names::of_type(&predicate.bounded_ty)?, &predicate.bounds))
    });
    let mut classes = Vec::new();
    for (name, bounds) in inline.chain(clauses).filter(|(name, _)| names.iter().any(|(bound, _)| bound == *name)) {
        for bound in bounds {
            let class = if let TypeParamBound::Trait(bound) = bound { bound.path.segments.last() } else { None };
            match class.map(|last| &last.ident) {
                Some(class) if class == "Element" => {}
                Some(class) if class == "Float" || class == "Integer" || class == "Number" => {
                    classes.push((name.clone(), class.clone()));
                }
                _ => {
                    return Err(Error::new_spanned(bound, "an element type's bound is `Float`, `Integer` or `Number`"));
                }
            }
        }
    }
    Ok(classes)
}

/// Collects what each occurrence of `name` in `ty` says of it.
fn find_sources(name: &Ident, ty: &Type, value: &TokenStream, sources: &mut Vec<TokenStream>) {
    let is_name = |expr: &Expr| names::of_expr(expr) == Some(name);
    match ty {
        Type::Tensor(tensor) => {
            let (layout, text) = (layout(tensor), names::text(name));
            sources.extend(
                tensor.element.as_ref().filter(|expr| is_name(expr)).map(|_| quote!(#value.shape().data_type())),
            );
            for (index, dim) in tensor.dims.iter().enumerate() {
                let position = index - usize::from(tensor.rest().is_some_and(|rest| rest < index));
                match dim {
                    Dimension::Single(expr) if is_name(expr) => {
                        sources.push(quote!(#layout.dim(&#value.shape(), #position, #text)));
                    }
                    Dimension::Rest(Some(expr)) if is_name(expr) => sources.push(quote!(#layout.rest(&#value.shape()))),
                    _ => {}
                }
            }
        }
        Type::Optional(inner) => find_sources(name, inner, value, sources),
        Type::List(inner) => find_sources(name, inner, &quote!(#value.part(0)), sources),
        Type::Tuple(items) => {
            for (index, item) in items.iter().enumerate() {
                find_sources(name, item, &quote!(#value.part(#index)), sources);
            }
        }
        Type::Host => {}
    }
}

fn layout(tensor: &TensorType) -> TokenStream {
    let (before, after) = match tensor.rest() {
        Some(rest) => (quote!(Some(#rest)), tensor.dims.len() - rest - 1),
        None => (quote!(None), tensor.dims.len()),
    };
    quote!((__popart::Layout { before: __popart::#before, after: #after }))
}

/// Runs the statements that `visit` gives for the `Shape` of each tensor in a value.
pub fn each_tensor(
    ty: &Type,
    value: &TokenStream,
    visit: &mut dyn FnMut(&TensorType, &TokenStream) -> TokenStream,
) -> TokenStream {
    match ty {
        Type::Tensor(tensor) => visit(tensor, &quote!(#value.shape())),
        Type::Optional(inner) => each_tensor(inner, value, visit),
        Type::Tuple(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| each_tensor(item, &quote!(#value.part(#index)), visit))
            .collect(),
        Type::List(inner) => {
            let (index, item) = (local("index"), local("item"));
            let body = each_tensor(inner, &quote!(#item), visit);
            if body.is_empty() {
                return body;
            }
            quote! {
                let mut #index = 0;
                while __popart::has_item(#value.parts(), #index) {
                    let #item = &#value.part(#index);
                    #index += 1;
                    { #body }
                }
            }
        }
        Type::Host => TokenStream::new(),
    }
}

/// A statement that refuses `actual`, which `what` names, unless it has the type `tensor`.
pub fn conform(
    what: &str,
    tensor: &TensorType,
    actual: &TokenStream,
    meaning: Meaning,
    enforce: Enforce,
) -> TokenStream {
    let declared = declared(tensor, Some(actual), meaning);
    let check = enforce(quote!(__popart::conform(#what, #actual, #declared)));
    quote!(let _ = #check;)
}

/// The `Shape` that a tensor type declares. A bare `..` takes its dimensions from `actual`.
pub fn declared(tensor: &TensorType, actual: Option<&TokenStream>, meaning: Meaning) -> TokenStream {
    let element = tensor.element.as_ref().map_or_else(values::unknown, |element| meaning(element, Role::Element));
    let single = |dim: &Dimension| match dim {
        Dimension::Single(expr) => meaning(expr, Role::Length),
        Dimension::Bounded(bound) => Error::new_spanned(bound, types::MISPLACED_BOUND).into_compile_error(),
        Dimension::Any | Dimension::Rest(_) => values::unknown(),
    };
    let rest = tensor.rest().unwrap_or(tensor.dims.len());
    let (before, after) = (tensor.dims[..rest].iter().map(single), tensor.dims.iter().skip(rest + 1).map(single));
    let between = match (tensor.dims.get(rest), actual) {
        (None, _) => return quote!(__popart::shape_of(#element, &[#(#before),*])),
        (Some(Dimension::Rest(Some(expr))), _) => {
            let lengths = meaning(expr, Role::Lengths);
            quote!(#lengths.dims())
        }
        (_, Some(actual)) if rest > 0 => {
            let layout = layout(tensor);
            quote!(#layout.rest(&#actual))
        }
        _ => quote!(__popart::Shape::UNKNOWN),
    };
    quote!(__popart::shape_around(#element, &[#(#before),*], #between, &[#(#after),*]))
}

/// The `DataType` of an element type that is no variable: `f32`, or a Rust type such as an alias of it.
pub fn fixed_element(expr: &Expr) -> Option<TokenStream> {
    let name = names::of_expr(expr)?;
    let is_type = is_letter(name) || !names::is_lower_case(name) && !names::is_upper_case(name);
    types::literal_data_type(expr).or_else(|| is_type.then(|| quote!(<#name as __popart::Element>::DATA_TYPE)))
}

/// What the source says of an expression in a tensor type, given the values that are `known`.
pub fn constant_meaning(expr: &Expr, role: Role, known: &dyn Fn(&Expr) -> Option<TokenStream>) -> TokenStream {
    match fixed_element(expr) {
        Some(data_type) if role == Role::Element && known(expr).is_none() => quote!(__popart::Value::Type(#data_type)),
        _ => values::of(expr, known),
    }
}

/// The `Value` of a name that the arguments bind, when there are no arguments.
pub fn open_value(name: &Ident, role: Role) -> TokenStream {
    let text = names::text(name);
    match role {
        Role::Element => values::unknown(),
        Role::Length => quote!(__popart::Value::Named(#text)),
        Role::Lengths => quote!(__popart::Value::Lengths(__popart::Shape::UNKNOWN)),
    }
}

/// Returns a refusal from the enclosing rule.
pub fn propagate(ruling: TokenStream) -> TokenStream {
    quote!(__popart::check!(#ruling))
}
