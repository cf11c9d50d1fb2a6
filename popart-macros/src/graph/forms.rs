//! Recognises the language's own forms in desugared syntax.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::Visit;
use syn::{Attribute, BinOp, Expr, ExprBinary, ExprCast, ExprIndex, ExprMethodCall, LitStr, Local, RangeLimits, UnOp};

use crate::syntax::{desugar, names};

/// The attribute that switches the shape check off for a statement or a function.
pub const UNCHECKED: &str = "unchecked";

/// The left operand of `a @ b`, and the `@`.
pub fn matmul(binary: &ExprBinary) -> Option<(&Expr, Span)> {
    let Expr::Binary(inner) = &*binary.left else { return None };
    let marker = names::of_expr(&inner.right).filter(|name| *name == desugar::MATMUL)?;
    Some((&inner.left, marker.span()))
}

/// The format string of `a as "name"`.
pub fn scope_name(cast: &ExprCast) -> Option<syn::Result<LitStr>> {
    let syn::Type::Macro(marker) = &*cast.ty else { return None };
    marker.mac.path.is_ident(desugar::NAME).then(|| marker.mac.parse_body())
}

/// The `a` of `a as "name"`, and any other expression itself. Rust gives it the attributes that stand before the whole.
pub fn first_operand(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast(cast) if scope_name(cast).is_some() => &cast.expr,
        _ => expr,
    }
}

/// Which of `var`, `buffer` and `state` declares this.
pub fn declaration(local: &Local) -> Option<Ident> {
    local.attrs.iter().find(|attribute| is_declaration(attribute))?.parse_args().ok()
}

pub fn is_declaration(attribute: &Attribute) -> bool {
    attribute.path().is_ident(desugar::DECLARE)
}

/// The two sides of an argument such as `axis = -1`.
pub fn named_argument(argument: &Expr) -> Option<(&Ident, &Expr)> {
    let Expr::Assign(assignment) = argument else { return None };
    Some((names::of_expr(&assignment.left)?, &assignment.right))
}

pub fn has_named_argument<'a>(arguments: impl IntoIterator<Item = &'a Expr>) -> bool {
    arguments.into_iter().any(|argument| named_argument(argument).is_some())
}

/// The path of a callee that is spelled like a free function, and so may be an op or a graph function.
pub fn function_path(callee: &Expr) -> Option<&syn::Path> {
    let Expr::Path(syn::ExprPath { qself: None, path, .. }) = names::peel(callee) else { return None };
    let is_module = |name: &Ident| names::is_lower_case(name) && !names::is_primitive(name);
    let is_simple = path.segments.iter().all(|segment| is_module(&segment.ident) && segment.arguments.is_none());
    // A type's name may be in lower case too, as a twin's is. Its functions can't be imported.
    let is_associated = match &Vec::from_iter(path.segments.iter().map(|segment| names::text(&segment.ident)))[..] {
        [.., owner, name] => {
            ["default", "from", "model", "new"].contains(&name.as_str())
                || owner.chars().skip(1).take_while(char::is_ascii_digit).count() > 1
        }
        _ => false,
    };
    (is_simple && !is_associated).then_some(path)
}

/// Whether a method call can only be an op's: it has named arguments, and isn't that of a `Model`, which takes its inputs so.
pub fn must_be_op(call: &ExprMethodCall) -> bool {
    has_named_argument(&call.args) && call.method != "call"
}

/// How messages name the binding that a pattern makes.
pub fn binding_name(pattern: &syn::Pat) -> String {
    match pattern {
        syn::Pat::Ident(binding) => format!("`{}`", names::text(&binding.ident)),
        _ => "the value".into(),
    }
}

/// The lone names that an expression reads, less any that it also binds.
pub fn variables(expr: &Expr) -> Vec<Ident> {
    #[derive(Default)]
    struct Names {
        read: Vec<Ident>,
        bound: Vec<Ident>,
    }
    impl Visit<'_> for Names {
        fn visit_expr(&mut self, expr: &Expr) {
            match named_argument(expr) {
                Some((_, value)) => self.visit_expr(value),
                None => syn::visit::visit_expr(self, expr),
            }
            self.read.extend(names::of_expr(expr).cloned());
        }

        fn visit_pat_ident(&mut self, binding: &syn::PatIdent) {
            self.bound.push(binding.ident.clone());
        }
    }
    let mut names = Names::default();
    names.visit_expr(expr);
    names.read.into_iter().filter(|name| !names.bound.contains(name)).collect()
}

/// The names that a block assigns as a whole.
pub fn replaced(block: &syn::Block) -> Vec<Ident> {
    struct Targets(Vec<Ident>);
    impl Visit<'_> for Targets {
        fn visit_stmt(&mut self, statement: &syn::Stmt) {
            let target = match statement {
                syn::Stmt::Expr(Expr::Assign(assign), _) => names::of_expr(&assign.left),
                syn::Stmt::Expr(Expr::Binary(binary), _) if is_compound(&binary.op) => names::of_expr(&binary.left),
                _ => None,
            };
            self.0.extend(target.cloned());
            syn::visit::visit_stmt(self, statement);
        }
    }
    let mut targets = Targets(Vec::new());
    targets.visit_block(block);
    targets.0
}

/// Whether a pattern is `..` or `name @ ..`.
pub fn is_rest(pattern: &syn::Pat) -> bool {
    match pattern {
        syn::Pat::Ident(binding) => binding.subpat.as_ref().is_some_and(|(_, inner)| is_rest(inner)),
        other => matches!(other, syn::Pat::Rest(_)),
    }
}

/// Whether this is `+=` or the like.
pub fn is_compound(operator: &BinOp) -> bool {
    operator.to_token_stream().to_string().ends_with('=') && comparison_name(operator).is_none()
}

/// The `+` of `+=`.
pub fn compound_operator(sign: &impl ToTokens) -> Option<BinOp> {
    let mut tokens = Vec::from_iter(sign.to_token_stream());
    tokens.pop();
    syn::parse2(tokens.into_iter().collect()).ok()
}

/// The op that an operator stands for when an operand is a tensor.
pub fn operator_name(operator: &BinOp) -> Option<&'static str> {
    Some(match operator {
        BinOp::Add(_) => "add",
        BinOp::Sub(_) => "subtract",
        BinOp::Mul(_) => "multiply",
        BinOp::Div(_) => "divide",
        BinOp::Rem(_) => "remainder",
        BinOp::BitAnd(_) => "bitwise_and",
        BinOp::BitOr(_) => "bitwise_or",
        BinOp::BitXor(_) => "bitwise_xor",
        BinOp::Shl(_) => "left_shift",
        BinOp::Shr(_) => "right_shift",
        _ => return comparison_name(operator),
    })
}

pub fn comparison_name(operator: &BinOp) -> Option<&'static str> {
    Some(match operator {
        BinOp::Eq(_) => "equal",
        BinOp::Ne(_) => "not_equal",
        BinOp::Lt(_) => "less",
        BinOp::Le(_) => "less_equal",
        BinOp::Gt(_) => "greater",
        BinOp::Ge(_) => "greater_equal",
        _ => return None,
    })
}

/// One of the subscripts between a pair of brackets.
pub enum Subscript<'a> {
    /// `...`
    Ellipsis,
    /// `None`
    NewAxis,
    /// `start..start + length`, whose start may be known only on the device.
    Window {
        start: &'a Expr,
        length: &'a Expr,
    },
    Range {
        start: Option<&'a Expr>,
        end: Option<&'a Expr>,
        inclusive: bool,
        step: Option<&'a Expr>,
    },
    /// An index, or a variable that holds a range.
    Other(&'a Expr),
}

impl<'a> Subscript<'a> {
    fn new(expr: &'a Expr, step: Option<&'a Expr>) -> syn::Result<Self> {
        match (names::peel(expr), names::of_expr(expr)) {
            (Expr::Range(range), _) => {
                let (start, end) = (range.start.as_deref(), range.end.as_deref());
                let inclusive = matches!(range.limits, RangeLimits::Closed(_));
                Ok(match (start, end.map(names::peel)) {
                    (Some(start), Some(Expr::Binary(sum)))
                        if is_sum_from(sum, start) && !inclusive && step.is_none() =>
                    {
                        Self::Window { start, length: &sum.right }
                    }
                    _ => Self::Range { start, end, inclusive, step },
                })
            }
            _ if step.is_some() => Err(syn::Error::new_spanned(step, "a step follows a range, as in `..;2`")),
            (_, Some(name)) if name == desugar::ELLIPSIS => Ok(Self::Ellipsis),
            (_, Some(name)) if name == "None" => Ok(Self::NewAxis),
            _ => Ok(Self::Other(expr)),
        }
    }

    /// Whether this means nothing for a Rust slice.
    pub fn needs_tensor(&self) -> bool {
        match self {
            Self::Ellipsis | Self::NewAxis => true,
            Self::Range { start, end, step, .. } => {
                step.is_some() || start.iter().chain(end).any(|end| is_negative(end))
            }
            Self::Window { .. } | Self::Other(_) => false,
        }
    }
}

fn is_sum_from(sum: &ExprBinary, start: &Expr) -> bool {
    let text = |expr| names::peel(expr).to_token_stream().to_string();
    matches!(sum.op, BinOp::Add(_)) && text(&sum.left) == text(start)
}

pub fn subscripts(index: &ExprIndex) -> syn::Result<Vec<Subscript<'_>>> {
    let is_marker = |expr: &Expr, marker| names::of_expr(expr).is_some_and(|name| name == marker);
    let items: Vec<&Expr> = match &*index.index {
        Expr::Call(call) if is_marker(&call.func, desugar::INDICES) => call.args.iter().collect(),
        single => vec![single],
    };
    let (mut subscripts, mut rest) = (Vec::new(), &items[..]);
    loop {
        let (subscript, later) = match rest {
            [range, marker, step, later @ ..] if is_marker(marker, desugar::STEP) => {
                (Subscript::new(range, Some(step)), later)
            }
            [item, later @ ..] => (Subscript::new(item, None), later),
            [] => return Ok(subscripts),
        };
        subscripts.push(subscript?);
        rest = later;
    }
}

pub fn is_negative(expr: &Expr) -> bool {
    matches!(names::peel(expr), Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)))
}

/// Whether these tokens, outside any brackets, have an attribute that `matches` the name of.
pub fn has_attribute(tokens: TokenStream, matches: impl Fn(&Ident) -> bool) -> bool {
    Vec::from_iter(tokens).windows(2).any(|pair| match pair {
        [TokenTree::Punct(hash), TokenTree::Group(group)] if hash.as_char() == '#' => {
            matches!(group.stream().into_iter().next(), Some(TokenTree::Ident(name)) if matches(&name))
        }
        _ => false,
    })
}

/// The `#[cfg]` attributes among some.
pub fn conditions<'a>(attributes: impl IntoIterator<Item = &'a Attribute>) -> TokenStream {
    attributes.into_iter().filter(|attribute| attribute.path().is_ident("cfg")).map(ToTokens::to_token_stream).collect()
}

/// Whether an attribute is a mark, such as `#[recompute]` or `#[ipu(n)]`.
pub fn is_mark(attribute: &Attribute) -> bool {
    let marks = ["evaluate", "ipu", "memory_proportion", "partials", "recompute", "remote", "shared"];
    marks.iter().any(|mark| attribute.path().is_ident(mark))
}
