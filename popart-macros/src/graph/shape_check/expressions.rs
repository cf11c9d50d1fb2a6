//! What the shape check knows of each kind of expression.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::punctuated::Punctuated;
use syn::visit::Visit;
use syn::{BinOp, Expr, ExprBinary, ExprCall, ExprCast, ExprIndex, ExprMethodCall, Member, Token, UnOp};

use super::{Checker, Known, or_unknown};
use crate::graph::forms::{self, Subscript};
use crate::graph::lookup;
use crate::paths;
use crate::syntax::{names, types, values};

impl Checker<'_> {
    pub(super) fn expr(&mut self, expr: &Expr) -> Known {
        let expr = names::peel(expr);
        if let Some(items) = values::items(expr) {
            let items: Vec<_> = items.iter().map(|item| or_unknown(self.expr(item))).collect();
            return Some(self.define(quote!(__popart::Value::List(&[#(#items),*]))));
        }
        if let Some(contents) = values::contents(expr) {
            return self.expr(contents);
        }
        match expr {
            Expr::Assign(assign) => self.assignment(expr, &assign.left, None, &assign.right),
            Expr::Binary(binary) if forms::is_compound(&binary.op) => {
                self.assignment(expr, &binary.left, forms::compound_operator(&binary.op), &binary.right)
            }
            Expr::Binary(binary) => self.binary(binary),
            Expr::Block(block) if block.label.is_none() => self.block(&block.block),
            Expr::Block(block) => self.repetition(expr, None, &block.block),
            Expr::Call(call) => self.call(call),
            Expr::Cast(cast) => self.cast(cast),
            Expr::Closure(closure) => self.closure(closure),
            Expr::Field(syn::ExprField { base, member: Member::Unnamed(field), .. }) => {
                let (tuple, index) = (self.expr(base)?, field.index as usize);
                Some(self.define(quote!(#tuple.part(#index))))
            }
            Expr::ForLoop(for_loop) => self.for_loop(for_loop),
            Expr::If(branch) => self.branch(branch),
            Expr::Index(index) => {
                let base = self.expr(&index.expr);
                self.index(base, index)
            }
            Expr::Let(binding) => {
                let (value, is_free) = (self.expr(&binding.expr), self.is_free(&binding.expr));
                self.bind(&binding.pat, value, is_free);
                None
            }
            Expr::Lit(_) | Expr::Path(_) => match names::of_expr(expr).and_then(|name| self.scope.get(name)) {
                Some(binding) => binding.value.clone(),
                None => Some(self.define(values::of(expr, &|expr| self.known(expr)))),
            },
            Expr::Loop(repeat) => self.repetition(expr, None, &repeat.body),
            Expr::Match(choice) => self.arms(choice),
            Expr::MethodCall(call) => self.method_call(expr, call),
            Expr::Return(syn::ExprReturn { expr: Some(result), .. }) => {
                let value = self.expr(result);
                self.check_result(value, result);
                self.skip(|changes| changes.visit_expr(expr))
            }
            Expr::Unary(unary) => {
                let value = self.expr(&unary.expr)?;
                match unary.op {
                    UnOp::Neg(_) => {
                        self.apply_rule("negative", &quote!(__popart::shape_check::negative(#value)), &unary.op)
                    }
                    UnOp::Not(_) => {
                        self.apply_rule("bitwise_not", &quote!(__popart::shape_check::not(#value)), &unary.op)
                    }
                    _ => None,
                }
            }
            Expr::While(repeat) => self.repetition(expr, Some(&repeat.cond), &repeat.body),
            _ => self.skip(|changes| changes.visit_expr(expr)),
        }
    }

    fn binary(&mut self, binary: &ExprBinary) -> Known {
        let Some((left, span)) = forms::matmul(binary) else {
            let (left, right) = (self.expr(&binary.left), self.expr(&binary.right));
            return self.operator(binary.op, left, right);
        };
        let at = proc_macro2::Ident::new("matmul", span);
        let (left, right) = (or_unknown(self.expr(left)), or_unknown(self.expr(&binary.right)));
        let twin = paths::built_in_twin(&at);
        let call = quote!(__popart::Call { positional: &[#left, #right], named: &[] });
        self.apply_rule("matmul", &quote!(__popart::ops::#twin::__Twin.__rule(&#call)), &at)
    }

    fn operator(&mut self, operator: BinOp, left: Known, right: Known) -> Known {
        left.as_ref().or(right.as_ref())?;
        let (left, right) = (or_unknown(left), or_unknown(right));
        let Some(name) = forms::operator_name(&operator) else {
            return Some(self.define(values::arithmetic(&operator, &left, &right)));
        };
        let symbol = operator.to_token_stream().to_string();
        self.apply_rule(name, &quote!(__popart::shape_check::operator(#symbol, #left, #right)), &operator)
    }

    /// The positional and the named arguments of a `Call`.
    fn arguments(&mut self, arguments: &Punctuated<Expr, Token![,]>) -> (Vec<TokenStream>, Vec<TokenStream>) {
        let (mut positional, mut named) = (Vec::new(), Vec::new());
        for argument in arguments {
            match forms::named_argument(argument).map(|(name, value)| (names::text(name), value)) {
                Some((name, value)) => {
                    let value = or_unknown(self.expr(value));
                    named.push(quote!((#name, #value)));
                }
                None => positional.push(or_unknown(self.expr(argument))),
            }
        }
        (positional, named)
    }

    fn call(&mut self, call: &ExprCall) -> Known {
        let (positional, named) = self.arguments(&call.args);
        let path = forms::function_path(&call.func).filter(|path| self.scope.get(&path.segments[0].ident).is_none())?;
        let arguments = quote!(&__popart::Call { positional: &[#(#positional),*], named: &[#(#named),*] });
        // A sibling or a callee with named arguments must have a twin. For any other, `lookup` finds out.
        let verdict = if !named.is_empty() || self.context.sibling(path).is_some() {
            let twin = match self.context.sibling(path) {
                Some(_) => lookup::twin(path),
                None => self.lookups.with_stand_in(path, lookup::twin(path)),
            };
            quote!((#twin).__rule(#arguments))
        } else {
            self.lookups.rule(path, &arguments)
        };
        self.apply_rule(&names::text(&path.segments.last()?.ident), &verdict, path)
    }

    fn method_call(&mut self, whole: &Expr, call: &ExprMethodCall) -> Known {
        let (receiver, live) = (self.expr(&call.receiver), self.live.clone());
        // The receiver decides whether a closure runs.
        if !self.is_free(&call.receiver) && call.args.iter().any(|argument| matches!(argument, Expr::Closure(_))) {
            self.live = quote!(false);
        }
        let (positional, named) = self.arguments(&call.args);
        self.live = live;
        // Any deeper receiver has been through here already, and its binding is as that left it.
        let root = root_receiver(&call.receiver).and_then(|name| Some((name, self.scope.get(name)?.value.clone()?)));
        self.skip(|changes| changes.visit_expr(whole));
        let is_op = forms::must_be_op(call);
        let (receiver, name) =
            (if is_op { or_unknown(receiver) } else { receiver?.into_token_stream() }, names::text(&call.method));
        let arguments = quote!(&__popart::Call { positional: &[#receiver, #(#positional),*], named: &[#(#named),*] });
        let (as_op, first) = (
            self.lookups.method_rule(&call.method, &arguments),
            positional.first().cloned().unwrap_or_else(values::unknown),
        );
        let verdict = quote! {
            match #is_op || __popart::shape_check::is_op_call(#receiver, #name) {
                true => #as_op,
                false => __popart::Accept(__popart::Outputs::of(__popart::shape_check::method(#receiver, #name, #first))),
            }
        };
        let result = self.apply_rule(&name, &verdict, &call.method)?;
        if let Some((name, before)) = root
            && self.scope.get(name).is_some_and(|binding| binding.value.is_none())
            && !call
                .args
                .iter()
                .any(|argument| matches!(argument, Expr::Closure(_) | Expr::Reference(_) | Expr::Block(_)))
        {
            let after = self.define(quote!(__popart::shape_check::after_method(#before, #result)));
            self.scope.get_mut(name)?.value = Some(after);
        }
        Some(result)
    }

    fn cast(&mut self, cast: &ExprCast) -> Known {
        let value = self.expr(&cast.expr);
        if forms::scope_name(cast).is_some() {
            return value;
        }
        let (value, target) = (value?, names::of_type(&cast.ty)?);
        let data_type = match names::data_type(target) {
            Some(variant) => quote!(__popart::Some(__popart::DataType::#variant)),
            None => quote!(__popart::None),
        };
        let keeps_integers = values::is_wide_integer(target);
        Some(self.define(quote!(__popart::shape_check::cast(#value, #data_type, #keeps_integers))))
    }

    fn index(&mut self, base: Known, index: &ExprIndex) -> Known {
        let mut subscripts = Vec::new();
        for subscript in forms::subscripts(index).ok()? {
            let mut value =
                |part: Option<&Expr>| part.map_or(quote!(__popart::Value::None), |it| or_unknown(self.expr(it)));
            subscripts.push(match subscript {
                Subscript::Ellipsis => quote!(Ellipsis),
                Subscript::NewAxis => quote!(NewAxis),
                Subscript::Window { start, length } => {
                    let [start, length] = [Some(start), Some(length)].map(value);
                    quote!(Window { start: #start, length: #length })
                }
                Subscript::Range { start, end, inclusive, step } => {
                    let [start, end, step] = [start, end, step].map(value);
                    quote!(Range { start: #start, end: #end, inclusive: #inclusive, step: #step })
                }
                Subscript::Other(other) => {
                    let other = value(Some(other));
                    quote!(At(#other))
                }
            });
        }
        let (base, brackets) = (base?, quote::quote_spanned!(index.bracket_token.span.join()=> []));
        let rule = quote!(__popart::shape_check::index(#base, &[#(__popart::shape_check::Index::#subscripts),*]));
        self.apply_rule("slice", &rule, &brackets)
    }

    /// `target = value`, or `target += value` with an operator.
    fn assignment(&mut self, whole: &Expr, target: &Expr, operator: Option<BinOp>, value: &Expr) -> Known {
        let mut value = self.expr(value);
        let (part, base) = match names::peel(target) {
            Expr::Index(index) => (Some(index), &*index.expr),
            _ => (None, target),
        };
        let name = names::of_expr(base);
        let Some(binding) = name.and_then(|name| self.scope.get(name)).cloned() else {
            return self.skip(|changes| changes.visit_expr(whole));
        };
        let old = match part {
            Some(index) => self.index(binding.value.clone(), index),
            None => binding.value.clone(),
        };
        if let Some(operator) = operator {
            value = self.operator(operator, old.clone(), value);
        }
        let (old, new) = (or_unknown(old), or_unknown(value.clone()));
        let after = match (part, binding.value) {
            (Some(index), Some(base)) => {
                let brackets = quote::quote_spanned!(index.bracket_token.span.join()=> []);
                self.apply_rule("assign", &quote!(__popart::shape_check::update(#base, #old, #new)), &brackets)
            }
            (Some(_), None) => None,
            (None, _) if binding.is_variable => {
                let what = format!("the value for `{}`", types::written(&name));
                self.apply_rule("assign", &quote!(__popart::shape_check::assign(#what, #old, #new)), target)
            }
            (None, _) => value,
        };
        let binding = self.scope.get_mut(name?).filter(|binding| !binding.is_variable)?;
        (binding.value, binding.is_free) = (after, false);
        None
    }
}

/// The `x` of `x.a().b()`.
fn root_receiver(receiver: &Expr) -> Option<&proc_macro2::Ident> {
    match names::peel(receiver) {
        Expr::MethodCall(call) => root_receiver(&call.receiver),
        other => names::of_expr(other),
    }
}
