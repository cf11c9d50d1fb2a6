//! The integers and names in conditions and patterns, at whose values the code may depend on a length.

use std::collections::BTreeSet;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Arm, Block, Expr, ExprBinary, ExprCall, ExprIf, ExprPath, Item, LitInt, Macro, Pat, Stmt, Token};

use super::forms;
use crate::syntax::names;

/// Those of a whole function.
pub fn literals(body: &Block) -> BTreeSet<u32> {
    let mut found = Thresholds { enters_blocks: true, ..Thresholds::default() };
    found.visit_block(body);
    found.literals
}

/// Those of a statement, but not of its blocks, which have other names in scope.
pub fn paths(statement: &Stmt) -> Vec<Expr> {
    let mut found = Thresholds::default();
    found.visit_stmt(statement);
    found.paths
}

#[derive(Default)]
struct Thresholds {
    literals: BTreeSet<u32>,
    paths: Vec<Expr>,
    enters_blocks: bool,
    is_in_condition: bool,
}

impl Thresholds {
    fn condition(&mut self, code: &impl ToTokens, visit: impl FnOnce(&mut Self)) {
        self.add_literals(code.to_token_stream());
        let outer = std::mem::replace(&mut self.is_in_condition, true);
        visit(self);
        self.is_in_condition = outer;
    }

    fn add_literals(&mut self, tokens: TokenStream) {
        for token in tokens {
            match token {
                TokenTree::Group(group) => self.add_literals(group.stream()),
                TokenTree::Literal(literal) => {
                    self.literals.extend(
                        syn::parse2::<LitInt>(literal.into_token_stream()).and_then(|it| it.base10_parse::<u32>()),
                    );
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Thresholds {
    fn visit_block(&mut self, block: &Block) {
        if self.enters_blocks {
            visit::visit_block(self, block);
        }
    }

    fn visit_item(&mut self, _: &Item) {}

    fn visit_expr_path(&mut self, path: &ExprPath) {
        self.paths.extend(self.is_in_condition.then(|| path.clone().into()));
    }

    fn visit_expr_call(&mut self, call: &ExprCall) {
        let value = |argument| forms::named_argument(argument).map_or(argument, |(_, value)| value);
        call.args.iter().for_each(|argument| self.visit_expr(value(argument)));
    }

    fn visit_expr_binary(&mut self, expr: &ExprBinary) {
        match forms::comparison_name(&expr.op) {
            Some(_) => self.condition(expr, |found| visit::visit_expr_binary(found, expr)),
            None => visit::visit_expr_binary(self, expr),
        }
    }

    fn visit_expr_if(&mut self, expr: &ExprIf) {
        self.condition(&expr.cond, |found| found.visit_expr(&expr.cond));
        self.visit_block(&expr.then_branch);
        expr.else_branch.iter().for_each(|(_, otherwise)| self.visit_expr(otherwise));
    }

    fn visit_arm(&mut self, arm: &Arm) {
        self.condition(&arm.pat, |found| found.visit_pat(&arm.pat));
        arm.guard.iter().for_each(|(_, guard)| self.condition(guard, |found| found.visit_expr(guard)));
        self.visit_expr(&arm.body);
    }

    fn visit_pat(&mut self, pattern: &Pat) {
        match pattern {
            Pat::Ident(syn::PatIdent { ident, .. }) if self.is_in_condition && names::is_upper_case(ident) => {
                self.paths.push(syn::parse_quote!(#ident));
            }
            _ => visit::visit_pat(self, pattern),
        }
    }

    fn visit_macro(&mut self, call: &Macro) {
        let list = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        let visit = |found: &mut Self| list.iter().flatten().for_each(|item| found.visit_expr(item));
        if ["assert", "assert_ne", "matches"].iter().any(|name| call.path.is_ident(name)) {
            self.condition(&call.tokens, visit);
        } else if call.path.is_ident("vec") {
            visit(self);
        }
    }
}
