"""A recipe for each of ONNX's operators."""

import re
from pathlib import Path

from . import classical, control, elementwise, layers, movement, reductions, sequences, windows  # noqa: F401
from .model import RECIPES

# The domains whose operators ONNX defines.
DOMAINS = ["ai.onnx", "ai.onnx.ml"]


def without_recipes(page: Path) -> list[str]:
    """Those on the page that `popart ops` writes."""
    sections = [re.match(r"`(.*?)`(.*)", it, re.DOTALL) for it in page.read_text().split("\n## ")[1:]]
    tables = [section[2] for section in sections if section and section[1] in DOMAINS and section[2].startswith(":")]
    return [op for table in tables for op in re.findall(r"^\| (\w+) \| \d", table, re.MULTILINE) if op not in RECIPES]
