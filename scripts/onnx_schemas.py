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

# The ops on strings, maps and encoded images.
LEFT_OUT = re.compile("String|Regex|CastMap|DictVectorizer|ImageDecoder")
ON_CONTAINERS = re.compile("(?<!Reverse)Sequence|Optional")
# The attributes that hold strings or a type, and the hint that any of the first ops could have.
UNLISTED = {"value_string", "value_strings", "pool_strings", "type", "consumed_inputs"}


def schemas_in(domain: str) -> dict[str, list[onnx.defs.OpSchema]]:
    """The schemas of each op that isn't left out, oldest first."""
    ops = collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if schema.domain == domain and not LEFT_OUT.search(schema.name):
            ops[schema.name].append(schema)
    return ops


@functools.cache
def versions() -> dict[str, list[onnx.defs.OpSchema]]:
    """Those of the default domain's ops on tensors."""
    return {name: schemas for name, schemas in schemas_in("").items() if not ON_CONTAINERS.search(name)}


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
    yield from standard_differences(section(page, 1), schemas_in(""))
    yield from standard_differences(section(page, 5), schemas_in("ai.onnx.ml"))


def standard_differences(rows: list[tuple[str, str, str]], ops: dict[str, list[onnx.defs.OpSchema]]) -> Iterator[str]:
    for name in ops.keys() ^ {name for name, *_ in rows}:
        yield f"{name} is {'missing' if name in ops else 'not an op'}"
    for name, opsets, attributes in rows:
        schemas, starts = ops.get(name, []), [int(opset) for opset in opsets.split(", ")]
        known = [schema.since_version for schema in schemas]
        if starts[:1] != known[:1] or not set(starts) <= set(known):
            yield f"{name} changes in the opsets {known}, but ours in {starts}"
        defined = {attribute for schema in schemas for attribute in schema.attributes} - UNLISTED
        if odd := defined ^ set(re.findall(r"\w+", attributes)):
            yield f"{name} differs in the attributes {sorted(odd)}"


if __name__ == "__main__":
    faults = list(differences(subprocess.check_output([sys.argv[1], "ops"], text=True)))
    print("\n".join(faults) or f"all ops agree, up to opset {onnx.defs.onnx_opset_version()}")
    sys.exit(bool(faults))
