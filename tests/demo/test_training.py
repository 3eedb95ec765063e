from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM

from flashover.checkpoint.opening import open_checkpoint
from tools.demo import DEMO
from tools.demo.batches import BLOCK, NONE, collate, encode
from tools.demo.checkpoint import load_tower, new_model, new_tower, save
from tools.demo.conversations import Conversation
from tools.demo.marks import label
from tools.demo.mtp import add_to_checkpoint
from tools.demo.skills import recall
from tools.demo.train import train, train_mtp, train_sight

pytestmark = pytest.mark.slow


def trained(tokenizer, steps):
    torch.manual_seed(0)
    model = new_model(tokenizer)
    if steps:
        train(model, tokenizer, Random(0), steps, tokens=512)
    return model


def test_an_example_teaches_the_reply_and_points_at_what_it_copies(tokenizer):
    talk, value = Conversation(Random(0)), " " + label("4821")
    talk.add(recall(talk.rng, "code", value).after(f"The code is{value}. "), thinking=False)
    batch = collate([encode(talk, tokenizer)], tokenizer.pad_token_id, torch.device("cpu"))
    taught, sources = batch.targets != NONE, batch.sources[batch.sources != NONE]
    assert tokenizer.decode(batch.targets[taught]) == "Your code is 4821.<|im_end|>"
    assert tokenizer.decode(batch.tokens[0, sources]) == "4821."
    assert sources.max() < taught[0].nonzero().min()
    assert batch.evidence[taught][:, sources // BLOCK].all()


def test_training_is_seeded_and_reaches_every_parameter(tokenizer):
    start, first, second = (dict(trained(tokenizer, steps).named_parameters()) for steps in (0, 2, 2))
    assert [name for name in start if torch.equal(start[name], first[name])] == []
    torch.testing.assert_close(first, second)


def test_the_script_writes_the_files_that_ship(tokenizer, tmp_path):
    model, tower = new_model(tokenizer), new_tower()
    before = tower.patch_embed.proj.weight.clone()
    train_sight(model, tower, tokenizer, Random(0), 3, tokens=512)
    save(model, tower, tokenizer, tmp_path)
    assert not torch.equal(load_tower(tmp_path).patch_embed.proj.weight, before.bfloat16().float())
    add_to_checkpoint(tmp_path, train_mtp(model, tower, tokenizer, Random(0), 1, tokens=256).bfloat16())
    assert open_checkpoint(tmp_path).census == open_checkpoint("demo").census
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in DEMO.iterdir()}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
