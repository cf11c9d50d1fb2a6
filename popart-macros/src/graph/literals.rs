//! The integers in a function's conditions and patterns, at which its code may depend on a length.

use std::collections::BTreeSet;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Arm, BinOp, Block, ExprBinary, ExprIf, LitInt, Macro, Pat};

pub fn compared_in(block: &Block) -> BTreeSet<u32> {
    let mut literals = Literals::default();
    literals.visit_block(block);
    literals.0
}

#[derive(Default)]
struct Literals(BTreeSet<u32>);

impl Literals {
    fn add(&mut self, tokens: TokenStream) {
        for token in tokens {
            match token {
                TokenTree::Group(group) => self.add(group.stream()),
                TokenTree::Literal(literal) => {
                    self.0.extend(
                        syn::parse2::<LitInt>(literal.into_token_stream()).and_then(|it| it.base10_parse::<u32>()),
                    );
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Literals {
    fn visit_expr_binary(&mut self, expr: &ExprBinary) {
        match expr.op {
            BinOp::Eq(_) | BinOp::Ne(_) | BinOp::Lt(_) | BinOp::Le(_) | BinOp::Gt(_) | BinOp::Ge(_) => {
                self.add(expr.to_token_stream())
            }
            _ => visit::visit_expr_binary(self, expr),
        }
    }

    fn visit_expr_if(&mut self, expr: &ExprIf) {
        self.add(expr.cond.to_token_stream());
        visit::visit_expr_if(self, expr);
    }

    fn visit_arm(&mut self, arm: &Arm) {
        arm.guard.iter().for_each(|(_, guard)| self.add(guard.to_token_stream()));
        visit::visit_arm(self, arm);
    }

    fn visit_pat(&mut self, pattern: &Pat) {
        if matches!(pattern, Pat::Lit(_) | Pat::Range(_) | Pat::Or(_) | Pat::Tuple(_)) {
            self.add(pattern.to_token_stream());
        }
    }

    fn visit_macro(&mut self, call: &Macro) {
        if call.path.is_ident("assert") || call.path.is_ident("matches") {
            self.add(call.tokens.clone());
        }
    }
}
