"""Compare the ops that the popart command lists with the schemas of the onnx package.

python scripts/onnx_schemas.py target/debug/popart
"""

import collections
import functools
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


def differences(table: str) -> Iterator[str]:
    rows = re.findall(r"^\| (\w+) \| ([\d, ]+) \| (.*?) ?\|$", table.split("## ")[1], re.MULTILINE)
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
