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
use crate::graph::forms;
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
            if self.is_host(&init.expr) && !matches!(names::peel(&init.expr), Expr::Path(_) | Expr::Range(_)) {
                kind = Some(Kind::Number);
            } else if self.is_tensor(&init.expr) && matches!(&binding.pat, Pat::Ident(it) if it.by_ref.is_none()) {
                kind = Some(Kind::Tensor);
            }
            let (parts, span) =
                (unpacked_length(&binding.pat, init).filter(|_| !self.is_const), types::start(&binding.pat));
            self.visit_local_init_mut(init);
            if let Some(parts) = parts {
                let value = &init.expr;
                *init.expr = Expr::Verbatim(quote_spanned!(span=> __popart::unpack::<#parts, _>(#value)));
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
    fn marked(&mut self, attrs: &mut Vec<Attribute>, mut code: TokenStream) -> Result<Option<TokenStream>> {
        let marks: Vec<Attribute> = attrs.extract_if(.., |attribute| is_mark(attribute)).collect();
        for mark in marks.iter().rev() {
            let span = types::start(mark.path());
            code = if mark.path().is_ident("ipu") {
                let chip = self.rewritten(&mark.parse_args()?);
                quote_spanned!(span=> __popart::on_ipu(#chip, || #code))
            } else {
                mark.meta.require_path_only()?;
                let function = mark.path();
                quote_spanned!(span=> __popart::#function(|| #code))
            };
        }
        Ok((!marks.is_empty()).then_some(code))
    }
}

fn is_mark(attribute: &Attribute) -> bool {
    ["evaluate", "ipu", "recompute", "shared"].iter().any(|mark| attribute.path().is_ident(mark))
}

/// The length of the pattern in `let [a, b] = value`, if the value may be an op's `Vec`, which Rust wouldn't take apart.
fn unpacked_length(pattern: &Pat, init: &LocalInit) -> Option<usize> {
    let Pat::Slice(PatSlice { elems, .. }) = pattern else { return None };
    let takes_all = |item: &Pat| matches!(item, Pat::Ident(binding) if binding.by_ref.is_none());
    let may_be_list = match names::peel(&init.expr) {
        // These take their type from the pattern.
        Expr::MethodCall(call) => {
            !["expect", "into", "unwrap"].iter().any(|it| names::text(&call.method).starts_with(it))
        }
        Expr::Call(call) => forms::function_path(&call.func).is_some(),
        Expr::Path(_) => elems.iter().all(takes_all),
        other => matches!(other, Expr::Cast(_)),
    };
    (may_be_list && init.diverge.is_none() && !elems.iter().any(forms::is_rest)).then_some(elems.len())
}
