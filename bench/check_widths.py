"""Compare the logits of each family with transformers', at its published widths and over a long text.

    check_widths.py build/bitmill [MODEL...]

A model of published_widths.py gets random weights, is saved in bf16, and runs in float32 under transformers. The
program reads the same tokens as a prompt and one by one. The error is the relative L2 distance, over the rows at which
no router of the oracle nearly ties: rounding may settle such a tie either way. Exits with 1 if an error passes 1e-2.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from published_widths import CONFIGS

LIMIT = 1e-2
VOCAB = 4096
CUTS = {"vocab_size": VOCAB, "pad_token_id": None, "bos_token_id": None, "eos_token_id": 1}
NEAR_TIE = 0.005  # of the deviation of a token's scores
MOST_EXPERTS = 32  # that a router chooses
LEAST_CLEAR_SHARE = 0.25


class TieFinder(torch.overrides.TorchFunctionMode):
    """Marks each token for which some `topk` nearly chose otherwise."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tied = np.zeros(tokens, bool)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            scores, count = args[0], result[0].shape[-1]
            if count <= MOST_EXPERTS and count < scores.shape[-1] and scores.shape[:-1].numel() == len(self.tied):
                scores = scores.reshape(len(self.tied), -1).sort(descending=True).values
                deviation = scores[:, scores.isfinite().all(dim=0)].std(dim=1)
                self.tied |= (scores[:, count - 1] - scores[:, count] < NEAR_TIE * deviation).cpu().numpy()
        return result


def randomize(model: Any) -> None:
    """Every matrix has unit gain, and every vector varies about its initial value, so that each one matters."""
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        if "embed" in name and "norm" not in name:
            weight.normal_()
        elif weight.dim() > 1 and not name.endswith("bias"):
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.03 if "correction" in name else 0.1)


def write_and_run_oracle(name: str, folder: Path, ids: np.ndarray, device: str) -> tuple[np.ndarray, np.ndarray]:
    """The logits, and which rows are clear of ties."""
    torch.manual_seed(0)
    settings = CONFIGS[name]
    loader: Any = transformers.AutoModelForCausalLM
    if "text_config" in settings:  # its head exists only in the multimodal model
        settings = settings | {"text_config": CUTS | settings["text_config"]}
        loader = transformers.AutoModelForImageTextToText
    merged: dict[str, Any] = CUTS | settings
    config = transformers.AutoConfig.for_model(**merged)
    with torch.device(device), torch.no_grad():
        model: Any = loader.from_config(config, dtype=torch.bfloat16)
        randomize(model)
        model.save_pretrained(folder)
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        with TieFinder(len(ids)) as finder:
            logits = model.float().eval()(torch.tensor(ids)[None], use_cache=False).logits[0]
    return logits.cpu().numpy(), ~finder.tied


def check(name: str, args: argparse.Namespace, folder: Path) -> bool:
    ids = np.random.default_rng(0).integers(VOCAB, size=args.tokens)
    expected, clear = write_and_run_oracle(name, folder, ids, "cuda" if torch.cuda.is_available() else "cpu")
    torch.cuda.empty_cache()
    runs: dict[tuple[str, str], tuple[Path, subprocess.Popen[bytes]]] = {}
    for device in args.device or ["cuda"]:
        for way, chunk in (("prompt", 0), ("one by one", 1)):
            output = folder / f"{len(runs)}.npy"
            command = [args.program, "logits", folder, "--ids", ",".join(map(str, ids)), "-o", output]
            runs[device, way] = (output, subprocess.Popen([*command, "--device", device, "--chunk", str(chunk)]))
    passed = bool(clear.mean() >= LEAST_CLEAR_SHARE)
    for (device, way), (output, process) in runs.items():
        error = np.nan
        if process.wait() == 0:
            error = float(np.linalg.norm((np.load(output) - expected)[clear]) / np.linalg.norm(expected[clear]))
        passed &= bool(error < LIMIT)
        print(f"{name:24} {device:10} {way:10} {error:.1e} over {clear.sum()} of {len(ids)} rows", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(CONFIGS)}")
    parser.add_argument("--device", action="append", help="the program's, once or more (default: cuda)")
    parser.add_argument("--tokens", type=int, default=4000)
    args = parser.parse_args()
    if unknown := set(args.models) - CONFIGS.keys():
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    failed = []
    for name in args.models or CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            if not check(name, args, Path(folder)):
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
