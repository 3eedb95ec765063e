"""A small model with an MTP layer, and its drafts by the definition, with no cache of any kind."""

import torch
from torch.nn.functional import linear

from tests.oracle import random_model, randomise
from tools.demo.mtp import Mtp, add_to_checkpoint, last_streams


def save_with_mtp(folder):
    """Return the folder, the model and its MTP layer."""
    model = random_model()
    model.save_pretrained(folder)
    add_to_checkpoint(folder, mtp := randomise(Mtp(model.config), 1))
    return folder, model, mtp


@torch.no_grad()
def greedy_drafts(model, mtp, tokens, count, forced=()):
    """Return the drafts that follow `tokens`, and the logits of each. The first may be `forced`."""
    streams, following, logits = last_streams(model, torch.tensor([tokens[:-1]])), list(tokens[1:]), []
    for place in range(count):
        found, ahead = mtp(model, streams, torch.tensor([following]))
        streams = torch.cat((streams, ahead[:, -1:]), 1)
        logits.append(linear(found[0, -1], model.lm_head.weight))
        following.append(forced[place] if place < len(forced) else int(logits[-1].argmax()))
    return following[-count:], torch.stack(logits)
