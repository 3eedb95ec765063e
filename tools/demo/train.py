"""The training loop."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import torch
from transformers import PreTrainedTokenizerFast, Qwen4ExpForCausalLM, Qwen4ExpVisionModel

from tools.demo.batches import Batch, Example, collate, encode, group_by_length
from tools.demo.conversations import training_conversation
from tools.demo.losses import WEIGHTS, draft_losses, losses
from tools.demo.mtp import Mtp

WARM_UP = 50
REPORT_EVERY = 100
GENTLE = 0.35  # of the usual rates, for a model that has learnt already


def _optimisers(model: torch.nn.Module, pace: float) -> list[torch.optim.Optimizer]:
    """Muon for the projections, which it trains in far fewer steps, and AdamW for the rest."""
    matrices, tables, others = [], [], []
    for name, parameter in model.named_parameters():
        if "embed_tokens" in name or "ngram_embedding" in name:
            tables.append(parameter)
        elif parameter.ndim == 2 and min(parameter.shape) >= 64:
            matrices.append(parameter)
        else:
            others.append(parameter)
    groups = [{"params": tables, "lr": 1e-2 * pace}, {"params": others, "lr": 4e-3 * pace}]
    return [
        torch.optim.Muon(matrices, lr=4e-3 * pace, weight_decay=0.03, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
    ]


def _groups(
    rng: Random, tokenizer: PreTrainedTokenizerFast, steps: int, tokens: int, sighted: bool
) -> Iterator[list[Example]]:
    """One group of examples for each step. The longest filler grows as the first training goes on."""
    made = 0
    while made < steps:
        longest_filler = 2 + int(40 * (1 if sighted else made / steps) ** 2)
        pool = [encode(training_conversation(rng, longest_filler, sighted), tokenizer) for _ in range(tokens // 8)]
        groups = list(group_by_length(pool, tokens))
        rng.shuffle(groups)
        yield from groups[: steps - made]
        made += len(groups)


def train(model: Qwen4ExpForCausalLM, tokenizer: PreTrainedTokenizerFast, rng: Random, steps: int, tokens: int) -> None:
    model.set_attn_implementation("eager")  # the only one that returns its weights
    _fit(model, partial(losses, model, None), tokenizer, _groups(rng, tokenizer, steps, tokens, False), steps)


def train_sight(
    model: Qwen4ExpForCausalLM,
    tower: Qwen4ExpVisionModel,
    tokenizer: PreTrainedTokenizerFast,
    rng: Random,
    steps: int,
    tokens: int,
) -> None:
    """The model goes on with its other lessons, so that it keeps them."""
    model.set_attn_implementation("eager")
    both, groups = torch.nn.ModuleList([model, tower]), _groups(rng, tokenizer, steps, tokens, True)
    _fit(both, partial(losses, model, tower), tokenizer, groups, steps, GENTLE)


def train_mtp(
    model: Qwen4ExpForCausalLM,
    tower: Qwen4ExpVisionModel,
    tokenizer: PreTrainedTokenizerFast,
    rng: Random,
    steps: int,
    tokens: int,
) -> Mtp:
    """The layer starts as a copy of the model's last."""
    mtp = Mtp(model.config).to(model.device)
    mtp.layers[0].load_state_dict(model.model.layers[-1].state_dict())
    mtp.hyper_connection_mixer.load_state_dict(model.model.hyper_connection_mixer.state_dict())
    model.requires_grad_(False)
    _fit(mtp, partial(draft_losses, model, tower, mtp), tokenizer, _groups(rng, tokenizer, steps, tokens, True), steps)
    return mtp


def _fit(
    model: torch.nn.Module,
    objective: Callable[[Batch], dict[str, torch.Tensor]],
    tokenizer: PreTrainedTokenizerFast,
    groups: Iterator[list[Example]],
    steps: int,
    pace: float = 1.0,
) -> None:
    device = next(model.parameters()).device
    optimisers = _optimisers(model.train(), pace)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / WARM_UP, 1, 1.5 * (1 - step / steps))
        )
        for optimiser in optimisers
    ]
    started, totals = time.monotonic(), Counter[str]()
    for step, group in enumerate(groups, start=1):
        parts = objective(collate(group, tokenizer.pad_token_id, device))
        sum(WEIGHTS[name] * part for name, part in parts.items()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        model.zero_grad()
        totals.update({name: part.detach() for name, part in parts.items()})
        if step % REPORT_EVERY == 0:
            means = "  ".join(f"{name} {total / REPORT_EVERY:.4f}" for name, total in totals.items())
            print(f"step {step}/{steps}  {time.monotonic() - started:.0f} s  {means}", flush=True)
            totals.clear()
    model.eval()
