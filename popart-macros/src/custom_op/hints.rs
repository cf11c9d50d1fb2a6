//! Errors about an op's `Compute` and `Grow` that rustc can't give.
//!
//! When a method has too many or too few parameters, rustc quotes the trait's generic signature. The macro knows the
//! op's own, but isn't shown the `impl`, so it looks for that in the source file. It speaks only if it is sure.

use proc_macro2::{Ident, TokenStream};
use quote::{quote, quote_spanned};

use super::declaration::Declaration;
use crate::paths;
use crate::syntax::types::Type;

/// Items that fail to compile if the op implements one of the traits wrongly.
pub fn hints(op: &Declaration) -> TokenStream {
    let can_read = proc_macro::is_available() && !paths::inside_popart();
    let file = can_read.then(|| op.ty.span().unwrap().local_file()).flatten();
    let source = file.and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
    let ways = [
        ("Compute", quote!(COMPUTE), vec![], ["Operand", "OperandMut"]),
        ("Grow", quote!(GROW), vec!["graph: &mut TileGraph".into()], ["View", "View"]),
    ];
    let hints = ways.into_iter().filter_map(|(name, hook, first, types)| {
        let (method, parameters) = (name.to_lowercase(), [vec!["&self".into()], first, tensors(op, types)].concat());
        let found: Vec<_> =
            implementations(&source, name, &op.ty).map(|body| count_parameters(body, &method)).collect();
        let message = if op.options.inline {
            format!("an `inline` op is always its expansion, so its `{name}` would never run")
        } else if !found.is_empty() && found.iter().all(|count| count.is_some_and(|count| count != parameters.len())) {
            format!("`{name}` for `{}` needs `fn {method}({}) -> popart::Result<()>`", op.ty, parameters.join(", "))
        } else {
            return None;
        };
        Some(quote_spanned!(op.ty.span()=> const _: () = __popart::forbid(__Hooks::#hook, #message);))
    });
    hints.collect()
}

/// The parameter for the inputs and the one for the outputs, with these types for a tensor.
fn tensors(op: &Declaration, [input, output]: [&str; 2]) -> Vec<String> {
    let inputs = &op.signature.parameters;
    let names = group(inputs.iter().map(|input| input.name.to_string()));
    let types = group(inputs.iter().map(|parameter| spelt(&parameter.ty, input)));
    let outputs = if let Type::Tensor(_) = op.signature.result { "output" } else { "outputs" };
    vec![format!("{names}: {types}"), format!("{outputs}: {}", spelt(&op.signature.result, output))]
}

fn spelt(ty: &Type, tensor: &str) -> String {
    match ty {
        Type::Tensor(_) => tensor.into(),
        Type::Optional(_) => format!("Option<{tensor}>"),
        Type::List(_) => format!("Vec<{tensor}>"),
        Type::Tuple(items) if items.len() == 1 => format!("({tensor},)"),
        Type::Tuple(items) => group(items.iter().map(|item| spelt(item, tensor))),
        Type::Host => "()".into(),
    }
}

fn group(items: impl Iterator<Item = String>) -> String {
    match &items.collect::<Vec<_>>()[..] {
        [only] => only.clone(),
        items => format!("({})", items.join(", ")),
    }
}

/// The text after the opening brace of each `impl Trait for Op {` that starts a line.
fn implementations<'a>(source: &'a str, name: &str, op: &Ident) -> impl Iterator<Item = &'a str> {
    let header = format!("{name} for {op} {{");
    let starts: Vec<_> = source.match_indices(&header).map(|(start, _)| start).collect();
    let starts_line = |&start: &usize| {
        let before = source[..start].rsplit('\n').next().unwrap_or("");
        matches!(before.trim_start().strip_prefix("impl "), Some("" | "popart::"))
    };
    starts.into_iter().filter(starts_line).map(move |start| &source[start + header.len()..])
}

/// How many parameters a block's method has, if they are plainly written. An empty block's has none.
fn count_parameters(body: &str, method: &str) -> Option<usize> {
    let lines = body.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    let body = Vec::from_iter(lines).join("\n");
    if body.trim_start().starts_with('}') {
        return Some(0);
    }
    let (before, parameters) = body.split_once(&format!("fn {method}("))?;
    let mut depths = before.chars().scan(0, |depth, character| {
        *depth += i32::from(character == '{') - i32::from(character == '}');
        Some(*depth)
    });
    // Only whole methods may come first. A string or a comment could hide a brace.
    let is_in_block = depths.clone().last().unwrap_or(0) == 0 && depths.all(|depth| depth >= 0);
    if !is_in_block || ["/*", "\"", "'{'", "'}'", "#[cfg"].iter().any(|mark| before.contains(mark)) {
        return None;
    }
    let (mut depth, mut count, mut is_open) = (0, 0, false);
    for character in parameters.chars().filter(|it| !it.is_whitespace()) {
        match character {
            '/' | '#' | '$' | '"' | '-' => return None,
            ')' if depth == 0 => return Some(count + usize::from(is_open)),
            ',' if depth == 0 => count += 1,
            '(' | '[' | '<' => depth += 1,
            ')' | ']' | '>' => depth -= 1,
            _ => {}
        }
        is_open = character != ',';
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_parameters_are_counted() {
        for (body, count) in [
            ("fn grow(&self, g: &mut G, (a, b): (View, View), y: View) {", Some(4)),
            ("\n    #[inline]\n    fn grow(\n &self,\n a: Of<A, B>,\n) {", Some(2)),
            ("fn grow(&self, /* a, b */ y: View) {", None),
            ("/* fn grow(&self) */ fn grow(&self, y: View) {", None),
            ("fn other() {} /// Grows.\n fn grow(&self, // a, b\n y: View) {", Some(2)),
            ("fn other() { fn grow(&self) {} }", None),
            ("method!(); } impl Other { fn grow(&self) {", None),
            ("fn grow<'a>(&self) {", None),
            (" }", Some(0)),
        ] {
            assert_eq!(count_parameters(body, "grow"), count, "{body}");
        }
    }
}
