//! The Rust function that a graph function becomes: it checks its arguments, runs the body and checks the result.

use std::cell::RefCell;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::visit_mut::VisitMut;
use syn::{
    Attribute, Block, Expr, FnArg, GenericParam, Generics, ItemFn, Pat, Result, ReturnType, Stmt, WherePredicate,
    parse_quote,
};

use super::context::Context;
use super::{forms, thresholds};
use crate::paths::local;
use crate::syntax::keywords::default_value;
use crate::syntax::signature::{self, Parameter, Role, Signature};
use crate::syntax::types::{self, Erase, Type};
use crate::syntax::{desugar, names};

pub struct Function {
    /// As written, except that every parameter's pattern is a name.
    pub item: ItemFn,
    pub signature: Signature,
    /// Each parameter's default.
    pub defaults: Vec<Option<Expr>>,
    /// The type and constant parameters that remain Rust's, with those of any `impl` block.
    pub generics: Vec<Ident>,
}

pub fn stub() -> Block {
    parse_quote!({ ::core::unreachable!() })
}

impl Function {
    /// A function whose signature is wrong becomes a stub, beside the error.
    pub fn new(mut item: ItemFn, outer: &Generics) -> (Self, Option<TokenStream>) {
        name_parameters(&mut item);
        AnnotateClosures.visit_block_mut(&mut item.block);
        let mut defaults = Vec::new();
        let (signature, error) =
            match take_defaults(&mut item.sig, &mut defaults).and_then(|()| parse_signature(&item.sig)) {
                Ok(signature) => (signature, None),
                Err(error) => {
                    *item.block = stub();
                    item.attrs.push(parse_quote!(#[allow(unused_variables)]));
                    loosen(&mut item.sig);
                    defaults.fill(None);
                    (parse_signature(&item.sig).unwrap_or_default(), Some(error.into_compile_error()))
                }
            };
        let generics = outer.params.iter().chain(&item.sig.generics.params).filter_map(parameter_name);
        let generics = generics.filter(|name| !signature.binds(name)).cloned().collect();
        (Self { item, signature, defaults, generics }, error)
    }

    pub fn name(&self) -> String {
        names::text(&self.item.sig.ident)
    }

    /// How many parameters have no default.
    pub fn required(&self) -> usize {
        self.defaults.iter().take_while(|default| default.is_none()).count()
    }

    pub fn has_defaults(&self) -> bool {
        self.required() < self.defaults.len()
    }

    /// The parameters other than `self`, with their patterns and types as written.
    pub fn parameters(&self) -> impl Iterator<Item = (&Parameter, &syn::PatType)> {
        self.signature.parameters.iter().zip(typed_inputs(&self.item.sig))
    }

    /// The value of a path that starts with a generic parameter, which a constant outside the function can't know.
    pub fn generic_value(&self, expr: &Expr) -> Option<TokenStream> {
        let Expr::Path(path) = expr else { return None };
        let first = &path.path.segments.first()?.ident;
        (self.generics.contains(first) || first == "Self").then(crate::syntax::values::unknown)
    }

    /// What to blame for a result of the wrong type.
    pub fn result_tokens(&self) -> TokenStream {
        match (self.item.block.stmts.last(), &self.item.sig.output) {
            (Some(Stmt::Expr(tail, None)), _) => tail.to_token_stream(),
            (_, output) => output.to_token_stream(),
        }
    }

    /// The signature that Rust sees. An element type that the arguments bind is a value, and no generic parameter.
    pub fn rust_signature(&self, context: &Context) -> syn::Signature {
        let mut sig = self.item.sig.clone();
        Erase(&context.private).visit_signature_mut(&mut sig);
        let is_bound = |name: Option<&Ident>| name.is_some_and(|name| self.signature.binds(name));
        let Generics { params, where_clause, .. } = &mut sig.generics;
        let kept = |parameter: &GenericParam| !matches!(parameter, GenericParam::Type(ty) if is_bound(Some(&ty.ident)));
        *params = std::mem::take(params).into_iter().filter(kept).collect();
        if let Some(clause) = where_clause {
            let kept = |bound: &WherePredicate| !matches!(bound, WherePredicate::Type(ty) if is_bound(names::of_type(&ty.bounded_ty)));
            clause.predicates = std::mem::take(&mut clause.predicates).into_iter().filter(kept).collect();
        }
        sig
    }

    /// The attributes and the code of the Rust function, given its body as `body` has rewritten it.
    pub fn expand(&self, context: &Context, block: &Block) -> (Vec<Attribute>, TokenStream) {
        let mut attrs = self.item.attrs.clone();
        attrs.retain(|attribute| !attribute.path().is_ident(forms::UNCHECKED) && !forms::is_mark(attribute));
        let constrains =
            self.signature.result.constrains() || self.signature.parameters.iter().any(|p| p.ty.constrains());
        let body = if constrains || self.has_defaults() || self.credits_caller() {
            attrs.retain(|attribute| !attribute.path().is_ident("track_caller"));
            attrs.extend(self.documentation().chain([parse_quote!(#[track_caller])]));
            self.checked(&self.rust_signature(context).output, block)
        } else {
            let statements = &block.stmts;
            quote!({ #(#statements)* })
        };
        let literals = Vec::from_iter(thresholds::literals(&self.item.block));
        let noted = (!literals.is_empty() && self.item.sig.constness.is_none())
            .then(|| quote!(__popart::compares_with(&[#(#literals),*]);));
        (attrs, quote!(#noted #body))
    }

    /// Whether it is marked `#[track_caller]`, so that its ops count as written at its call.
    fn credits_caller(&self) -> bool {
        self.item.sig.constness.is_none()
            && self.item.attrs.iter().any(|attribute| attribute.path().is_ident("track_caller"))
    }

    /// Shows the tensor types and the defaults, which the Rust signature has lost.
    fn documentation(&self) -> impl Iterator<Item = Attribute> {
        let syn::Signature { ident, generics, inputs, output, .. } = &self.item.sig;
        let receivers = inputs.len() - self.defaults.len();
        let defaults = std::iter::repeat_n(&None, receivers).chain(&self.defaults);
        let inputs = Vec::from_iter(inputs.iter().zip(defaults).map(|(input, default)| match default {
            Some(default) => format!("{} = {}", types::written(input), types::written(default)),
            None => types::written(input),
        }));
        let (name, output) = (types::written(&quote!(#ident #generics)), types::written(output));
        let mut lines = vec![format!("{name}({}){output}", inputs.join(", "))];
        if lines[0].len() > 100 {
            let inputs = inputs.iter().map(|input| format!("    {input},"));
            lines = [format!("{name}(")].into_iter().chain(inputs).chain([format!("){output}")]).collect();
        }
        let lines = ["".into(), "```text".into()].into_iter().chain(lines).chain(["```".into()]);
        lines.map(|line: String| format!(" {line}")).map(|line| parse_quote!(#[doc = #line]))
    }

    /// Runs `block` between the checks. Its closures keep `#[track_caller]`, which blames the caller for a wrong
    /// argument, from blaming the caller for everything.
    fn checked(&self, output: &ReturnType, block: &Block) -> TokenStream {
        let (signature, name) = (&self.signature, self.name());
        let described =
            signature.parameters.iter().filter(|parameter| parameter.ty.constrains()).map(|Parameter { name, ty }| {
                let (variable, description) = (Signature::variable(name), describe(ty, &quote!(#name)));
                quote!(let #variable = #description;)
            });
        let bound = signature.bind();
        let visible = signature.names.iter().map(|(name, role)| {
            let value = Signature::variable(name);
            let read = match role {
                Role::Element => quote!(: __popart::DataType = __popart::bound_type(&#value)),
                Role::Length => quote!(: ::core::primitive::usize = __popart::bound_length(&#value)),
                Role::Lengths => quote!(: &[::core::primitive::usize] = &__popart::bound_lengths(&#value)),
            };
            quote!(#[allow(unused_variables, non_snake_case)] let #name #read;)
        });

        // Host expressions are evaluated first, since the body may change or consume what they read.
        let evaluated = RefCell::new(Vec::new());
        let meaning = |expr: &Expr, role| match names::of_expr(expr).filter(|name| signature.binds(name)) {
            Some(name) => Signature::variable(name).into_token_stream(),
            None => {
                let (variable, value) =
                    (local(format_args!("declared_{}", evaluated.borrow().len())), host_value(expr, role, false));
                evaluated.borrow_mut().push(quote!(let #variable = #value;));
                variable.into_token_stream()
            }
        };
        let arguments = signature.check(&meaning, &|ruling| enforce(&name, &ruling, Span::call_site()));
        let called = if self.credits_caller() { quote!(__popart::credited) } else { quote!(__popart::called) };
        let run = if signature.result.is_host() {
            quote!(#called(|| #block))
        } else {
            let (result, span) = (local("result"), types::start(&self.result_tokens()));
            let check = check_value(&signature.result, &result, ("the result", &name, span), &meaning);
            quote!(#called(|| { let #result = __popart::run(|| #output #block); #check #result }))
        };
        let evaluated = evaluated.into_inner();
        let [given, defaulted] = if self.has_defaults() { take_parameters(self) } else { Default::default() };
        quote!(#given #(#described)* #bound #(#visible)* #defaulted #(#evaluated)* #arguments #run)
    }
}

/// Statements that check a variable against its type. `blame` says what it is, in which function, and where.
pub fn check_value(ty: &Type, variable: &Ident, blame: (&str, &str, Span), meaning: signature::Meaning) -> TokenStream {
    if !ty.constrains() {
        return TokenStream::new();
    }
    let ((what, function, span), value) = (blame, local("description"));
    let description = describe(ty, &quote!(#variable));
    let checks = signature::each_tensor(ty, &quote!(#value), &mut |tensor, actual| {
        signature::conform(what, tensor, actual, meaning, &|ruling| enforce(function, &ruling, span))
    });
    quote!(let #value = #description; #checks)
}

fn enforce(function: &str, ruling: &TokenStream, span: Span) -> TokenStream {
    quote_spanned!(span=> __popart::enforce(#function, #ruling))
}

/// The `Value` of an expression in a tensor type, while the graph is built. A local name is never a Rust type.
pub fn host_value(expr: &Expr, role: Role, is_local: bool) -> TokenStream {
    let span = types::start(expr);
    match role {
        Role::Element => {
            let data_type =
                signature::fixed_element(expr).filter(|_| !is_local).unwrap_or_else(|| expr.to_token_stream());
            quote!(__popart::Value::Type(#data_type))
        }
        Role::Length => quote_spanned!(span=> __popart::declared_length(#expr)),
        Role::Lengths => quote_spanned!(span=> __popart::declared_lengths(&#expr)),
    }
}

/// The `Description` of a place.
fn describe(ty: &Type, place: &TokenStream) -> TokenStream {
    let item = local("item");
    match ty {
        Type::Tensor(_) => quote!(__popart::Description::tensor(&#place)),
        Type::Optional(inner) => {
            let inner = describe(inner, &quote!(#item));
            quote!(#place.as_ref().map_or(__popart::Description::Other, |#item| #inner))
        }
        Type::List(inner) => {
            let inner = describe(inner, &quote!(#item));
            quote!(__popart::Description::list(#place.iter().map(|#item| #inner)))
        }
        Type::Tuple(items) => {
            let fields = (0..items.len()).map(syn::Index::from);
            let items = items.iter().zip(fields).map(|(item, field)| describe(item, &quote!(#place.#field)));
            quote!(__popart::Description::list([#(#items),*]))
        }
        Type::Host => quote!(__popart::Description::Other),
    }
}

/// Statements that take the parameters from their slots: first those that the signature's names are bound from, and then the
/// host values with defaults, which may use those names.
fn take_parameters(function: &Function) -> [TokenStream; 2] {
    let (mut statements, text) = ([TokenStream::new(), TokenStream::new()], function.name());
    for ((Parameter { name, ty }, written), default) in function.parameters().zip(&function.defaults) {
        let (slot, own) = (slot(name), names::text(name));
        let value = match default.as_ref().map(|default| default_value(default, &quote!(__popart))) {
            Some(default) => quote!(#slot.0.unwrap_or_else(|| #default)),
            None => quote!(#slot.required(#text, #own)),
        };
        let pattern = &written.pat;
        statements[usize::from(default.is_some() && ty.is_host())].extend(quote!(let #pattern = #value;));
    }
    statements
}

/// The variable that holds a parameter's slot, in a function that has defaults.
pub fn slot(name: &Ident) -> Ident {
    local(format_args!("slot_{}", names::text(name)))
}

/// The inputs other than `self`.
pub fn typed_inputs(sig: &syn::Signature) -> impl Iterator<Item = &syn::PatType> {
    sig.inputs.iter().filter_map(|input| if let FnArg::Typed(typed) = input { Some(typed) } else { None })
}

/// The name of a type or constant parameter.
fn parameter_name(parameter: &GenericParam) -> Option<&Ident> {
    match parameter {
        GenericParam::Type(parameter) => Some(&parameter.ident),
        GenericParam::Const(parameter) => Some(&parameter.ident),
        GenericParam::Lifetime(_) => None,
    }
}

/// The arguments that pass on the type and constant parameters of a signature.
pub fn turbofish(sig: &syn::Signature) -> TokenStream {
    let names = sig.generics.params.iter().filter_map(parameter_name);
    quote!(::<#(#names),*>)
}

/// Whether a parameter has a default.
pub fn has_default(input: &FnArg) -> bool {
    matches!(input, FnArg::Typed(typed) if typed.attrs.iter().any(|it| it.path().is_ident(desugar::DEFAULT)))
}

/// Moves each parameter's default out of the signature.
fn take_defaults(sig: &mut syn::Signature, defaults: &mut Vec<Option<Expr>>) -> Result<()> {
    let is_plain = sig.constness.is_none() && sig.asyncness.is_none() && sig.unsafety.is_none() && sig.abi.is_none();
    let mut outcome = Ok(());
    for input in &mut sig.inputs {
        let FnArg::Typed(typed) = input else { continue };
        let marker = typed.attrs.extract_if(.., |attribute| attribute.path().is_ident(desugar::DEFAULT)).last();
        let default = marker.map(|marker| marker.parse_args::<Expr>()).transpose();
        let fault = match &default {
            Ok(Some(_)) if !is_plain => Some("a `const`, `async`, `unsafe` or `extern` function can't have defaults"),
            Ok(None) if defaults.iter().any(Option::is_some) => {
                Some("a parameter with no default comes before those with one")
            }
            Ok(Some(default))
                if !Type::new(&typed.ty).is_ok_and(|ty| ty.is_host()) && types::written(default) != "None" =>
            {
                Some("the default of a tensor can only be `None`, for an `Option`")
            }
            _ => None,
        };
        outcome = outcome.and(fault.map_or(Ok(()), |fault| Err(syn::Error::new_spanned(&typed.pat, fault))));
        defaults.push(default.unwrap_or_else(|error| {
            outcome = Err(error);
            None
        }));
    }
    outcome
}

fn parse_signature(sig: &syn::Signature) -> Result<Signature> {
    let mut parameters = Vec::new();
    for input in &sig.inputs {
        if let FnArg::Typed(typed) = input
            && let Pat::Ident(binding) = &*typed.pat
        {
            parameters.push(Parameter { name: binding.ident.clone(), ty: Type::new(&typed.ty)? });
        }
    }
    let result = if let ReturnType::Type(_, ty) = &sig.output { Type::new(ty)? } else { Type::Host };
    Signature::new(&sig.generics, parameters, result)
}

/// Leaves of a signature that is wrong only what Rust would see.
fn loosen(sig: &mut syn::Signature) {
    Erase(&crate::paths::private()).visit_signature_mut(sig);
    *sig = syn::parse2(sig.to_token_stream()).unwrap_or_else(|_| sig.clone());
    let (inputs, output) = (&sig.inputs, &sig.output);
    let used = names::within(quote!(#inputs #output));
    if sig.generics.type_params().all(|parameter| !used.contains(&parameter.ident)) {
        sig.generics = Generics::default();
    }
}

/// Turns `(a, b): T` into `argument_1: T`, and starts the body with `let (a, b) = argument_1;`.
fn name_parameters(item: &mut ItemFn) {
    for (index, input) in item.sig.inputs.iter_mut().enumerate() {
        if let FnArg::Typed(typed) = input
            && !matches!(&*typed.pat, Pat::Ident(binding) if binding.subpat.is_none())
        {
            let name = format_ident!("argument_{}", index + 1, span = Span::mixed_site());
            let pattern = std::mem::replace(&mut *typed.pat, parse_quote!(#name));
            item.block.stmts.insert(0, parse_quote!(let #pattern = #name;));
        }
    }
}

/// Turns `|h: f32[n]| body` into `|h: f32[n]| { let h: f32[n] = h; body }`, since it is `let` that checks a type.
struct AnnotateClosures;

impl VisitMut for AnnotateClosures {
    fn visit_expr_closure_mut(&mut self, closure: &mut syn::ExprClosure) {
        syn::visit_mut::visit_expr_closure_mut(self, closure);
        let constrains = |ty: &syn::Type| Type::new(ty).ok().is_none_or(|ty| ty.constrains());
        let mut bindings = Vec::new();
        for (index, input) in closure.inputs.iter_mut().enumerate() {
            if let Pat::Type(typed) = input
                && constrains(&typed.ty)
            {
                let name = format_ident!("__parameter_{index}", span = types::start(&typed.pat));
                bindings.push(quote!(let #typed = #name;));
                *typed.pat = parse_quote!(#name);
            }
        }
        let body = &closure.body;
        match &closure.output {
            ReturnType::Type(_, ty) if constrains(ty) => {
                let result = Ident::new("result", Span::mixed_site());
                *closure.body = parse_quote!({ #(#bindings)* let #result: #ty = #body; #result });
            }
            _ if !bindings.is_empty() => *closure.body = parse_quote!({ #(#bindings)* #body }),
            _ => {}
        }
    }
}
