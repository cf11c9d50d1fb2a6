"""Opens profile pages in headless Chromium, and uses them with the mouse, the keyboard and touch.

There are pages for inference, training and a pipeline on the IPU model, and for the CPU's measurements.

Usage: check_profile_page.py POPART
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from browser import SHIFT, Browser, Point
from onnx import TensorProto, helper, numpy_helper

AWKWARD = "</script><img src=x onerror=\"document.title='run'\"><!-- & \u2028"
HEADS = 4
WIDTHS = 360, 768, 1024, 1440
# The page for the largest model here has tens of thousands of steps.
MAX_BYTES_PER_STEP, MAX_OTHER_BYTES = 70, 300_000
# The room for the labels on the left of a chart.
LEFT = 66


def encoder(layers: int, width: int, ipus: int = 1) -> onnx.ModelProto:
    """BERT's layers, named as PyTorch does, in f32. An input and a node have awkward names."""
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []
    random, layer = np.random.default_rng(0), 0

    def weight(*shape: int) -> str:
        values = random.normal(0, 0.02, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"encoder.layer.{layer}.weight{len(weights)}"))
        return weights[-1].name

    def op(kind: str, *operands: str, name: str = "", **attributes: Any) -> str:
        attributes |= {"__ipu_number": layer * ipus // layers} if ipus > 1 else {}
        name = name or f"/encoder/layer.{layer}/block/{kind}_{len(nodes)}"
        nodes.append(helper.make_node(kind, operands, [f"t{len(nodes)}"], name, **attributes))
        return nodes[-1].output[0]

    def dense(x: str, rows: int, columns: int) -> str:
        return op("Add", op("MatMul", x, weight(rows, columns)), weight(columns))

    def reshape(x: str, *shape: int) -> str:
        return op("Reshape", x, op("Constant", value_ints=shape))

    def heads(x: str, *order: int) -> str:
        return op("Transpose", reshape(dense(x, width, width), -1, HEADS, width // HEADS), perm=order)

    def residual(x: str, y: str) -> str:
        return op("LayerNormalization", op("Add", x, y), weight(width), weight(width))

    x = "tokens"
    for layer in range(layers):  # noqa: B007
        scores = op("Softmax", op("MatMul", heads(x, 1, 0, 2), heads(x, 1, 2, 0)))
        mixed = op("Transpose", op("MatMul", scores, heads(x, 1, 0, 2)), perm=(1, 0, 2))
        x = residual(x, dense(reshape(mixed, -1, width), width, width))
        x = residual(x, dense(op("Gelu", dense(x, width, 4 * width)), 4 * width, width))
    x = op("MatMul", x, AWKWARD, name=AWKWARD + "/MatMul")
    shapes: dict[str, list[int | str]] = {"tokens": [32, width], AWKWARD: [width, "words"], x: [32, "words"]}
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, it) for name, it in shapes.items())
    graph = helper.make_graph(nodes, "encoder", inputs, [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


class Page:
    """The page that the command wrote for some flags, open in the browser, and the profile as its JSON has it."""

    def __init__(self, browser: Browser, model: Path, flags: str) -> None:
        self.browser, self.model, self.path = browser, model, model.with_suffix(".html")
        command = [sys.argv[1], "profile", str(model), "--json", "--html", str(self.path), *flags.split()]
        self.outcome = subprocess.run(command, capture_output=True, check=False, encoding="utf-8")
        assert self.outcome.stdout, self.outcome.stderr
        self.profile = json.loads(self.outcome.stdout)
        self.is_measured = "measured" in self.profile
        self.open()
        size, steps, time = self.path.stat().st_size, len(self.profile["steps"]), browser.evaluate("performance.now()")
        print(f"{model.name} {flags}: {steps:,} steps in {size:,} bytes, opened in {time:.0f} ms", flush=True)
        assert size < MAX_BYTES_PER_STEP * steps + MAX_OTHER_BYTES, "a page that large would be slow to open"

    def open(self, width: int = 1440) -> None:
        self.browser.open(self.path, width)

    def get(self, selector: str, field: str = "textContent") -> Any:
        return self.browser.evaluate(f"document.querySelector({json.dumps(selector)})?.{field}")

    def column(self, title: str, table: str = "ops", rows: str = ":not(.rest)", field: str = "textContent") -> Any:
        at = self.browser.evaluate(f"[...document.querySelectorAll('#{table} th')].map((th) => th.textContent)").index(
            title
        )
        cells = json.dumps(f"#{table} tbody tr{rows} td:nth-child({at + 1})")
        return self.browser.evaluate(f"[...document.querySelectorAll({cells})].map((cell) => cell.{field})")

    def box(self, selector: str) -> Any:
        self.get(selector, "scrollIntoView({ block: 'center', inline: 'center' })")
        return self.get(selector, "getBoundingClientRect().toJSON()")

    def middle(self, selector: str) -> Point:
        box = self.box(selector)
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def place(self, chart: str, part: float, down: float | None = None) -> Point:
        """The point that is some part of the way along a chart's axis."""
        box = self.box(f"#{chart}")
        return box["x"] + LEFT + part * (box["width"] - LEFT), box["y"] + (box["height"] / 2 if down is None else down)

    def view(self, chart: str) -> tuple[float, float]:
        return float(self.get(f"#{chart}", "dataset.from")), float(self.get(f"#{chart}", "dataset.to"))

    def span(self, chart: str) -> float:
        start, end = self.view(chart)
        return end - start

    def picture(self, chart: str) -> str:
        return self.get(f"#{chart}", "toDataURL()")

    def selected_step(self, chart: str = "timeline") -> Any:
        found = re.match(r"step (\d+):", self.get(f"#{chart}-status"))
        assert found, self.get(f"#{chart}-status")
        return self.profile["steps"][int(found[1])]

    def filter(self, text: str) -> None:
        self.browser.click(self.middle("#filter"), clicks=3)
        self.browser.send("Input.insertText", text=text)

    def time(self, item: Any) -> int:
        return item.get("nanoseconds", 0) if self.is_measured else item["cycles"]["total"]

    def charts(self) -> list[str]:
        return ["liveness", "arena" if self.is_measured else "tiles", "timeline"]


def percentages(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def check_heading(page: Page) -> None:
    """It names the model and the shapes, and names stay text."""
    assert page.model.name in page.get("h1") and page.model.name in page.browser.evaluate("document.title")
    assert re.match(r"tokens: f(16|32)\[32, \d+\], ", page.get("#inputs")) and AWKWARD in page.get("#inputs")
    assert page.get("img", "src") is None


def check_layout(page: Page) -> None:
    for width in WIDTHS:
        page.browser.resize(width)
        assert page.get("html", "scrollWidth") <= width, width
        for table in "ops", "alive":
            widths, texts = page.column("Source", table, field="clientWidth"), page.column("Source", table)
            assert min(widths) >= 6 * min(max(map(len, texts)), 20 if width < 600 else 36), (width, table, widths)
            assert not any(page.column("Source", table, field="scrollWidth > cell.clientWidth")), (width, table)
        for chart in page.charts():
            assert page.get(f"#{chart}", "width") == page.get(f"#{chart}", "clientWidth") > 250
            pixels = page.get(f"#{chart}", "getContext('2d').getImageData(66, 0, 200, 200).data.filter(Boolean).length")
            assert pixels > 2000, (width, chart, pixels)
    # A timeline of no width, whether the page opens so or comes to it.
    page.open(width=40)
    page.browser.resize(1440)
    whole = page.picture("timeline")
    for style in "width: 66px", "display: none", "":
        page.get("main", f"setAttribute('style', '{style}')")
        page.browser.settle()
        page.get("#ops tbody tr", "click()")
        page.get("#ops tbody tr", "click()")
    page.browser.click(page.place("timeline", 0.5), clicks=2)
    assert page.picture("timeline") == whole


def check_shares(page: Page) -> None:
    """Each list of shares adds up, and all are of the run's whole time."""
    profile = page.profile
    if page.is_measured:
        whole = profile["measured"]["nanoseconds"]
    else:
        cycles = dict(profile["cycles"])
        total = cycles.pop("total")
        exact = sorted((100 * part / total for part in cycles.values() if part), reverse=True)
        assert np.allclose(percentages(page.get("#figures div:last-child")), exact, rtol=0, atol=0.051)
        assert f"{total:,} cycles" in page.get("#figures") and f"{total:,} cycles" in page.get("#base")
        whole = total * profile["machine"]["ipus"]
    times = [page.time(op) for op in profile["ops"]]
    for step in profile["steps"]:
        times[step["op"]] -= step["runs"] * page.time(step) if step.get("on_io_tiles") else 0
    times.sort(reverse=True)
    shown = percentages(" ".join(page.column("Share")))
    rest = [sum(times[len(shown) :])] if len(shown) < len(times) else []
    idle = [whole - sum(times)] if sum(times) < whole else []
    exact = [100 * time / whole for time in times[: len(shown)] + rest + idle]
    assert np.allclose(percentages(" ".join(page.column("Share", rows=""))), exact, rtol=0, atol=0.051)
    assert page.is_measured or page.column("Cycles") == [f"{time:,}" for time in times[: len(shown)]]
    for table in "by-op", "by-source", "by-layer":
        shares = percentages(" ".join(page.column("Share", table, rows="")))
        assert abs(sum(shares) - 100) < 0.051 * len(shares), (table, shares)


def check_layers(page: Page, layers: int) -> None:
    """Each layer has its own cost, although they share their code, and the filter finds it."""
    names = page.column("Name", "by-layer")
    assert {f"encoder.layer.{index}" for index in range(layers)} <= set(names), names
    assert "call" not in page.column("Name", "by-op")
    if not page.is_measured:
        cycles = dict(zip(names, page.column("Cycles", "by-layer"), strict=True))
        first, last = (int(cycles[f"encoder.layer.{index}"].replace(",", "")) for index in (1, layers - 2))
        assert 0.5 < first / last < 2, cycles
    for index in 1, 3:
        own = [op for op in page.profile["ops"] if re.match(rf"encoder\.layer\.{index}\b", op.get("layer", ""))]
        page.filter(f"layer.{index}")
        assert own and sorted(page.column("Layer")) == sorted(op["layer"] for op in own)
        page.filter(f"  matmul   LAYER.{index} ")
        assert len(page.column("Op")) == sum(op["name"] == "MatMul" for op in own) >= 8
    page.filter("onerror")
    assert page.column("Source") and all(AWKWARD in source for source in page.column("Source"))
    page.filter("matmul (nothing")
    assert page.column("Op") == []
    page.browser.click(page.middle(f"#by-layer tbody tr:nth-child({names.index('encoder.layer.3') + 1})"))
    assert page.get("#filter", "value") == "encoder.layer.3" and len(page.column("Op")) == len(own)


def check_peaks(page: Page) -> None:
    """The fullest tile and the peak step are marked, and a pointer that is near finds them."""
    memory = page.profile["memory"]
    peaks = [("liveness", memory["peak_step"], len(page.profile["steps"]), "It is the peak")]
    if not page.is_measured:
        peaks.append(("tiles", memory["fullest_tile"], len(memory["tiles"]), f"{memory['max_tile_bytes']:,} bytes"))
    for width in 360, 1440:
        page.browser.resize(width)
        for chart, index, count, words in peaks:
            x, y = page.place(chart, (index + 0.5) / count)
            left = x - page.box(f"#{chart}")["x"]
            ink = page.get(f"#{chart}", f"getContext('2d').getImageData({left - 2}, 15, 4, 8).data.some(Boolean)")
            assert ink, (chart, "has no mark")
            for offset in (0, 3) if index < count / 2 else (0, -3):
                page.browser.mouse("mouseMoved", (x + offset, y))
                assert words in page.get("#tip") and not page.get("#tip", "hidden"), (chart, page.get("#tip"))
            page.get(f"#{chart}", "focus()")
            page.browser.press("Escape", "ArrowRight")
            assert words in page.get(f"#{chart}-status")
            page.browser.press("Escape")


def check_mouse(page: Page) -> None:
    browser = page.browser
    for chart in page.charts():
        whole, picture = page.span(chart), page.picture(chart)
        browser.drag(page.place(chart, 0.75), page.place(chart, 0.25))
        assert np.allclose(page.view(chart), (whole / 4, 3 * whole / 4), rtol=0.02) and page.picture(chart) != picture
        browser.click(page.place(chart, 0.5), clicks=2)
        assert page.view(chart) == (0, whole) and page.picture(chart) == picture
    browser.click(page.place("liveness", 0.5))
    assert page.selected_step("liveness")


def check_ops(page: Page) -> None:
    """Sorting starts at the top, and a click shows any op, however small it is and wherever the timeline was."""
    browser = page.browser
    page.get("#ops", "parentNode.scrollTo(0, 500)")
    assert page.get("#ops", "parentNode.scrollTop") == 500
    box = page.box("section:has(#ops) .scroll")
    browser.click((box["x"] + 15, box["y"] + 10))
    assert page.get("#ops", "parentNode.scrollTop") == 0 and page.column("Op") == sorted(page.column("Op"))
    for _ in "descending", "ascending":
        browser.click(page.middle("#ops th:nth-child(2)"))
    for row in 1, 40:
        browser.drag(page.place("timeline", 0.99), page.place("timeline", 0.999))
        browser.click(page.middle(f"#ops tbody tr:nth-child({row}) td"))
        step = page.selected_step()
        start, end = page.view("timeline")
        assert [page.profile["ops"][step["op"]]["source"]] == page.column("Source", rows="[aria-selected=true]")
        visible = min(step["start"] + page.time(step), end) - max(step["start"], start)
        assert visible >= (end - start - 8) / 400, (step, start, end)
        assert 0 <= page.get("#timeline", "getBoundingClientRect().top") < 900


def check_keyboard(page: Page) -> None:
    browser = page.browser
    stops = set()
    for _ in range(40):
        browser.press("Tab")
        stops.add(browser.evaluate("document.activeElement.id || document.activeElement.tagName"))
    assert {*page.charts(), "filter", "TR"} <= stops, stops
    for chart in page.charts():
        whole = page.span(chart)
        page.get(f"#{chart}", "focus()")
        browser.press("+", "+", "-")
        assert math.isclose(page.span(chart), whole / 2)
        browser.press("ArrowLeft", modifiers=SHIFT)
        assert math.isclose(page.view(chart)[0], whole / 8)
        browser.press("0")
        assert page.view(chart) == (0, whole)
    browser.press("ArrowRight")
    first = page.selected_step()
    browser.press("ArrowRight")
    assert page.selected_step()["start"] > first["start"]
    browser.press("Escape")
    page.get("#ops tbody tr", "focus()")
    browser.press("ArrowDown", "Enter")
    assert page.get("#ops tbody tr:nth-child(2)", "ariaSelected") == "true"
    assert page.profile["ops"][page.selected_step()["op"]]["source"] == page.column("Source")[1]
    page.get("#ops th button", "focus()")
    browser.press("Enter")
    assert page.get("#ops th", "ariaSort") == "ascending"


def check_touch(page: Page) -> None:
    browser = page.browser
    browser.send("Emulation.setTouchEmulationEnabled", enabled=True, maxTouchPoints=2)
    page.open(width=360)
    for chart in page.charts():
        whole, (x, y) = page.span(chart), page.place(chart, 0.5)
        browser.touch(*([(x - reach, y), (x + reach, y)] for reach in (25, 50, 75, 100)))
        assert math.isclose(page.span(chart), whole / 4, rel_tol=0.05), (chart, page.view(chart))
        start = page.view(chart)[0]
        browser.touch(*([(x + reach, y)] for reach in (0, 30, 60, 60, 60)))
        assert page.view(chart)[0] < start and math.isclose(page.span(chart), whole / 4, rel_tol=0.05)
        browser.touch([page.middle(f"section:has(#{chart}) button[title='Show all']")])
        assert page.view(chart) == (0, whole)
    browser.touch([page.place("liveness", 0.1, down=40)])
    assert page.selected_step("liveness")
    browser.touch([page.middle("#ops tbody tr:nth-child(3) td")])
    assert page.profile["ops"][page.selected_step()["op"]]["source"] == page.column("Source")[2]
    browser.send("Emulation.setTouchEmulationEnabled", enabled=False)


def check_any(page: Page, layers: int) -> None:
    """What holds for a page of any kind."""
    assert page.outcome.returncode == 0 and page.get("#error") is None, page.outcome.stderr
    check_heading(page)
    check_shares(page)
    check_layers(page, layers)
    for check in check_peaks, check_mouse, check_ops, check_keyboard, check_touch, check_layout:
        page.open()
        check(page)
    assert not page.browser.errors, page.browser.errors
    text = page.get("body", "innerText")
    if page.is_measured:
        assert "Measured on the CPU" in text and not re.search("tile|cycle|ipu|estimate", text, re.IGNORECASE)
    else:
        assert "Fits" in text and "estimates" in text and "measured" not in text.lower()


def check_training(page: Page) -> None:
    page.filter("backward matmul")
    assert set(page.column("Op")) == {"MatMul (backward)"} and "stand-in loss" in page.get("h1")
    assert "update" in page.column("Name", "by-op")


def check_stages(page: Page) -> None:
    run = next(run for run in page.profile["stages"] if run["ipu"] == 0 and run["micro_batch"] == 1)
    middle = (run["start"] + run["end"]) / 2 / page.profile["cycles"]["total"]
    page.browser.click(page.place("timeline", middle, down=30))
    assert page.get("#timeline-status").startswith(f"stage {run['stage']}, micro-batch 1 ")
    page.browser.press("ArrowDown", "ArrowDown")
    assert page.selected_step()["ipu"] == 0 and run["start"] <= page.selected_step()["start"] < run["end"]


def check_choices(page: Page) -> None:
    lines = page.get("#choices pre").split("\n")
    assert lines and "auto_fit" in page.get("#choices h2")
    for line, choice in zip(lines, page.profile["choices"], strict=True):
        assert line.startswith(choice["code"]) and choice["target"] in line, line
    page.browser.click(page.middle("#choices button"))
    assert page.browser.evaluate("getSelection().toString()").split("\n") == lines


def check_overfull(page: Page) -> None:
    assert page.outcome.returncode == 1 and page.get("#error pre") in page.outcome.stderr, page.get("#error pre")
    assert "Out of memory" in page.get("#figures") and AWKWARD in page.get("#alive")
    check_heading(page)
    check_peaks(page)
    assert not page.browser.errors, page.browser.errors


def check_all(browser: Browser, folder: Path) -> None:
    small, deep = folder / "small.onnx", folder / "deep.onnx"
    onnx.save(encoder(layers=6, width=128), small)
    onnx.save(encoder(layers=24, width=64, ipus=4), deep)

    check_any(Page(browser, small, "--dim words=600 --io-tiles 32"), layers=6)
    check_overfull(Page(browser, small, "--dim words=2000000"))
    for flags in "--train --f16", "--train --device cpu --runs 1":
        page = Page(browser, small, f"--dim words=600 {flags}")
        check_any(page, layers=6)
        check_training(page)
    page = Page(browser, deep, "--dim words=600 --train --pipeline 12 --recompute")
    check_stages(page)
    check_any(page, layers=24)
    check_training(page)
    check_choices(Page(browser, small, "--dim words=600 --pipeline --ipus 2"))


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        browser = Browser(Path(folder, "browser"))
        try:
            check_all(browser, Path(folder))
        finally:
            browser.close()


if __name__ == "__main__":
    main()
