"""Attention, and rotary positions."""

from typing import Any

import numpy as np

from .draw import Call, Draw, Fed, Operand, call, calls


def key_mask(d: Draw, batch: int, queries: int, keys: int, attributes: dict[str, Any]) -> Operand:
    """A mask in any of its forms, or none. Where a large filter value hides all keys, rounding decides the result."""
    ends, shows_first = d.integers(1, keys + 1, batch), attributes["mask_filter_value"] != -3
    forms = [d.integers(0, 2, *rows, keys) | (np.arange(keys) < shows_first) for rows in ([batch], [batch, queries])]
    forms += [ends, np.concatenate([ends, d.integers(0, 9, 2 * batch + 2)])]
    if d.op != "MultiHeadAttention" and not (shows_first and attributes["unidirectional"]):
        forms.append(np.concatenate([ends, d.integers(0, ends, batch)]))
    return d.fed(d.pick(None, *forms))


def score_bias(d: Draw, batch: int, heads: int, queries: int, keys: int) -> Operand:
    return d.fed(d.pick(None, None, d.floats(d.pick(1, batch), d.pick(1, heads), queries, keys)))


def settings(d: Draw, heads: int) -> dict[str, Any]:
    filler = d.pick(None, -3.0, -3e38)
    return {"num_heads": heads, "unidirectional": d.flag(), "scale": d.maybe(0.3), "mask_filter_value": filler}


@calls("Attention QAttention")
def projected(d: Draw) -> Call:
    (batch, heads), length, depth, earlier = d.several(2, 1, 3), d.between(1, 6), d.pick(4, 8), d.pick(0, 0, 3)
    past, outputs = (Fed(d.floats(2, batch, heads, earlier, depth)), [0, 1]) if earlier else (None, [0])
    attributes = settings(d, heads)
    mask, width = key_mask(d, batch, length, earlier + length, attributes), heads * depth
    if d.op == "QAttention":
        dtype, each = d.byte_type(), d.pick([], [3 * width])
        operands = [d.codes(np.uint8, batch, length, 10), d.weights(dtype, 10, 3 * width), d.floats(3 * width)]
        scales, zeros = (
            [d.scales(around=0.005), d.scales(*each, around=0.005)],
            [d.codes(np.uint8), d.weights(dtype, *each)],
        )
        return call(*operands, *scales, mask, *map(d.maybe, zeros), past, outputs=outputs, **attributes)
    sizes = None if earlier else d.maybe([width, width, heads * 6])
    total = sum(sizes or [width] * 3)
    operands = [d.floats(batch, length, 10), d.floats(10, total, scale=0.3), d.floats(total)]
    bias = None if earlier else score_bias(d, batch, heads, length, length)
    return call(*operands, mask, past, bias, qkv_hidden_sizes=sizes, outputs=outputs, **attributes)


@calls("MultiHeadAttention")
def multi_head(d: Draw) -> Call:
    return d.pick(growing, growing, growing, in_place)(d)


def growing(d: Draw) -> Call:
    (batch, heads), (queries, keys), earlier = d.several(2, 1, 3), d.several(2, 1, 6), d.pick(0, 0, 3)
    is_cached, attributes = not earlier and d.pick(False, False, True), settings(d, heads)
    depths = [8, 8 if earlier or is_cached else d.pick(8, 6)]
    keys = queries if earlier or (attributes["unidirectional"] and queries > 1) else keys
    new = [d.floats(batch, heads, keys, it) if is_cached else d.floats(batch, keys, heads * it) for it in depths]
    return call(
        d.floats(batch, queries, heads * 8),
        *map(Fed, new),
        d.maybe(d.floats(heads * (8 + sum(depths)))),
        key_mask(d, batch, queries, earlier + keys, attributes),
        score_bias(d, batch, heads, queries, earlier + keys),
        *[Fed(d.floats(batch, heads, earlier, it)) if earlier else None for it in depths],
        outputs=[*d.some(3), 1, 2] if earlier or (d.flag() and not is_cached) else [0],
        **attributes,
    )


def in_place(d: Draw) -> Call:
    """A past with spare room, which a beam search may have filled."""
    heads, earlier, beams = d.between(1, 3), d.between(1, 4), d.maybe(Fed(d.integers(0, 2, 2, 2, 8)))
    length = 1 if beams else d.between(1, 3)
    q, k, v = (d.floats(4, length, heads * 8) for _ in range(3))
    past = [Fed(d.floats(4, heads, 8, 8) * (np.arange(8)[:, None] < earlier)) for _ in range(2)]
    mask = None if beams else d.maybe(Fed(d.integers(0, 2, 4, earlier + length) | (np.arange(earlier + length) == 0)))
    operands = [q, Fed(k), Fed(v), None, mask, None, *past, Fed(np.array([earlier], np.int32)), beams]
    return call(*operands, num_heads=heads, unidirectional=d.flag(), outputs=[0, 1, 2])


def caches(d: Draw, turned: int) -> list[np.ndarray]:
    angles = d.floats(16, turned // 2)
    return [np.cos(angles), np.sin(angles)]


@calls("RotaryEmbedding")
def rotary(d: Draw) -> Call:
    (batch, heads), length, turned = d.several(2, 1, 3), d.between(1, 5), d.pick(None, None, 4, 8)
    x = d.pick(d.floats(batch, length, heads * 8), d.floats(batch, heads, length, 8))
    positions = d.integers(0, 10, *d.pick([1], [batch, length]), dtype=np.int64)
    attributes = {"num_heads": heads if turned else d.maybe(heads), "rotary_embedding_dim": turned}
    return call(x, d.fed(positions), *caches(d, turned or 8), interleaved=d.flag(), outputs=None, **attributes)


@calls("GroupQueryAttention")
def grouped_query(d: Draw) -> Call:
    shared, group, depth = d.between(1, 2), d.between(1, 3), d.pick(16, 32)
    mode = d.pick("plain", "plain", "bidirectional", "chunked", "sliding", "quantised")
    # A first prompt, the next token of rows of different lengths, or a later chunk.
    batch, length, earlier = (2, 3, 4) if mode == "chunked" else d.pick((d.between(1, 3), 5, 0), (3, 1, 9), (1, 3, 7))
    total = earlier + length
    least = {"chunked": earlier, "sliding": length}.get(mode, 1)
    ends = np.append(d.integers(least, total + 1, batch - 1), np.int32(total))
    counts = ends - earlier if mode == "chunked" else np.minimum(ends, length)
    window = None if mode == "bidirectional" else d.pick(2, 4, *([] if mode == "sliding" else [None, -1]))
    room = window + d.pick(0, 0, 2) if mode == "sliding" and window else d.pick(earlier, earlier, total + 2)

    bits, scaling = (d.pick(4, 8), d.pick("PER_TENSOR", "PER_CHANNEL")) if mode == "quantised" else (None, None)
    each = [1] if scaling == "PER_TENSOR" else [1, shared, 1, depth]
    past = [d.floats(batch, shared, room, depth) for _ in range(2)]
    if bits:
        past = [d.codes(np.int8 if bits == 8 else np.uint8, batch, shared, room, depth * bits // 8) for _ in range(2)]
    if mode not in ("chunked", "sliding"):
        past = [it * (np.arange(room)[:, None] < (ends - length).reshape(-1, 1, 1, 1)) for it in past]

    parts = [d.floats(batch, length, count * depth) for count in (shared * group, shared, shared)]
    turned = d.pick(None, 16, depth)
    shown = d.pick(None, 1, 2) if mode == "plain" and room == earlier and counts.min() == length else None
    node = call(
        *d.pick([np.concatenate(parts, 2), None, None], [parts[0], *map(Fed, parts[1:])]),
        *(map(Fed, past) if room or bits or d.flag() else [None, None]),
        Fed(ends - 1),
        d.fed(np.array(total, np.int32)),
        *(caches(d, turned) if turned else [None, None]),
        d.maybe(Fed(d.integers(0, 10, batch, length, dtype=np.int64))) if turned else None,
        score_bias(d, batch, shared * group, length, total),
        d.pick(None, None, d.floats(shared * group)),
        *[d.scales(*each, around=4 / 2**bits) if bits else None for _ in range(2)],
        *([None, None, Fed(counts)] if mode == "chunked" else []),
        num_heads=shared * group,
        kv_num_heads=shared,
        causal=0 if mode == "bidirectional" else None,
        local_window_size=window,
        sliding_window_cache=int(mode == "sliding"),
        kv_cache_bit_width=bits,
        k_quant_type=scaling,
        v_quant_type=scaling,
        scale=d.maybe(0.3),
        softcap=d.pick(None, 0.0, 1.5),
        smooth_softmax=d.pick(None, 0, 0, 1),
        do_rotary=int(bool(turned)),
        rotary_interleaved=d.flag(),
        qk_output=shown,
        outputs=[0, 1, 2, 3] if shown else [0, 1, 2],
    )
    if window not in (None, -1) or mode == "chunked":
        node.specified[0] = np.arange(length)[:, None] < counts.reshape(-1, 1, 1)
    if mode in ("chunked", "sliding"):
        at_once = room - window + 1 if mode == "sliding" and window else 0
        held = ends - at_once * np.ceil(np.maximum(ends - room, 0) / max(at_once, 1))
        places = np.arange(room if at_once else max(room, total))[:, None]
        node.specified[1] = node.specified[2] = places < held.reshape(-1, 1, 1, 1)
    return node
