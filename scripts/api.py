#!/usr/bin/env python3
"""List the public API, from the pages that `cargo doc` wrote.

scripts/api.py target/doc/popart > api.txt

Rustdoc's pages are the one stable source that follows re-exports from the inner packages.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from selectolax.lexbor import LexborHTMLParser

DECLARATION = "pre.item-decl"
MEMBERS = "#implementations-list h4.code-header"
TRAITS = "#trait-implementations-list h3.code-header"
AUTO_TRAITS = "#synthetic-implementations-list h3.code-header"
IMPLEMENTORS = "#implementors-list h3.code-header, h2#foreign-impls ~ * h3.code-header"
PLAIN_IMPL = re.compile(r"impl(?:<[^>]*>)? (!?\w+) for \w+(?:<[^>]*>)?")
# Rustdoc lists these only for the number types that some dependency's type happens to dereference to.
OPERATOR_OF_NUMBER = re.compile(r"impl \w+<Tensor> for [fiu]\d+")


def lines(page: LexborHTMLParser, selector: str) -> Iterator[str]:
    for node in page.css(selector):
        line = " ".join(node.text().replace("where\n", " where ").replace("]pub", "] pub").split())
        yield line.replace("( ", "(").replace(", )", ")").replace("/* private fields */", "..")


def describe(page: LexborHTMLParser) -> Iterator[str]:
    """An item's declaration, its methods, and its traits. Those that need no more than their names share a line."""
    for note in page.css("summary.hideme, a.tooltip"):
        note.decompose()
    yield from list(lines(page, DECLARATION))[:1]
    yield from sorted(lines(page, MEMBERS))
    threading = [line for line in lines(page, AUTO_TRAITS) if re.search(r" (Send|Sync) for", line)]
    traits = [line for line in lines(page, TRAITS) if not OPERATOR_OF_NUMBER.fullmatch(line)]
    impls = {line: PLAIN_IMPL.fullmatch(line) for line in [*traits, *threading]}
    if names := sorted(plain[1] for plain in impls.values() if plain):
        yield "impl " + ", ".join(names)
    yield from sorted({*(line for line, plain in impls.items() if not plain), *lines(page, IMPLEMENTORS)})


def main() -> None:
    root = Path(sys.argv[1])
    for path in sorted(root.rglob("*.html")):
        module = "::".join(["popart", *path.relative_to(root).parent.parts])
        page = LexborHTMLParser(path.read_text(encoding="utf-8"))
        if path.name == "index.html":
            for export in sorted(lines(page, ".reexports code")):
                print(f"{module}: {export}")
        elif description := list(describe(page)):
            print(f"{module}: " + "\n    ".join(description))


if __name__ == "__main__":
    main()
