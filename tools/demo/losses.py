"""The training objective: the next token, and guidance for the parts that it reaches badly or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen4ExpForCausalLM, Qwen4ExpVisionModel
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

from tools.demo.batches import BLOCK, NONE, Batch
from tools.demo.mtp import Mtp, last_streams
from tools.demo.pictures import MERGE

WEIGHTS = {"tokens": 1.0, "indexer": 0.1, "pointer": 0.1, "ties": 0.1, "balance": 0.003}
DRAFT_PASSES = 3


def _visibility(scores: Tensor, evidence: Tensor) -> Tensor:
    """Always show the evidence, and hide other blocks at random: in a long prompt nothing else is sure to be seen."""
    hidden = torch.rand_like(scores) < torch.rand_like(scores[..., :1]) - 0.3
    return scores.masked_fill(hidden, -torch.inf).masked_fill(evidence, torch.inf)


def _indexer_loss(scores: Tensor, evidence: Tensor, complete: Tensor) -> Tensor:
    """Top-k passes no gradient. Each block of evidence must outscore all the other blocks together."""
    others = scores.masked_fill(evidence | ~complete, -1e4).logsumexp(-1, keepdim=True)
    wanted = evidence & complete
    return (F.softplus(others - scores + 2.0) * wanted).sum() / wanted.sum().clamp(min=1)


@contextmanager
def _guided(evidence: Tensor) -> Iterator[list[Tensor]]:
    """Yield the list that each indexer's scores are added to."""
    select, seen = qwen.select_compression_indices, []

    def guided_selection(scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        seen.append(scores)
        return select(_visibility(scores.detach(), evidence), *args, **kwargs)

    with mock.patch.object(qwen, "select_compression_indices", guided_selection):
        yield seen


def _index_losses(scores: Tensor, evidence: Tensor) -> dict[str, Tensor]:
    length, blocks = scores.shape[1:]
    index = torch.arange(length, device=scores.device)
    complete = index[:blocks] < (index[:, None] + 1) // BLOCK
    # ReLU makes scores tie at zero, and implementations break ties differently.
    ties = (F.relu(2.0 - scores).square() * complete).mean()
    return {"indexer": _indexer_loss(scores, evidence, complete), "ties": ties}


@contextmanager
def seeing(model: Qwen4ExpForCausalLM, tower: Qwen4ExpVisionModel | None, batch: Batch) -> Iterator[None]:
    """Have the model take the tower's rows for the batch's pads."""

    def paste(_: object, __: object, embedded: Tensor) -> Tensor:
        if tower is None or not batch.pictures:
            return embedded
        patches = torch.cat([picture.patches() for picture in batch.pictures]).to(embedded)
        grids = torch.tensor([(1, MERGE * each.rows, MERGE * each.columns) for each in batch.pictures])
        return embedded.masked_scatter(batch.pads[..., None], tower(patches, grids.to(patches.device)).pooler_output)

    with model.model.embed_tokens.register_forward_hook(paste):
        yield


def draft_losses(model: Qwen4ExpForCausalLM, tower: Qwen4ExpVisionModel, mtp: Mtp, batch: Batch) -> dict[str, Tensor]:
    """The model is left as it is. In later passes a reply starts from the layer's own streams, as later drafts do."""
    with torch.no_grad(), seeing(model, tower, batch):
        true = last_streams(
            model, batch.tokens, attention_mask=torch.ones_like(batch.tokens), position_ids=batch.positions
        )
    following, targets, evidence = (x.roll(-1, 1) for x in (batch.tokens, batch.targets, batch.evidence))
    streams, taught, errors = true, targets != NONE, []
    with _guided(evidence) as seen:
        for _ in range(DRAFT_PASSES):
            hidden, own = mtp(model, streams, following, batch.positions)
            errors.append(F.cross_entropy(model.lm_head(hidden[taught]), targets[taught]))
            streams = torch.where(taught.roll(1, 1)[..., None], own.roll(1, 1), true)
    return {"tokens": torch.stack(errors).mean()} | _index_losses(seen[0], evidence)


def losses(model: Qwen4ExpForCausalLM, tower: Qwen4ExpVisionModel | None, batch: Batch) -> dict[str, Tensor]:
    with _guided(batch.evidence) as seen, seeing(model, tower, batch):
        output = model.model(
            batch.tokens,
            attention_mask=torch.ones_like(batch.tokens),  # without it, a jump in positions starts a new sequence
            position_ids=batch.positions,
            use_cache=False,
            output_attentions=True,
            output_router_logits=True,
            chunk_size=32,
        )
    taught, copying = batch.targets != NONE, batch.sources != NONE
    # Telling one head where to look saves the thousands of steps that it takes to discover copying.
    attention = output.attentions[0][:, 0].gather(-1, batch.sources.clamp(min=0)[..., None])[copying]
    routing = qwen.load_balancing_loss_func
    return {
        "tokens": F.cross_entropy(model.lm_head(output.last_hidden_state[taught]), batch.targets[taught]),
        "pointer": -(attention + 1e-6).log().sum() / copying.sum().clamp(min=1),
        "balance": sum(
            routing((logits,), model.config.num_experts, model.config.num_experts_per_tok)
            for logits in output.router_logits
        ),
    } | _index_losses(seen[0], batch.evidence)
