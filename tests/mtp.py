"""Drafts by the definition, with no cache of any kind."""

import torch

from tools.demo.mtp import last_streams


@torch.no_grad()
def greedy_drafts(model, mtp, tokens, count, forced=()):
    """Return the drafts that follow `tokens`, and the logits of each. The first may be `forced`."""
    streams, following, logits = last_streams(model, torch.tensor([tokens[:-1]])), list(tokens[1:]), []
    for place in range(count):
        found, ahead = mtp(model, streams, torch.tensor([following]))
        streams = torch.cat((streams, ahead[:, -1:]), 1)
        logits.append(model.lm_head(found[0, -1]))
        following.append(forced[place] if place < len(forced) else int(logits[-1].argmax()))
    return following[-count:], torch.stack(logits)
