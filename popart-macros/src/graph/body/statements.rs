//! Bindings, variables, and blocks with marks such as `#[recompute]`.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::parse::{ParseStream, Parser};
use syn::visit_mut::VisitMut;
use syn::{
    Attribute, Error, Expr, ExprBlock, ExprCall, ExprMethodCall, ExprParen, Item, Local, LocalInit, Pat, PatSlice,
    Result, Stmt,
};

use super::{Body, Kind};
use crate::graph::forms::{self, is_mark};
use crate::graph::function::{check_value, host_value};
use crate::paths::local;
use crate::syntax::types::{self, Type};
use crate::syntax::{names, signature};

impl Body<'_> {
    pub(super) fn statement(&mut self, statement: Stmt) -> Result<Stmt> {
        let verbatim = |tokens| Stmt::Item(Item::Verbatim(tokens));
        Ok(match statement {
            Stmt::Local(binding) => match forms::declaration(&binding) {
                Some(kind) => verbatim(self.variable(&kind, binding)?),
                None => Stmt::Local(self.binding(binding)?),
            },
            Stmt::Item(item) => verbatim((self.expand_item)(self.context, item)),
            mut statement => {
                self.visit_stmt_mut(&mut statement);
                statement
            }
        })
    }

    fn binding(&mut self, mut binding: Local) -> Result<Local> {
        self.visit_attributes_mut(&mut binding.attrs);
        let mut kind = None;
        if let Some(init) = &mut binding.init {
            kind = self.kind_of_value(&init.expr).filter(|kind| *kind == Kind::Number || names_the_value(&binding.pat));
            let unpack = self.unpack(&binding.pat, init);
            self.visit_local_init_mut(init);
            if let Some(unpack) = unpack {
                let value = &init.expr;
                *init.expr = Expr::Verbatim(quote_spanned!(types::start(&binding.pat)=> #unpack(#value)));
            }
            if let Some(marked) = self.marked(&mut binding.attrs, init.expr.to_token_stream())? {
                *init.expr = Expr::Verbatim(marked);
            }
            if let Pat::Type(typed) = &binding.pat {
                *init.expr = self.annotated(typed, &init.expr)?;
            }
        } else if let Pat::Type(typed) = &binding.pat
            && Type::new(&typed.ty)?.constrains()
        {
            return Err(Error::new_spanned(&typed.pat, "a binding with a tensor type needs its value at once"));
        }
        self.bind(&binding.pat, kind);
        self.visit_pat_mut(&mut binding.pat);
        Ok(binding)
    }

    fn kind_of_value(&self, value: &Expr) -> Option<Kind> {
        match names::peel(value) {
            Expr::Path(_) | Expr::Range(_) if self.is_host(value) => None,
            _ if self.is_host(value) => Some(Kind::Number),
            _ if self.is_tensor(value) => Some(Kind::Tensor),
            Expr::Call(call) => forms::function_path(&call.func).map(|_| Kind::Replaced),
            Expr::MethodCall(call) => {
                self.kind_of_value(&call.receiver).filter(|it| *it != Kind::Number).map(|_| Kind::Replaced)
            }
            Expr::Cast(cast) if forms::scope_name(cast).is_some() => Some(Kind::Replaced),
            Expr::Binary(_) => Some(Kind::Replaced),
            _ => None,
        }
    }

    /// What `let [a, b] = call` passes its value through, which makes an array of it if the callee is known to give a `Vec`.
    fn unpack(&mut self, pattern: &Pat, init: &LocalInit) -> Option<TokenStream> {
        let untyped = if let Pat::Type(typed) = pattern { &typed.pat } else { pattern };
        let Pat::Slice(PatSlice { elems, .. }) = untyped else { return None };
        if self.is_const || init.diverge.is_some() || elems.iter().any(forms::is_rest) {
            return None;
        }
        let gives_list = match names::peel(forms::first_operand(names::peel(&init.expr))) {
            Expr::Call(ExprCall { args, .. }) | Expr::MethodCall(ExprMethodCall { args, .. })
                if forms::has_named_argument(args) =>
            {
                quote!(true)
            }
            Expr::Call(call) => match forms::function_path(&call.func).filter(|_| self.kind(&call.func).is_none())? {
                path if self.context.sibling(path).is_some() => quote!(true),
                path => self.lookups.gives_list(path),
            },
            Expr::MethodCall(call) => self.lookups.gives_list(&call.method.clone().into()),
            _ => return None,
        };
        let count = elems.len();
        Some(quote_spanned!(types::start(pattern)=> __popart::unpack::<#count, { #gives_list }, _>))
    }

    /// Checks a value against the tensor type of its binding.
    fn annotated(&self, typed: &syn::PatType, value: &Expr) -> Result<Expr> {
        let ty = Type::new(&typed.ty)?;
        if !ty.constrains() {
            return Ok(value.clone());
        }
        let (variable, rust_type) = (local("annotated"), types::erased(&typed.ty, &self.context.private));
        let (what, span) = (forms::binding_name(&typed.pat), types::start(&typed.pat));
        let meaning = |expr: &Expr, role| host_value(expr, role, self.kind(expr).is_some());
        let check = check_value(&ty, &variable, (&what, &self.function, span), &meaning);
        Ok(Expr::Verbatim(quote!(({ let #variable: #rust_type = #value; #check #variable }))))
    }

    fn variable(&mut self, kind: &Ident, mut binding: Local) -> Result<TokenStream> {
        let parts = match &binding.pat {
            Pat::Type(typed) => {
                names::bound_by(&typed.pat).first().map(|name| name.ident.clone()).zip(Some(Type::new(&typed.ty)?))
            }
            _ => None,
        };
        let declared = match (&parts, &binding.init) {
            (Some((name, Type::Tensor(tensor))), Some(init)) if tensor.is_complete() => {
                let meaning = |expr: &Expr, role| host_value(expr, role, self.kind(expr).is_some());
                let shape = signature::declared(tensor, None, &meaning);
                Some((name, shape, self.initialiser(tensor.element.as_ref(), &init.expr)))
            }
            _ => None,
        };
        let Some((name, shape, init)) = declared else {
            let message =
                format!("a `{kind}` needs a full type and an initialiser: `{kind} w: f32[3, 4] = init::zeros();`");
            let (names, error) = (names::bound_by(&binding.pat), Error::new(kind.span(), message).into_compile_error());
            let names = names.iter().map(|name| &name.ident).inspect(|name| self.scope.bind(name, Kind::Variable));
            return Ok(quote!(#(let #names: __popart::Tensor = #error;)*));
        };
        self.scope.bind(name, Kind::Variable);
        binding.attrs.retain(|attribute| !forms::is_declaration(attribute));
        self.visit_attributes_mut(&mut binding.attrs);
        let (text, kind) = (names::text(name), format_ident!("{}", kind.to_string().to_uppercase()));
        let mut value = quote_spanned!(name.span()=> __popart::declare(__popart::#kind, #text, #shape, #init));
        value = self.marked(&mut binding.attrs, value.clone())?.unwrap_or(value);
        let attrs = &binding.attrs;
        Ok(quote!(#(#attrs)* let #name = #value;))
    }

    /// An array's literals take the variable's element type, if that is one of Rust's.
    fn initialiser(&mut self, element: Option<&Expr>, init: &Expr) -> TokenStream {
        let (span, init) = (types::start(init), self.rewritten(init));
        match element.and_then(names::of_expr).filter(|element| names::is_number(element)) {
            Some(element) => quote_spanned!(span=> __popart::Initial::<#element>::into_init(#init)),
            None => init.into_token_stream(),
        }
    }

    /// An expression that starts with marks, such as `#[shared] critic(x) as "critic"`. They apply to all of it.
    pub(super) fn marked_expression(&mut self, expr: &Expr) -> Result<Option<TokenStream>> {
        let attrs = match forms::first_operand(expr) {
            Expr::Block(ExprBlock { attrs, .. }) | Expr::Call(ExprCall { attrs, .. }) => attrs,
            Expr::MethodCall(ExprMethodCall { attrs, .. }) | Expr::Paren(ExprParen { attrs, .. }) => attrs,
            _ => return Ok(None),
        };
        if !attrs.iter().any(is_mark) {
            return Ok(None);
        }
        let split = |input: ParseStream| Ok((Attribute::parse_outer(input)?, input.parse::<Expr>()?));
        let (mut attrs, inner) = split.parse2(expr.to_token_stream())?;
        self.visit_attributes_mut(&mut attrs);
        let inner = self.rewritten(&inner);
        let marked = self.marked(&mut attrs, inner.into_token_stream())?;
        Ok(Some(quote!(#(#attrs)* { #marked })))
    }

    /// Takes the marks, such as `#[recompute]` and `#[ipu(n)]`, from the attributes, and applies them to `code`.
    pub(super) fn marked(&mut self, attrs: &mut Vec<Attribute>, mut code: TokenStream) -> Result<Option<TokenStream>> {
        let marks: Vec<Attribute> = attrs.extract_if(.., |attribute| is_mark(attribute)).collect();
        for mark in marks.iter().rev() {
            let (function, span) = (mark.path(), types::start(mark.path()));
            code = if function.is_ident("ipu") {
                let chip = self.rewritten(&mark.parse_args()?);
                quote_spanned!(span=> __popart::on_ipu(#chip, || #code))
            } else if function.is_ident("memory_proportion") || function.is_ident("partials") {
                let value = mark.parse_args()?;
                let data_type = types::literal_data_type(&value).filter(|_| self.kind(&value).is_none());
                let value = data_type.unwrap_or_else(|| self.rewritten(&value).into_token_stream());
                quote_spanned!(span=> __popart::#function(#value, || #code))
            } else {
                mark.meta.require_path_only()?;
                quote_spanned!(span=> __popart::#function(|| #code))
            };
        }
        Ok((!marks.is_empty()).then_some(code))
    }
}

/// Whether a pattern is one name for the value itself.
fn names_the_value(pattern: &Pat) -> bool {
    matches!(pattern, Pat::Ident(binding) if binding.by_ref.is_none())
}
