"""GGUF and safetensors files: every type of value and of tensor, shards, and the tests' bad files."""

import math
import struct
from collections.abc import Iterator, Mapping

import gguf

from .common import bundle, compact, literals

NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
# A block's weights and bytes. The package has yet to learn Q2_0 and F8_E4M3.
GGUF_TYPES = {int(kind): sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {42: (64, 18), 43: (64, 64)}


def sized(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def gguf_value(value: object) -> tuple[int, bytes]:
    """A tuple is a type and its bytes already."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return ARRAY, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return STRING, sized(value.encode())
    kind = 7 if isinstance(value, bool) else 6 if isinstance(value, float) else 5
    return kind, struct.pack("<" + NUMBERS[kind], value)


def gguf_file(keys: Mapping[str, object], tensors: Mapping[str, tuple[int, list[int]]] = {}) -> bytes:
    """A tensor is its type and its shape in blocks."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for name, value in keys.items():
        kind, data = gguf_value(value)
        header += sized(name.encode()) + struct.pack("<I", kind) + data
    offset = 0
    for name, (kind, shape) in tensors.items():
        block, size = GGUF_TYPES[kind]
        axes = [shape[-1] * block, *reversed(shape[:-1])]
        header += sized(name.encode()) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)
        offset += -(-math.prod(shape) * size // 32) * 32
    return header + bytes(-len(header) % 32 + offset if tensors else 0)


def gguf_seeds() -> Iterator[bytes]:
    from test_bad_files import BAD_GGUF, IMPOSTORS

    keys: dict[str, object] = {"general.alignment": 32, "a.text": "é", "a.texts": ["a", "bc"], "a.deep": [[1], ["x"]]}
    yield bundle({"open.gguf": gguf_file(keys, {"v": (0, [2]), "w": (1, [2, 2, 2])})})
    for kind, code in NUMBERS.items():
        one = (kind, struct.pack("<" + code, 1))
        yield bundle({"m.gguf": gguf_file({"a.one": one, "a.two": [one, one]})})
    for kind in GGUF_TYPES:
        yield bundle({"open.gguf": gguf_file({}, {"w": (kind, [1, 1])})})
    sums = {"w.in_sum2": (0, [2, 2]), "w.counts": (0, [2, 1])}
    yield bundle({"open.gguf": gguf_file({"imatrix.datasets": ["a"], "imatrix.chunk_count": 1}, sums)})
    yield bundle({"open.dat": struct.pack("<ii1sii2fii1s", 1, 1, b"w", 1, 2, 1, 1, 1, 1, b"a")})
    for stem in ("open", "m"):
        split = {"split.count": 2, "split.tensors.count": 2}
        shards = [gguf_file(split | {"split.no": i}, {f"w{i}": (0, [2])}) for i in range(2)]
        yield bundle({f"{stem}-0000{i + 1}-of-00002.gguf": shard for i, shard in enumerate(shards)})
    yield from (bundle({"open.gguf": data}) for _, data in [*BAD_GGUF, *IMPOSTORS.items()] if len(data) < 1000)


def safetensors_file(tensors: Mapping[str, tuple[str, list[int]]]) -> bytes:
    header: dict[str, object] = {}
    offset = 0
    for name, (kind, shape) in tensors.items():
        size = math.prod(shape) * int(kind.lstrip("BFIU").split("_")[0]) // 8
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    return sized(compact(header)) + bytes(offset + 16)


def packed_seeds() -> Iterator[bytes]:
    """One small layer in each layout of io/packed."""
    qweight = {"qzeros": ("I32", [1, 1]), "scales": ("F16", [1, 8])}
    fp4 = {"weight_scale": ("F8_E4M3", [8, 2])}
    layers: list[tuple[str, dict[str, tuple[str, list[int]]]]] = [
        ("gptq", {"qweight": ("I32", [4, 8]), "g_idx": ("I32", [32]), "bias": ("F16", [8]), **qweight}),
        ("awq", {"qweight": ("I32", [32, 1]), **qweight}),
        ("auto-round", {"qweight": ("I32", [4, 8]), **qweight}),
        ("fp8", {"weight": ("F8_E4M3", [2, 128]), "weight_scale_inv": ("F32", [1, 1])}),
        ("fp8", {"down_proj": ("F8_E4M3", [2, 1, 64]), "down_proj_scale_inv": ("F32", [2, 1, 1])}),
        (
            "gptq",
            {"g_idx": ("I32", [64]), "qweight": ("I32", [8, 8]), "qzeros": ("I32", [2, 1]), "scales": ("F16", [2, 8])},
        ),
        ("modelopt", {"weight": ("U8", [8, 16]), "weight_scale_2": ("F32", []), **fp4}),
        ("compressed-tensors", {"weight_packed": ("U8", [8, 16]), "weight_scale": ("U8", [8, 1])}),
        ("compressed-tensors", {"weight": ("I8", [8, 32]), "weight_scale": ("BF16", [8, 1])}),
    ]
    words = {"weight_shape": ("I64", [2]), "weight_packed": ("I32", [8, 4]), "weight_scale": ("F16", [8, 1])}
    layers.append(("compressed-tensors", words | {"weight_zero_point": ("I32", [1, 1])}))
    layers.append(("modelopt", {"weight": ("F8_E4M3", [2, 128]), "weight_scale": ("F32", [1, 1, 1, 1])}))
    stack = {"gate_up_proj_packed": ("U8", [2, 2, 8]), "gate_up_proj_scale": ("F8_E4M3", [2, 2, 1])}
    layers.append(("compressed-tensors", stack | {"gate_up_proj_global_scale": ("F32", [2])}))
    layers.append(
        ("compressed-tensors", {"down_proj_packed": ("I32", [2, 2, 4]), "down_proj_scale": ("F16", [2, 2, 1])})
    )
    weights = {"type": "int", "num_bits": 4, "group_size": 32, "block_structure": None, "actorder": "weight"}
    own_settings: dict[str, dict[str, object]] = {
        "auto-round": {"packing_format": "auto_round:auto_gptq", "extra_config": {"w": {"data_type": "int"}}},
        "compressed-tensors": {"config_groups": {"group_0": {"weights": weights, "input_activations": None}}},
    }
    for method, arrays in layers:
        data = bytearray(safetensors_file({f"w.{name}": array for name, array in arrays.items()}))
        if "weight_shape" in arrays:  # which is the first array
            struct.pack_into("<qq", data, 8 + int.from_bytes(data[:8], "little"), 8, 32)
        if next(iter(arrays)) == "g_idx":
            struct.pack_into("<64i", data, 8 + int.from_bytes(data[:8], "little"), *[1, 0] * 32)
        sizes = {"num_bits": 4, "group_size": 32, "weight_block_size": [128, 128]}
        config = {"quantization_config": {"quant_method": method, **sizes, **own_settings.get(method, {})}}
        yield bundle({"model.safetensors": bytes(data), "config.json": config})


def safetensors_seeds() -> Iterator[bytes]:
    from test_bad_files import BAD_SAFETENSORS

    for kind in ("F32", "F16", "BF16", "I64", "U8"):
        yield bundle({"open.safetensors": safetensors_file({"w": (kind, [2, 1, 2])})})
    schemes = [("affine", bits, 32, kind) for bits, kind in ((2, "F32"), (3, "F16"), (4, "BF16"), (6, "F16"))]
    for mode, bits, group, kind in [*schemes, ("mxfp4", 4, 32, "U8"), ("nvfp4", 4, 16, "U8"), ("mxfp8", 8, 32, "U8")]:
        arrays = {"w.weight": ("U32", [2, bits * group // 32]), "w.scales": (kind, [2, 1])}
        arrays |= {"w.biases": (kind, [2, 1])} if mode == "affine" else {}
        scheme = {"mode": mode, "bits": bits, "group_size": group}
        for config in ({"quantization": scheme}, {"text_config": {"quantization_config": {"model.w": scheme}}}, {}):
            yield bundle({"model.safetensors": safetensors_file(arrays), "config.json": config})
    for stem in ("open", "model"):
        shards = {f"{stem}-0000{i}-of-00002.safetensors": safetensors_file({f"w{i}": ("F16", [1])}) for i in (1, 2)}
        index = {"weight_map": dict(zip(("w1", "w2"), shards, strict=True))}
        awq = {"quantization_config": {"quant_method": "awq"}}
        yield bundle({**shards, "model.safetensors.index.json": index, "config.json": awq})
    yield from packed_seeds()
    yield from (bundle({"open.safetensors": data}) for _, data in BAD_SAFETENSORS if len(data) < 1000)


def safetensors_words() -> list[str]:
    return [
        *literals("io/safetensors.cpp", "io/mlx.cpp", "io/packed/scheme.cpp", "io/packed/describe.cpp"),
        "w.weight",
        "w.scales",
        "w.biases",
        "../x",
        "I64",
        "F8_E4M3",
    ]
