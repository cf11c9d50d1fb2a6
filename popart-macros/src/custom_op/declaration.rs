//! What `#[custom_op]` was told, parsed and checked.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::parse::{ParseStream, Parser};
use syn::visit_mut::VisitMut;
use syn::{
    Error, Expr, ExprRange, Fields, Generics, ItemStruct, LitInt, LitStr, Meta, RangeLimits, Result, Token, Visibility,
};

use crate::syntax::signature::{Parameter, Signature};
use crate::syntax::types::{self, Dimension, TensorType, Type};
use crate::syntax::{desugar, docs, names};

const OPTIONS: &str =
    "signature, rule, domain, name, version, function, inputs, advice, side_effect, inline and no_grad";

pub struct Declaration {
    pub ty: Ident,
    pub vis: Visibility,
    pub docs: Vec<syn::Attribute>,
    pub function: Ident,
    pub signature: Signature,
    /// Each output and axis that was written `..=bound`, and that the signature has the bound for.
    pub bounded: Vec<(usize, isize)>,
    /// The signature as it was written.
    pub written: String,
    pub attributes: Vec<Attribute>,
    pub options: Options,
}

/// A field of the op.
pub struct Attribute {
    pub name: Ident,
    pub ty: syn::Type,
    pub docs: Vec<syn::Attribute>,
    /// An `Option` has `None`.
    pub default: Option<Expr>,
}

#[derive(Default)]
pub struct Options {
    signature: Option<(Signature, String)>,
    function: Option<Ident>,
    pub rule: Option<Expr>,
    pub domain: Option<LitStr>,
    pub name: Option<LitStr>,
    pub version: Option<LitInt>,
    pub inputs: Option<ExprRange>,
    pub advice: Option<LitStr>,
    pub side_effect: bool,
    pub inline: bool,
    pub no_grad: bool,
}

impl Declaration {
    pub fn new(options: TokenStream, item: &ItemStruct) -> Result<Self> {
        if !item.generics.params.is_empty() {
            let message = "an op has no generic parameters: name an element type in its signature, as in `(x: T[..])`";
            return Err(Error::new_spanned(&item.generics, message));
        }
        if let Fields::Unnamed(fields) = &item.fields {
            return Err(Error::new_spanned(fields, "an op's fields are its attributes, and need names"));
        }
        let mut options = Options::parse.parse2(desugar::types(&Vec::from_iter(options)))?;
        let Some((mut signature, written)) = options.signature.take() else {
            return Err(Error::new(Span::call_site(), "an op needs a signature: `signature = (x: T[..s]) -> T[..s]`"));
        };
        let op = Self {
            ty: item.ident.clone(),
            vis: item.vis.clone(),
            docs: docs(&item.attrs),
            function: options.function.take().unwrap_or_else(|| function_name(&item.ident)),
            bounded: take_bounds(&mut signature.result, &item.ident)?,
            signature,
            written,
            attributes: item.fields.iter().map(Attribute::new).collect::<Result<_>>()?,
            options,
        };
        op.validate().map(|()| op)
    }

    fn validate(&self) -> Result<()> {
        let inputs = &self.signature.parameters;
        for (earlier, later) in inputs.iter().zip(inputs.iter().skip(1)) {
            let (input, fault) = match (&earlier.ty, &later.ty) {
                (Type::List(_), _) => (earlier, "only the last input can be a `Vec`"),
                (Type::Optional(_), Type::Tensor(_)) => {
                    (later, "an input that is needed comes before the optional ones")
                }
                _ => continue,
            };
            return Err(Error::new(input.name.span(), fault));
        }
        if let Some(twice) = self.attributes.iter().find(|field| inputs.iter().any(|input| input.name == field.name)) {
            return Err(Error::new(twice.name.span(), format!("`{}` is both an input and an attribute", twice.name)));
        }
        if let (Some(range), None) = (&self.options.inputs, self.list_position()) {
            return Err(Error::new_spanned(range, "a range of inputs needs a last input that is a `Vec`"));
        }
        if let (Some(rule), None) = (&self.options.rule, self.fixed_outputs()) {
            let message = "a `rule` gives a fixed number of outputs: implement `Infer` instead";
            return Err(Error::new_spanned(rule, message));
        }
        let mut dims = inputs.iter().flat_map(|input| input.ty.tensors()).flat_map(|tensor| &tensor.dims);
        if let Some(Dimension::Bounded(bound)) = dims.find(|dim| matches!(dim, Dimension::Bounded(_))) {
            return Err(Error::new_spanned(bound, types::MISPLACED_BOUND));
        }
        if self.options.side_effect && !self.bounded.is_empty() {
            let message = "an op with a bounded result may run twice, so it can't have a side effect";
            return Err(Error::new(self.ty.span(), message));
        }
        let bound =
            |name: &Ident| self.signature.binds(name) || !names::is_lower_case(name) || names::is_primitive(name);
        match self.signature.lone_names().find(|name| !bound(name)) {
            Some(name) => {
                Err(Error::new(name.span(), format!("no input binds `{name}`; an attribute is `self.{name}`")))
            }
            None => Ok(()),
        }
    }

    /// [`bounded`](Self::bounded), as a slice.
    pub fn bounded_axes(&self) -> TokenStream {
        let axes = self.bounded.iter().map(|(output, axis)| quote!((#output, #axis)));
        quote!(&[#(#axes),*])
    }

    /// The attributes that have no default, and so are parameters of the function.
    pub fn required(&self) -> impl Iterator<Item = &Attribute> {
        self.attributes.iter().filter(|attribute| attribute.default.is_none())
    }

    /// The position of the input that is a `Vec`.
    pub fn list_position(&self) -> Option<usize> {
        self.signature.parameters.iter().position(|input| matches!(input.ty, Type::List(_)))
    }

    /// How many inputs the op takes, as an inclusive range. A `Vec` holds at least one, unless `inputs` says otherwise.
    pub fn input_counts(&self) -> TokenStream {
        let inputs = &self.signature.parameters;
        let needed = inputs.iter().take_while(|input| !matches!(input.ty, Type::Optional(_))).count();
        let (unbounded, all) = (quote!(::core::primitive::usize::MAX), inputs.len());
        let Some(range) = &self.options.inputs else {
            return if self.list_position().is_some() { quote!(#needed..=#unbounded) } else { quote!(#needed..=#all) };
        };
        let least = range.start.as_ref().map_or_else(|| quote!(0), ToTokens::to_token_stream);
        match (&range.end, range.limits) {
            (None, _) => quote!(#least..=#unbounded),
            (Some(end), RangeLimits::Closed(_)) => quote!(#least..=#end),
            (Some(end), RangeLimits::HalfOpen(_)) => quote!(#least..=(#end) - 1),
        }
    }

    /// The types of the outputs, if their number is fixed.
    pub fn fixed_outputs(&self) -> Option<Vec<&TensorType>> {
        match &self.signature.result {
            Type::List(_) => None,
            result => Some(result.tensors()),
        }
    }

    /// The name and Rust type of each parameter of the function.
    pub fn parameters(&self, private: &TokenStream) -> Vec<(&Ident, TokenStream)> {
        let inputs = self.signature.parameters.iter().map(|input| (&input.name, rust_type(&input.ty, private)));
        inputs.chain(self.required().map(|attribute| (&attribute.name, attribute.ty.to_token_stream()))).collect()
    }
}

fn take_bounds(result: &mut Type, op: &Ident) -> Result<Vec<(usize, isize)>> {
    let outputs = if let Type::Tuple(outputs) = result { &mut outputs[..] } else { std::slice::from_mut(result) };
    let (last, mut bounded) = (outputs.len().saturating_sub(1), Vec::new());
    for (index, output) in outputs.iter_mut().enumerate() {
        if let Type::Tensor(tensor) = output {
            bounded.extend(tensor.take_bounds().into_iter().map(|axis| (index, axis)));
        }
    }
    if bounded.iter().any(|&(index, _)| index == last) {
        let message = "an op with a bounded result gives its length as the last output: `-> (f32[..=n], i64[])`";
        return Err(Error::new(op.span(), message));
    }
    Ok(bounded)
}

/// The Rust type of an op's input, or of its outputs.
pub fn rust_type(ty: &Type, private: &TokenStream) -> TokenStream {
    match ty {
        Type::Tensor(_) => quote!(#private::Tensor),
        Type::Optional(_) => quote!(::core::option::Option<#private::Tensor>),
        Type::List(_) => quote!(::std::vec::Vec<#private::Tensor>),
        Type::Tuple(items) => {
            let items = items.iter().map(|item| rust_type(item, private));
            quote!((#(#items,)*))
        }
        Type::Host => quote!(()),
    }
}

fn function_name(ty: &Ident) -> Ident {
    let name = names::snake_case(&names::text(ty));
    if syn::parse_str::<Ident>(&name).is_ok() { Ident::new(&name, ty.span()) } else { Ident::new_raw(&name, ty.span()) }
}

impl Attribute {
    fn new(field: &syn::Field) -> Result<Self> {
        let ty = &field.ty;
        let is_optional = types::last_segment(ty).is_some_and(|(name, _)| name == "Option");
        let default = match field.attrs.iter().find(|attribute| attribute.path().is_ident("default")) {
            Some(attribute) if matches!(attribute.meta, Meta::Path(_)) => {
                Some(syn::parse_quote!(<#ty as ::core::default::Default>::default()))
            }
            Some(attribute) => Some(attribute.parse_args::<Expr>()?),
            None => None,
        };
        if let Some(default) =
            default.as_ref().filter(|expr| is_optional && names::of_expr(expr).is_none_or(|name| name != "None"))
        {
            return Err(Error::new_spanned(default, "the default of an `Option` is `None`"));
        }
        let default = default.or_else(|| is_optional.then(|| syn::parse_quote!(None)));
        let name = field.ident.clone().expect("fields are named");
        Ok(Self { name, ty: ty.clone(), docs: docs(&field.attrs), default })
    }
}

impl Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let (mut options, mut seen) = (Self::default(), Vec::new());
        while !input.is_empty() {
            let key: Ident = input.parse()?;
            if seen.contains(&key) {
                return Err(Error::new(key.span(), format!("`{key}` is given twice")));
            }
            let value = || input.parse::<Token![=]>().map(|_| input);
            match key.to_string().as_str() {
                "signature" => options.signature = Some(parse_signature(value()?)?),
                "rule" => options.rule = Some(value()?.parse()?),
                "domain" => options.domain = Some(value()?.parse()?),
                "name" => options.name = Some(value()?.parse()?),
                "version" => options.version = Some(value()?.parse()?),
                "function" => options.function = Some(value()?.parse()?),
                "inputs" => options.inputs = Some(value()?.parse()?),
                "advice" => options.advice = Some(value()?.parse()?),
                "side_effect" => options.side_effect = true,
                "inline" => options.inline = true,
                "no_grad" => options.no_grad = true,
                _ => return Err(Error::new(key.span(), format!("unknown option `{key}`: there are {OPTIONS}"))),
            }
            seen.push(key);
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(options)
    }
}

/// `<T: Float>(x: T[..s], y) -> (T[..s], _)`. An input with no type, and a `_`, are any tensor.
fn parse_signature(input: ParseStream) -> Result<(Signature, String)> {
    let (generics, list): (Generics, _);
    generics = input.parse()?;
    syn::parenthesized!(list in input);
    let mut written = Vec::new();
    let mut parameters = Vec::new();
    for (name, ty) in list.parse_terminated(parse_input, Token![,])? {
        written.push(ty.as_ref().map_or_else(|| quote!(#name), |ty| quote!(#name: #ty)));
        let ty = ty.map_or_else(|| Ok(Type::Tensor(TensorType::any())), |ty| parse_type(ty, false))?;
        parameters.push(Parameter { name, ty });
    }
    let output: syn::ReturnType = input.parse()?;
    let written = types::written(&quote!(#generics (#(#written),*) #output));
    let result = if let syn::ReturnType::Type(_, ty) = output { parse_type(*ty, true)? } else { Type::Host };
    Ok((Signature::new(&generics, parameters, result)?, written))
}

fn parse_input(input: ParseStream) -> Result<(Ident, Option<syn::Type>)> {
    let name = input.parse()?;
    Ok((name, input.parse::<Option<Token![:]>>()?.map(|_| input.parse()).transpose()?))
}

fn parse_type(mut written: syn::Type, is_result: bool) -> Result<Type> {
    struct AnyTensor;
    impl VisitMut for AnyTensor {
        fn visit_type_mut(&mut self, ty: &mut syn::Type) {
            match ty {
                syn::Type::Infer(blank) => *ty = syn::parse_quote_spanned!(blank.underscore_token.span=> Tensor),
                _ => syn::visit_mut::visit_type_mut(self, ty),
            }
        }
    }
    AnyTensor.visit_type_mut(&mut written);
    let is_tensor = |ty: &Type| matches!(ty, Type::Tensor(_));
    let ty = Type::new(&written)?;
    let fits = match &ty {
        Type::Tensor(_) => true,
        Type::Optional(inner) => !is_result && is_tensor(inner),
        Type::List(inner) => is_tensor(inner),
        Type::Tuple(items) => is_result && items.iter().all(is_tensor),
        Type::Host => is_result && matches!(&written, syn::Type::Tuple(unit) if unit.elems.is_empty()),
    };
    let message = match is_result {
        true => "an op gives a tensor such as `f32[n]`, or a tuple or a `Vec` of them",
        false => "an input is a tensor such as `f32[n]`, or an `Option` or a `Vec` of them; an attribute is a field",
    };
    if fits { Ok(ty) } else { Err(Error::new_spanned(written, message)) }
}
