"""A byte-level BPE, learnt from the generated conversations."""

from random import Random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tools.demo import DEMO
from tools.demo.conversations import training_conversation
from tools.demo.marks import plain
from tools.demo.pictures import END, IMAGE_PAD, START, VIDEO_PAD

VOCABULARY = 1024
END_OF_TEXT, END_OF_TURN = "<|endoftext|>", "<|im_end|>"
SPECIAL = [START, END, IMAGE_PAD, VIDEO_PAD, END_OF_TEXT, "<|im_start|>", END_OF_TURN]
# Not special, as in the real model: they survive decoding, and the server parses them.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# Digits and capitalised words take no leading space, so a value has the same tokens wherever it is copied to.
PIECES = r"</?(?:function|parameter|tools)[=>]| ?[a-z][a-z_]*|[A-Z][A-Za-z]*|'s|\d|\n| ?[^\sA-Za-z\d<>]|[\s\S]"


def _wrap(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_OF_TURN,
        pad_token=END_OF_TEXT,
        chat_template=(DEMO / "chat_template.jinja").read_text(),
    )


def train_tokenizer(rng: Random) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    template = _wrap(tokenizer)
    texts = []
    for _ in range(10_000):
        talk = training_conversation(rng, longest_filler=4)
        text = plain(template.apply_chat_template(talk.messages, tools=talk.tools, tokenize=False))
        for token in SPECIAL + TAGS:
            text = text.replace(token, "\n")
        texts.append(text)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(SPECIAL) - len(TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return _wrap(tokenizer)
