//! Rewrites the few forms that are not Rust into markers that are, so that syn can parse all the rest.
//!
//! | Written | Parsed as |
//! |---|---|
//! | `f32[n, 3]` | `__tensor!(f32[n, 3])` |
//! | `a @ b` | `a * __matmul * b` |
//! | `a as "name"` | `a as __name!("name")` |
//! | `x[..., a..b;2]` | `x[__indices(__ellipsis, a..b, __step, 2)]` |
//! | `var w: T = init;` | `#[__declare(var)] let w: T = init;` |
//! | `fn f(bias: bool = true)` | `fn f(#[__default(true)] bias: bool)` |

use proc_macro2::{Delimiter, Group, Ident, Spacing, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::Expr;

pub const TENSOR: &str = "__tensor";
pub const MATMUL: &str = "__matmul";
pub const NAME: &str = "__name";
pub const INDICES: &str = "__indices";
pub const ELLIPSIS: &str = "__ellipsis";
pub const STEP: &str = "__step";
pub const DECLARE: &str = "__declare";
pub const DEFAULT: &str = "__default";

/// The standard macros that take expressions and nothing else.
#[rustfmt::skip]
const EXPRESSION_MACROS: &[&str] = &[
    "assert", "assert_eq", "assert_ne", "debug_assert", "debug_assert_eq", "debug_assert_ne", "eprint", "eprintln",
    "format", "panic", "print", "println", "todo", "unimplemented", "unreachable", "vec", "write", "writeln",
];

/// Keywords after which a bracket opens an array or a slice type.
const KEYWORDS: &[&str] =
    &["as", "break", "const", "dyn", "else", "for", "if", "impl", "in", "let", "match", "mut", "return", "while"];

/// Whether the input of the macro of this name is graph code. Any other gets it as it is written.
pub fn takes_graph_code(name: &Ident) -> bool {
    EXPRESSION_MACROS.iter().any(|known| name == known)
}

/// Desugars items, statements or expressions.
pub fn code(input: TokenStream) -> TokenStream {
    let tokens: Vec<TokenTree> = input.into_iter().collect();
    let patterns = arm_patterns(&tokens);
    let (mut output, mut at) = (TokenStream::new(), 0);
    while at < tokens.len() {
        let (before, rest) = tokens.split_at(at);
        let (rewritten, count) = if patterns[at] { (rest[0].to_token_stream(), 1) } else { rewrite(before, rest) };
        output.extend(rewritten);
        at += count;
    }
    output
}

/// Desugars tokens that hold only patterns and types.
pub fn types(mut tokens: &[TokenTree]) -> TokenStream {
    let mut output = TokenStream::new();
    while let [first, ..] = tokens {
        let count = match (tensor_type_length(tokens), first) {
            (Some(count), _) => {
                let (element, dims) = (&tokens[..count - 1], code(tokens[count - 1].to_token_stream()));
                output.extend(marker_macro(TENSOR, &Vec::from_iter(element.iter().cloned().chain(dims))));
                count
            }
            (_, TokenTree::Punct(quote)) if quote.as_char() == '\'' => {
                output.extend(tokens.iter().take(2).cloned());
                tokens.len().min(2)
            }
            (_, TokenTree::Group(group)) => {
                output.extend(with_contents(group, types(&Vec::from_iter(group.stream()))));
                1
            }
            _ => {
                output.extend([first.clone()]);
                1
            }
        };
        tokens = &tokens[count..];
    }
    output
}

/// Rewrites the form that `rest` starts with, and says how many tokens it took.
fn rewrite(before: &[TokenTree], rest: &[TokenTree]) -> (TokenStream, usize) {
    let span = rest[0].span();
    if let Some(count) = header_length(before, rest) {
        return (if is_word(&rest[0], "fn") { header(&rest[..count]) } else { types(&rest[..count]) }, count);
    }
    match rest {
        [TokenTree::Punct(at), ..] if at.as_char() == '@' => {
            let marker = Ident::new(MATMUL, span);
            (quote_spanned!(span=> * #marker *), 1)
        }
        [keyword, name, ..] if is_word(keyword, "as") && is_literal(name) => {
            let name = marker_macro(NAME, &rest[1..2]);
            (quote_spanned!(span=> #keyword #name), 2)
        }
        [kind, TokenTree::Ident(_), next, ..] if is_declaration(before, kind, next) => {
            let (marker, count) = (Ident::new(DECLARE, span), binding_length(rest));
            let binding = types(&rest[1..count]);
            (quote_spanned!(span=> #[#marker(#kind)] let #binding), count)
        }
        [TokenTree::Group(group), ..] if is_macro_input(before) => (group.to_token_stream(), 1),
        [TokenTree::Group(group), ..] if is_bracket(&rest[0]) && ends_expression(before) => (subscript(group), 1),
        [TokenTree::Group(group), ..] => (with_contents(group, code(group.stream())), 1),
        _ => (rest[0].to_token_stream(), 1),
    }
}

/// Desugars a function's signature, whose parameters may have defaults.
fn header(tokens: &[TokenTree]) -> TokenStream {
    let is_list = |token: &TokenTree| matches!(token, TokenTree::Group(it) if it.delimiter() == Delimiter::Parenthesis);
    let Some(at) = outside_angles(tokens, is_list) else { return types(tokens) };
    let TokenTree::Group(list) = &tokens[at] else { unreachable!("it is a group") };
    let (written, mut parameters) = (Vec::from_iter(list.stream()), TokenStream::new());
    let mut rest = &written[..];
    while let Some(end) = outside_angles(rest, |token| is_punct(token, ',') || is_punct(token, '=')) {
        let mut next = end + 1;
        if is_punct(&rest[end], '=') {
            // A closure's parameters look like the function's.
            if rest.get(next).is_some_and(|token| is_punct(token, '|')) {
                next = (next + 1..rest.len()).find(|&at| is_punct(&rest[at], '|')).unwrap_or(next);
            }
            next = (next..rest.len()).find(|&at| starts_parameter(&rest[at..])).unwrap_or(rest.len());
            let (span, default) = (rest[end].span(), &rest[end + 1..next]);
            let marker = Ident::new(DEFAULT, span);
            parameters.extend(quote_spanned!(span=> #[#marker(#(#default)*)]));
            next = rest.len().min(next + 1);
        }
        let parameter = types(&rest[..end]);
        parameters.extend(quote!(#parameter,));
        rest = &rest[next..];
    }
    parameters.extend(types(rest));
    [types(&tokens[..at]), with_contents(list, parameters), types(&tokens[at + 1..])].into_iter().collect()
}

/// The position of the first token of a type that `matches`, and isn't between `<` and `>`.
fn outside_angles(tokens: &[TokenTree], matches: impl Fn(&TokenTree) -> bool) -> Option<usize> {
    let mut depth = 0_isize;
    (0..tokens.len()).find(|&at| {
        let is_arrow = at > 0 && is_joint(&tokens[at - 1], '-');
        depth += isize::from(is_punct(&tokens[at], '<')) - isize::from(is_punct(&tokens[at], '>') && !is_arrow);
        depth == 0 && matches(&tokens[at])
    })
}

/// Whether these tokens are a comma and the next parameter or nothing, rather than more of a default.
fn starts_parameter(tokens: &[TokenTree]) -> bool {
    match tokens {
        [comma, ..] if !is_punct(comma, ',') => false,
        [_, first, ..] if is_word(first, "mut") || is_punct(first, '#') => true,
        [_, _, colon, next, ..] => is_punct(colon, ':') && !(is_joint(colon, ':') && is_punct(next, ':')),
        _ => tokens.len() == 1,
    }
}

/// The length of a function's or a closure's signature, or of the pattern and type after `let` or `for`.
fn header_length(before: &[TokenTree], tokens: &[TokenTree]) -> Option<usize> {
    let until = |end: &dyn Fn(&TokenTree) -> bool| tokens.iter().position(|token| end(token) || is_punct(token, ';'));
    match tokens {
        [first, TokenTree::Ident(_), ..] if is_word(first, "fn") => until(&is_block),
        [first, second, ..] if is_joint(first, '-') && is_punct(second, '>') => until(&is_block),
        [first, rest @ ..] if is_punct(first, '|') && opens_closure(before) => {
            rest.iter().position(|token| is_punct(token, '|')).map(|count| count + 2)
        }
        [first, ..] if is_word(first, "let") => Some(binding_length(tokens)),
        [first, ..] if is_word(first, "for") => {
            until(&|token| is_word(token, "in") || is_block(token)).filter(|end| is_word(&tokens[*end], "in"))
        }
        _ => None,
    }
}

fn opens_closure(before: &[TokenTree]) -> bool {
    match before {
        [] => true,
        [.., shaft, head] if is_joint(shaft, '=') && is_punct(head, '>') => true,
        [.., last] if is_punct(last, '|') => !is_joint(last, '|'),
        [.., last] => {
            is_word(last, "move")
                || is_word(last, "return")
                || [',', '=', ':', ';'].iter().any(|it| is_punct(last, *it))
        }
    }
}

fn binding_length(tokens: &[TokenTree]) -> usize {
    let ends = |pair: &[TokenTree]| is_punct(&pair[1], ';') || is_punct(&pair[1], '=') && !is_joint(&pair[0], '.');
    tokens.windows(2).position(ends).map_or(tokens.len(), |at| at + 1)
}

/// The length of a tensor type: a name or a chain of fields, and then brackets.
fn tensor_type_length(tokens: &[TokenTree]) -> Option<usize> {
    match tokens {
        [name @ TokenTree::Ident(_), dims, ..] if is_bracket(dims) && !is_keyword(name) => Some(2),
        [TokenTree::Ident(_), dot, rest @ ..] if is_punct(dot, '.') => tensor_type_length(rest).map(|count| count + 2),
        _ => None,
    }
}

/// Which tokens belong to the pattern of a `match` arm, where `@` keeps its meaning in Rust.
fn arm_patterns(tokens: &[TokenTree]) -> Vec<bool> {
    let mut patterns = vec![false; tokens.len()];
    for arrow in (1..tokens.len().saturating_sub(1)).filter(|&at| is_joint(&tokens[at], '=')) {
        if is_punct(&tokens[arrow + 1], '>') {
            let before = tokens[..arrow - 1].iter().rposition(|token| is_punct(token, ',') || is_block(token));
            patterns[before.map_or(0, |at| at + 1)..arrow].fill(true);
        }
    }
    patterns
}

fn subscript(group: &Group) -> TokenStream {
    let span = group.span();
    let tokens: Vec<TokenTree> = code(group.stream()).into_iter().collect();
    if let Some(colon) = python_slice(&tokens) {
        let message =
            "a slice is a Rust range: `x[:, 0]` is `x[.., 0]`, `x[1:3]` is `x[1..3]`, and `x[::2]` is `x[..;2]`";
        return with_contents(group, syn::Error::new(colon.span(), message).into_compile_error());
    }
    let (mut indices, mut rest, mut plain) = (TokenStream::new(), &tokens[..], true);
    while let [first, ..] = rest {
        let (ellipsis, step) = (Ident::new(ELLIPSIS, first.span()), Ident::new(STEP, first.span()));
        let (rewritten, count) = match rest {
            [a, b, c, ..] if is_joint(a, '.') && is_joint(b, '.') && is_punct(c, '.') => {
                (ellipsis.to_token_stream(), 3)
            }
            _ if is_punct(first, ';') => (quote_spanned!(span=> , #step,), 1),
            _ => (first.to_token_stream(), 1),
        };
        plain &= count == 1 && !is_punct(first, ';') && !is_punct(first, ',');
        indices.extend(rewritten);
        rest = &rest[count..];
    }
    let marker = Ident::new(INDICES, span);
    with_contents(group, if plain { indices } else { quote_spanned!(span=> #marker(#indices)) })
}

/// The first colon of a subscript that is neither part of a path nor of a closure or a label.
fn python_slice(tokens: &[TokenTree]) -> Option<&TokenTree> {
    let has_rust_colons = tokens.iter().any(|token| is_punct(token, '|') || is_punct(token, '\''));
    let continues_path = |at: usize| match &tokens[at..] {
        [first, second, next, ..] if is_joint(first, ':') && is_punct(second, ':') => {
            matches!(next, TokenTree::Ident(_) | TokenTree::Group(_)) || is_punct(next, '<')
        }
        _ => false,
    };
    let is_slice =
        |&at: &usize| is_punct(&tokens[at], ':') && !continues_path(at) && !(at > 0 && continues_path(at - 1));
    (0..tokens.len()).find(is_slice).filter(|_| !has_rust_colons).map(|at| &tokens[at])
}

fn is_declaration(before: &[TokenTree], kind: &TokenTree, next: &TokenTree) -> bool {
    let starts_statement = before.last().is_none_or(|last| is_punct(last, ';') || is_block(last) || is_bracket(last));
    starts_statement
        && ["var", "buffer", "state"].iter().any(|word| is_word(kind, word))
        && [':', '=', ';'].iter().any(|end| is_punct(next, *end))
}

/// Whether the name of a macro comes before, whose input is left as it is.
fn is_macro_input(before: &[TokenTree]) -> bool {
    match before {
        [.., word @ TokenTree::Ident(name), bang] if is_punct(bang, '!') => {
            !is_keyword(word) && !takes_graph_code(name)
        }
        [.., keyword, bang, _] => is_word(keyword, "macro_rules") && is_punct(bang, '!'),
        _ => false,
    }
}

fn ends_expression(before: &[TokenTree]) -> bool {
    match before {
        [.., mark, _] if is_punct(mark, '#') || is_punct(mark, '\'') => false,
        [.., last @ TokenTree::Ident(_)] => !is_keyword(last),
        [.., last @ TokenTree::Punct(_)] => is_punct(last, '?'),
        [.., last] => !is_block(last),
        [] => false,
    }
}

fn marker_macro(name: &str, tokens: &[TokenTree]) -> TokenStream {
    let span = tokens[0].span();
    let name = Ident::new(name, span);
    quote_spanned!(span=> #name!(#(#tokens)*))
}

fn with_contents(group: &Group, contents: TokenStream) -> TokenStream {
    // The compiler ignores the invisible brackets around a fragment of `macro_rules!` once they have been through a macro.
    let has_operator = |expr| matches!(expr, Expr::Binary(_) | Expr::Cast(_) | Expr::Range(_) | Expr::Unary(_));
    if group.delimiter() == Delimiter::None && syn::parse2(contents.clone()).is_ok_and(has_operator) {
        return quote!((#contents));
    }
    let mut rewritten = Group::new(group.delimiter(), contents);
    rewritten.set_span(group.span());
    rewritten.into_token_stream()
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(name) if name == word)
}

fn is_keyword(token: &TokenTree) -> bool {
    KEYWORDS.iter().any(|word| is_word(token, word))
}

fn is_punct(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

fn is_joint(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark && punct.spacing() == Spacing::Joint)
}

fn is_bracket(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Bracket)
}

/// Whether this is a block, perhaps as a fragment of `macro_rules!`.
fn is_block(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace) || is_fragment(token, is_block)
}

fn is_literal(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Literal(_)) || is_fragment(token, is_literal)
}

fn is_fragment(token: &TokenTree, of_kind: fn(&TokenTree) -> bool) -> bool {
    let TokenTree::Group(group) = token else { return false };
    group.delimiter() == Delimiter::None && matches!(&Vec::from_iter(group.stream())[..], [only] if of_kind(only))
}

#[cfg(test)]
mod tests {
    fn desugared(source: &str) -> String {
        super::code(source.parse().unwrap()).to_string().replace(' ', "")
    }

    #[test]
    fn the_languages_forms_become_markers() {
        assert_eq!(desugared("a @ b as \"c\""), "a*__matmul*bas__name!(\"c\")");
        assert_eq!(desugared("var w: T[n] = v[0];"), "#[__declare(var)]letw:__tensor!(T[n])=v[0];");
        assert_eq!(desugared("x[..., ..;2]"), "x[__indices(__ellipsis,..,__step,2)]");
        assert_eq!(
            desugared("fn f<I: A<B = ()>>(x: T[n], k: [u8; 2] = g::<a, b>(s[0]), m: Option<T[n]>= None) {}"),
            "fnf<I:A<B=()>>(x:__tensor!(T[n]),#[__default(g::<a,b>(s[0]))]k:[u8;2],#[__default(None)]m:Option<__tensor!(T[n])>,){}"
        );
    }

    #[test]
    fn rust_keeps_its_meaning() {
        for source in [
            "match n { k @ 1..=3 => [k, k], Some(k @ 4) | k @ 5 => {} k @ _ => [0; 2] }",
            "let all @ [a, b] = [1, 2]; for k @ 0..=9 in [1, 2] {} let state = 1; state = 2;",
            "fn f<'a>(x: &'a [u8], y: &mut [u8; 2]) -> [u8; 2] { return [1, 2]; }",
            "v[a::b::<u8>()]; v[::a::B]; v[f.map_or(0, |a: u8| a)]; return **p;",
            "other!(a @ b, x[1, 2]); #[allow(unused)] [1, 2];",
        ] {
            assert_eq!(desugared(source), source.replace(' ', ""));
        }
    }
}
