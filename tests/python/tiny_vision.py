"""Small random models that take images, and what transformers computes for them from Pillow's pixels."""

import base64
import io
import json
import struct
import zlib
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_gemma import CONFIGS as GEMMA
from tiny_models import COMMON, END, TOKENS, json_copy, randomize, write_tokenizer
from tiny_qwen3_5 import CONFIGS as QWEN
from tokenizers import Tokenizer, pre_tokenizers

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# Heads of 24, which like SigLIP's of 72 are no multiple of 16.
ENCODER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = ENCODER | {"image_size": 32, "patch_size": 4}
SIDE = SQUARE["image_size"]
QWEN_TOWER = {"hidden_size": 48, "intermediate_size": 80, "depth": 3, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"num_position_embeddings": 25, "out_hidden_size": 128}
QWEN_PIXELS = HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 2048}}
GEMMA4_PIXELS = {"patch_size": 2, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
GEMMA4_TOWER = ENCODER | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 2, "position_embedding_size": 840}
FIRST = len(TOKENS)  # the id of a family's first marker


@dataclass
class Family:
    markers: list  # the rows' token comes first
    placeholder: str
    config: dict
    processor: str
    pixels: dict


def qwen(model_type, text, **tower):
    markers = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
    ids = {"image_token_id": FIRST, "vision_start_token_id": FIRST + 1, "vision_end_token_id": FIRST + 2}
    config = {"model_type": model_type, "text_config": text, "vision_config": QWEN_TOWER | tower} | ids
    return Family(markers, "<|vision_start|><|image_pad|><|vision_end|>", config, "Qwen2VL", QWEN_PIXELS)


def gemma4(model_type, text, tower):
    text = text | {"model_type": f"{model_type}_text", "pad_token_id": FIRST + 3}
    config = {"model_type": model_type, "text_config": text, "vision_config": tower, "image_token_id": FIRST}
    return Family(["<|image|>", "<|image>", "<image|>", "<pad>"], "<|image|>", config, "Gemma4", GEMMA4_PIXELS)


ROTARY = {"rope_type": "default", "rope_theta": 3000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
QWEN3 = {key: value for key, value in COMMON.items() if key != "rope_theta"}
QWEN3 |= {"head_dim": 32, "num_hidden_layers": 3, "rope_parameters": ROTARY}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
JOINT = GEMMA["gemma4_moe"] | {"enable_moe_block": False, "use_bidirectional_attention": "vision"}
FAMILIES = {
    "smolvlm": Family(
        ["<image>", "<fake_token_around_image>", "<global-img>"],
        "<image>",
        {"model_type": "idefics3", "text_config": COMMON | {"model_type": "llama", "pad_token_id": 0}}
        | {"vision_config": SQUARE, "scale_factor": 2, "image_token_id": FIRST, "pad_token_id": 0},
        "Idefics3",
        HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen3_5": qwen("qwen3_5", QWEN["qwen3_5"] | {"tie_word_embeddings": False}),
    "qwen3_vl": qwen("qwen3_vl", QWEN3, deepstack_visual_indexes=[1, 2]),
    "qwen3_vl_moe": qwen("qwen3_vl_moe", QWEN3 | EXPERTS, deepstack_visual_indexes=[1, 2]),
    "gemma3": Family(
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"model_type": "gemma3", "text_config": GEMMA["gemma3"], "vision_config": SQUARE | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 16, "image_token_index": FIRST},
        "Gemma3",
        HALVES | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
    ),
    "gemma4": gemma4("gemma4", JOINT, GEMMA4_TOWER | {"standardize": True}),
    "gemma4_small": gemma4("gemma4", GEMMA["gemma4"], GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4_unified": gemma4(
        "gemma4_unified", JOINT, {"patch_size": 2, "mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 280}
    ),
}


def template_with(placeholder):
    """As SmolVLM's, it finds no text in a string."""
    part = f"{{% if part.type == 'image' %}}{placeholder}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
    turn = f"<|start|>{{{{ m.role }}}}\n{{% for part in m.content %}}{part}{{% endfor %}}<|end|>"
    return f"{{% for m in messages %}}{turn}{{% endfor %}}<|start|>assistant\n\n"  # Jinja drops one


def noise(width, height, seed=0, mode="RGB"):
    random = np.random.default_rng(seed)
    return Image.frombytes(mode, (width, height), random.bytes(width * height * Image.getmodebands(mode)))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(width, height, depth, colour, rows, *extra, interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = [b"IHDR" + header, *extra, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return "data:image/png;base64," + in_base64(image)


def user(*parts):
    """A message as OpenAI has it, of texts and images."""
    image = lambda part: {"type": "image_url", "image_url": {"url": data_url(part)}}  # noqa: E731
    content = [{"type": "text", "text": part} if isinstance(part, str) else image(part) for part in parts]
    return {"role": "user", "content": content}


def randomize_all(model):
    randomize(model)
    for name, weight in model.state_dict().items():
        is_offset_norm = type(model.get_submodule(name.rpartition(".")[0])).__name__ in (
            "Gemma3RMSNorm",
            "Qwen3_5RMSNorm",
        )
        if is_offset_norm:
            weight.sub_(1)
        elif "patch_emb" in name and weight.dim() > 3:
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif "pos" in name and "embed" in name and weight.dim() > 1:
            weight.normal_(0, 0.5)
        elif "k_norm" in name and "gemma4" in model.config.model_type:
            weight.mul_(len(weight) ** -0.5)
        elif name.endswith(("std_scale", "layer_scalar", "put_max", "patch_ln1.weight", "patch_ln2.weight")):
            weight.uniform_(1, 1.5)
        elif name.endswith(("std_bias", "put_min")):
            weight.uniform_(-1.5, -1)


def write_embedder(folder, kind):
    torch.manual_seed(0)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(letter + "</w>" for letter in alphabet), "th", "the</w>", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[("t", "h"), ("th", "e</w>")])
    text = ENCODER | {
        "vocab_size": len(tokens),
        "max_position_embeddings": 24,
        "projection_size": 48,
    }
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | {"eos_token_id": len(tokens) - 1}, vision_config=SQUARE
    )
    model = transformers.AutoModel.from_config(config).eval()
    randomize_all(model)
    sizes = {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}}
    square = {"size": {"height": SIDE, "width": SIDE}}
    processor = (
        transformers.CLIPImageProcessorPil(**sizes)
        if kind == "clip"
        else transformers.SiglipImageProcessorPil(**square)
    )
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return model, tokenizer, processor


class Seer:
    """A model in a folder, and transformers' run of it."""

    def __init__(self, folder, name):
        self.path, self.family = folder, FAMILIES[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**json_copy(self.family.config))
        self.model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        randomize_all(self.model)
        self.model.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, "do_sample": False}))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.family.pixels))
        write_tokenizer(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.add_special_tokens(self.family.markers)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["chat_template"] = template_with(self.family.placeholder)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        self.processor = getattr(transformers, f"{self.family.processor}ImageProcessorPil")(**self.family.pixels)

    def see(self, images):
        """What the model's processor puts in place of each image, and the inputs for its tower."""
        kind = self.model.config.model_type
        if kind == "idefics3":
            inputs = self.processor(images, return_row_col_info=True, return_tensors="pt")
            whole = transformers.Idefics3Processor.__new__(transformers.Idefics3Processor)
            whole.image_token, whole.fake_image_token, whole.global_image_tag = self.family.markers
            whole.image_seq_len = 16
            texts = [whole.replace_image_token(inputs, i) for i in range(len(images))]
            return texts, {"pixel_values": inputs["pixel_values"]}
        inputs = dict(self.processor(images, return_tensors="pt"))
        rows, start, end = self.family.markers[:3]
        if kind == "gemma3":
            return [f"\n\n{start}{rows * 16}{end}\n\n"] * len(images), {"pixel_values": inputs["pixel_values"]}
        counts = inputs["image_grid_thw"].prod(1) // 4 if "qwen" in kind else inputs.pop("num_soft_tokens_per_image")
        if kind == "gemma4_unified":
            inputs = merged_patches(inputs)
        return [start + rows * int(count) + end for count in counts], inputs

    @torch.no_grad()
    def logits(self, parts, answer=()):
        """The prompt's length, and the logits from its end on."""
        texts, inputs = self.see([part for part in parts if not isinstance(part, str)])
        texts = iter(texts)
        content = "".join(part if isinstance(part, str) else next(texts) for part in parts)
        prompt = self.tokenizer.encode(f"<|start|>user\n{content}<|end|><|start|>assistant\n").ids
        ids = torch.tensor([[*prompt, *answer]])
        if (kind := self.model.config.model_type) != "idefics3":
            inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (ids == FIRST).int()
        if kind == "gemma4_unified":  # whose plain forward pass joins an image's rows in all layers, unlike generation
            shape = torch.zeros(1, ids.shape[1], 1)
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, shape, None, None, None, inputs["mm_token_type_ids"]
            )
        return len(prompt), self.model(input_ids=ids, **inputs).logits[0, len(prompt) - 1 :]


def merged_patches(inputs):
    """The unified model's own processor needs torchvision. It lays each 3 x 3 of Gemma 4's patches out as one."""
    pixels = torch.zeros(len(inputs["pixel_values"]), 70, 6 * 6 * 3)
    places = torch.full((len(pixels), 70, 2), -1)
    for i, (patches, grid) in enumerate(zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True)):
        width, height = ((grid.max(0).values + 1) // 3).tolist()
        squares = patches[: 9 * width * height].reshape(height, 3, width, 3, 2, 2, 3).permute(0, 2, 1, 4, 3, 5, 6)
        pixels[i, : width * height] = squares.reshape(width * height, -1)
        places[i, : width * height] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    return {"pixel_values": pixels, "image_position_ids": places}
