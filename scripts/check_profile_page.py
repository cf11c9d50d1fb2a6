"""Opens the profile pages of a BERT-sized model in headless Chromium, and uses them: the IPU model's and the CPU's.

Usage: check_profile_page.py POPART
"""

import html
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

AWKWARD = "</script><img src=x onerror=\"document.title='run'\"><!-- & \u2028"
LAYERS, TOKENS, WIDTH, HEADS = 12, 128, 768, 12
MAX_BYTES = 1 << 20

BEFORE = "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));</script>"

AFTER = """<script>
const loaded = performance.now();
const find = (selector) => document.querySelector(selector);
const column = (title, id = "#ops") => {
  const index = [...find(`${id} thead tr`).cells].findIndex((cell) => cell.textContent === title);
  return [...find(`${id} tbody`).rows].map((row) => row.cells[index]?.textContent);
};
const pixels = (id) => find(id).getContext("2d").getImageData(0, 0, find(id).width, find(id).height).data;
const point = (id, type, part) => {
  const { left, top, width } = find(id).getBoundingClientRect();
  find(id).dispatchEvent(new PointerEvent(type, { clientX: left + part * width, clientY: top + 20, pointerId: 1 }));
  return find("#tip").textContent;
};
const seen = { errors, loaded, figures: find("#figures").textContent, text: document.body.innerText };
Object.assign(seen, { cycles: column("Cycles"), shares: column("Share"), layers: column("Layer") });
seen.groups = [...document.querySelectorAll("[id^=by-]")].map(({ id }) => column("Share", `#${id}`));
seen.overflows = document.documentElement.scrollWidth > innerWidth;
const charts = [...document.querySelectorAll("canvas")].map(({ id }) => `#${id}`);
seen.painted = charts.map((id) => pixels(id).filter(Boolean).length / pixels(id).length);
seen.tips = charts.map((id) => point(id, "pointermove", 0.5));

const whole = pixels("#timeline").join();
point("#timeline", "pointerdown", 0.90), point("#timeline", "pointermove", 0.95), point("#timeline", "pointerup", 0.95);
seen.zooms = pixels("#timeline").join() !== whole;
point("#timeline", "dblclick", 0.5);
seen.zoomsOut = pixels("#timeline").join() === whole;

find("#ops tbody tr").click();
seen.bringsOut = pixels("#timeline").join() !== whole;
seen.error = find("#error pre")?.textContent ?? null;

find("#ops th").click();
seen.names = column("Op");
find("#filter").value = "onerror";
find("#filter").dispatchEvent(new Event("input"));
Object.assign(seen, { filtered: column("Source"), alive: find("#alive").textContent, images: document.images.length });
document.body.replaceChildren(Object.assign(document.createElement("pre"), { textContent: JSON.stringify(seen) }));
</script>"""


def encoder() -> onnx.ModelProto:
    """BERT-base's layers. The weights are inputs, so the file is small, and a weight and a node have awkward names."""
    nodes: list[onnx.NodeProto] = []
    inputs: list[onnx.ValueInfoProto] = []

    def given(*shape: int | str, name: str = "") -> str:
        inputs.append(helper.make_tensor_value_info(name or f"w{len(inputs)}", TensorProto.FLOAT16, shape))
        return inputs[-1].name

    def op(kind: str, *operands: str, name: str = "", **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, operands, [f"t{len(nodes)}"], name or f"n{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def dense(x: str, rows: int, columns: int) -> str:
        return op("Add", op("MatMul", x, given(rows, columns)), given(columns))

    def reshape(x: str, *shape: int) -> str:
        return op("Reshape", x, op("Constant", value_ints=shape))

    def heads(x: str, *order: int) -> str:
        return op("Transpose", reshape(dense(x, WIDTH, WIDTH), TOKENS, HEADS, -1), perm=order)

    def residual(x: str, y: str) -> str:
        return op("LayerNormalization", op("Add", x, y), given(WIDTH), given(WIDTH))

    x = given(TOKENS, WIDTH)
    for _ in range(LAYERS):
        scores = op("Softmax", op("MatMul", heads(x, 1, 0, 2), heads(x, 1, 2, 0)))
        mixed = op("Transpose", op("MatMul", scores, heads(x, 1, 0, 2)), perm=(1, 0, 2))
        x = residual(x, dense(reshape(mixed, TOKENS, WIDTH), WIDTH, WIDTH))
        x = residual(x, dense(op("Gelu", dense(x, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))
    x = op("MatMul", x, given(WIDTH, "words", name=AWKWARD), name=AWKWARD + "/MatMul")
    outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT16, None)]
    graph = helper.make_graph(nodes, "encoder", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def use(page: Path) -> Any:
    """What the page shows when it is opened and used. No host name resolves, so it must need no other file."""
    text = page.read_text(encoding="utf-8").replace("<body>", "<body>" + BEFORE, 1)
    page.write_text(text.replace("</body>", AFTER + "</body>"), encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=1200,900"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent / 'browser'}", "--dump-dom"]
    dom = subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, check=True, timeout=120).stdout
    found = re.search(r"<pre>(.*)</pre>", dom.decode(), re.DOTALL)
    assert found, "the page's script failed"
    return json.loads(html.unescape(found[1]))


def check_any(seen: Any, profile: Any) -> None:
    """What holds for a page of either kind."""
    assert not seen["errors"] and seen["error"] is None and not seen["overflows"], seen["errors"]
    assert len(seen["painted"]) == 3 and min(seen["painted"]) > 0.05, seen["painted"]
    assert seen["zooms"] and seen["zoomsOut"] and seen["bringsOut"]
    assert seen["names"] == sorted(op["name"] for op in profile["ops"])
    assert len(seen["filtered"]) == 1 and AWKWARD in seen["filtered"][0], seen["filtered"]
    assert AWKWARD in seen["alive"] and seen["images"] == 0
    print(f"the page for {len(profile['steps'])} steps opened in {seen['loaded']:.0f} ms")


def check_estimated(command: list[str], page: Path) -> None:
    profile = json.loads(subprocess.check_output([*command, "--dim", "words=6000"]))
    assert page.stat().st_size < MAX_BYTES, "a page that large would be slow to open"
    seen = use(page)
    check_any(seen, profile)
    assert f"{profile['cycles']['total']:,} cycles" in seen["figures"] and "Fits" in seen["figures"], seen["figures"]
    assert "estimates" in seen["text"] and "measured" not in seen["text"].lower()
    assert [tip.split()[0] for tip in seen["tips"]] == ["tile", "step", "step"], seen["tips"]
    assert seen["cycles"] == [f"{cycles:,}" for cycles in sorted(op["cycles"]["total"] for op in profile["ops"])][::-1]

    refusal = subprocess.run([*command, "--dim", "words=600000"], capture_output=True, check=False)
    overfull = use(page)
    assert refusal.returncode == 1 and overfull["error"] in refusal.stderr.decode(), overfull["error"]
    assert json.loads(refusal.stdout)["memory"]["max_tile_bytes"] > profile["machine"]["tile_bytes"]
    assert "Out of memory" in overfull["figures"] and not overfull["errors"] and overfull["images"] == 0


def check_measured(command: list[str], page: Path) -> None:
    profile = json.loads(subprocess.check_output([*command, "--dim", "words=6000", "--device", "cpu", "--runs", "1"]))
    assert page.stat().st_size < MAX_BYTES, "a page that large would be slow to open"
    seen = use(page)
    check_any(seen, profile)
    assert "Measured on the CPU" in seen["text"], seen["text"]
    assert not re.search("tile|cycle|ipu|estimate", " ".join([seen["text"], *seen["tips"]]), re.IGNORECASE)
    assert [tip.split()[0] for tip in seen["tips"]] == ["step"] * 3, seen["tips"]
    assert sorted(seen["layers"]) == sorted(op.get("layer", "") for op in profile["ops"]) and any(seen["layers"])

    def shares(texts: list[str]) -> list[float]:
        return [float(text.removesuffix("%")) for text in texts]

    # Each is rounded to a tenth.
    times = sorted((op.get("nanoseconds", 0) for op in profile["ops"]), reverse=True)
    exact = [100 * time / profile["measured"]["nanoseconds"] for time in times]
    assert all(abs(shown - share) < 0.051 for shown, share in zip(shares(seen["shares"]), exact, strict=True))
    assert len(seen["groups"]) == 3 and all(abs(sum(shares(it)) - 100) < 0.051 * len(it) for it in seen["groups"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, page = Path(folder, "encoder.onnx"), Path(folder, "profile.html")
        onnx.save(encoder(), model)
        command = [sys.argv[1], "profile", str(model), "--json", "--html", str(page)]
        check_estimated(command, page)
        check_measured(command, page)


if __name__ == "__main__":
    main()
