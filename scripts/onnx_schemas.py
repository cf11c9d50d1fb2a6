"""Compare the ops that the popart command lists with the schemas of the onnx package and of onnxruntime.

python scripts/onnx_schemas.py target/debug/popart
"""

import collections
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator

import onnx

# The ops on strings, sequences, optionals and encoded images.
LEFT_OUT = re.compile("String|Regex|(?<!Reverse)Sequence|Optional|ImageDecoder")
# The attributes that hold strings, and the hint that any of the first ops could have.
UNLISTED = {"value_string", "value_strings", "pool_strings", "consumed_inputs"}


@functools.cache
def versions() -> dict[str, list[onnx.defs.OpSchema]]:
    """The schemas of each op of the default domain, oldest first."""
    ops = collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if schema.domain == "" and not LEFT_OUT.search(schema.name):
            ops[schema.name].append(schema)
    return ops


def section(page: str, number: int) -> list[tuple[str, str, str]]:
    """The name, the opsets and the attributes of each op under one of the page's headings."""
    return re.findall(r"^\| (\w+) \| ([\d, ]+) \| (.*?) ?\|$", page.split("## ")[number], re.MULTILINE)


def contrib_differences(page: str) -> Iterator[str]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    known = {(it.domain, it.name, str(it.since_version)): set(it.attributes) for it in get_all_operator_schema()}
    for domain, number in [("com.microsoft", 3), ("", 4)]:
        for name, opset, attributes in section(page, number):
            if (domain, name, opset) not in known:
                yield f"{name} is not an op of onnxruntime's"
            elif odd := known[domain, name, opset] ^ set(re.findall(r"\w+", attributes)):
                yield f"onnxruntime's {name} differs in the attributes {sorted(odd)}"


def differences(page: str) -> Iterator[str]:
    yield from contrib_differences(page)
    rows = section(page, 1)
    for name in versions().keys() ^ {name for name, *_ in rows}:
        yield f"{name} is {'missing' if name in versions() else 'not an op'}"
    for name, opsets, attributes in rows:
        schemas, starts = versions().get(name, []), [int(opset) for opset in opsets.split(", ")]
        known = [schema.since_version for schema in schemas]
        if starts[:1] != known[:1] or not set(starts) <= set(known):
            yield f"{name} changes in the opsets {known}, but ours in {starts}"
        defined = {attribute for schema in schemas for attribute in schema.attributes} - UNLISTED
        if odd := defined ^ set(re.findall(r"\w+", attributes)):
            yield f"{name} differs in the attributes {sorted(odd)}"


if __name__ == "__main__":
    faults = list(differences(subprocess.check_output([sys.argv[1], "ops"], text=True)))
    print("\n".join(faults) or f"all {len(versions())} ops agree, up to opset {onnx.defs.onnx_opset_version()}")
    sys.exit(bool(faults))
