"""An oracle for models that choose: experts, groups of them, or blocks of keys."""

import torch
from tiny_models import Oracle

NEAR = 0.02  # of the deviation of the scores


class Choices(torch.overrides.TorchFunctionMode):
    """The tokens for which some `topk` nearly chose otherwise."""

    def __init__(self, tokens):
        super().__init__()
        self.close = torch.zeros(tokens, dtype=torch.bool)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            scores, count = args[0], result[0].shape[-1]
            if scores.shape[:-1].numel() == len(self.close) and count < scores.shape[-1]:
                ranked = scores.reshape(len(self.close), -1).sort(descending=True).values
                self.close |= ranked[:, count - 1] - ranked[:, count] < NEAR * scores[scores.isfinite()].std()
        return result


class TieOracle(Oracle):
    @torch.no_grad()
    def near_ties(self, ids):
        with Choices(len(ids)) as choices:
            self.model(torch.tensor([ids]))
        return choices.close.nonzero().flatten().tolist()
