"""Each slot's sampling settings, and the log-probabilities that requests ask for."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flashover.kernels.operands import Endings, SamplingState
from flashover.offload.pinned import upload
from flashover.wire.steps import Admission, Masks, TokenScore

_FLOAT32 = np.finfo(np.float32)


class Sampler:
    def __init__(self, slots: int, drafts: int, vocabulary: int, device: torch.device) -> None:
        self._allowed = torch.full((slots, drafts + 1, -(-vocabulary // 32)), -1, dtype=torch.int32, device=device)
        self.state = SamplingState(
            knobs=torch.tensor([0, 0, 1, 0, 0, 0, 1], dtype=torch.float32, device=device).repeat(slots, 1),
            seeds=torch.zeros(slots, dtype=torch.int64, device=device),
            seen=torch.zeros(slots, vocabulary, dtype=torch.int32, device=device),
            bias=torch.zeros(slots, vocabulary, device=device),
            allowed=self._allowed,
        )
        self.alternatives: list[int | None] = [None] * slots  # how many to report beside each token
        self.endings = Endings(
            stops=torch.zeros(slots, vocabulary, dtype=torch.bool, device=device),
            last_positions=torch.zeros(slots, dtype=torch.int32, device=device),
        )
        self._late: set[int] = set()  # slots whose masks missed the step that is being launched
        self._kept: dict[int, Tensor] = {}  # their logits, in host memory, since the plan has no room for them

    def admit(self, admission: Admission, tokens: Tensor) -> None:
        slot, s, seen = admission.slot, admission.sampling, self.state.seen[admission.slot]
        temperature = s.temperature if s.temperature >= 1e-5 else 0.0  # dividing by less would only add overflow
        repetition = np.clip(s.repetition_penalty, _FLOAT32.tiny, _FLOAT32.max)
        top_k = min(s.top_k, len(seen))
        knobs = temperature, top_k, s.top_p, s.min_p, s.presence_penalty, s.frequency_penalty, repetition
        self.state.knobs[slot] = upload(knobs, tokens.device, np.float32)
        self.state.seeds[slot : slot + 1].fill_(s.seed)
        self.alternatives[slot] = s.logprobs
        prompt, generated = tokens[: admission.prompt_length].long(), tokens[admission.prompt_length :]
        seen.zero_().index_fill_(0, prompt, 1).index_add_(0, generated, torch.full_like(generated, 2))
        self._allowed[slot].fill_(-1)
        self.endings.last_positions[slot : slot + 1].fill_(admission.last_position)
        stops = [token for token in admission.stop_tokens if 0 <= token < len(seen)]
        self.endings.stops[slot].zero_().index_fill_(0, upload(stops, tokens.device, np.int64), True)
        bias = self.state.bias[slot].zero_()
        if s.logit_bias:
            values = upload(list(s.logit_bias.values()), bias.device, np.float32)
            bias.index_copy_(0, upload(list(s.logit_bias), bias.device, np.int64), values)

    def keep_late(self, slots: list[int], logits: Tensor) -> None:
        """`logits` has the first position of each of these slots' rows."""
        for slot in self._late.intersection(slots):
            self._kept[slot] = logits[slots.index(slot)].to("cpu", non_blocking=True, copy=True)
        self._late.difference_update(slots)

    def take_late(self, slots: list[int], stand_ins: Tensor) -> Tensor:
        """Return the logits that were kept, and stop counting the tokens that stood in for their draws."""
        seen = self.state.seen
        places = upload(slots, seen.device, np.int64) * seen.shape[1] + stand_ins
        seen.view(-1).index_add_(0, places, torch.full_like(stand_ins, -2))
        return torch.stack([self._kept.pop(slot).to(seen.device, non_blocking=True) for slot in slots])

    def constrain(self, masks: Masks) -> None:
        self._late = set(masks.late)
        for slot, bits in masks.slots.items():
            words = upload(np.frombuffer(bits, "<i4").copy(), self._allowed.device)
            self._allowed[slot].view(-1)[: len(words)] = words


@dataclass(frozen=True)
class Scores:
    """Log-probabilities on their way to the host. Read them only after the step has finished."""

    own: Tensor
    top_tokens: Tensor
    top: Tensor
    likelier: Tensor  # how many tokens were

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, alternatives: int) -> "Scores":
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(alternatives, logits.shape[1]))
        own = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        likelier = logprobs.gt_(own[:, None]).sum(-1)  # in place, since the plan has no room for another copy
        return cls(*(x.to("cpu", non_blocking=True) for x in (own, top.indices, top.values, likelier)))

    def read(self) -> list[TokenScore]:
        rows = zip(self.own.tolist(), self.top_tokens.tolist(), self.top.tolist(), self.likelier.tolist(), strict=True)
        return [TokenScore(own, list(zip(tokens, top, strict=True)), int(more) + 1) for own, tokens, top, more in rows]
