"""The main job: a release on disk, `flashover serve`, and an agent's conversation through the `openai` client.

On a GPU the layers have the real width and the server its default flags. On a CPU the same runs at a tiny width.
"""

import itertools
import json
import random
import shutil
import time
from dataclasses import dataclass

import pytest
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from flashover.checkpoint.opening import open_checkpoint
from tests.launch.running import Server, all_gone, children_of, eventually
from tests.together.releases import Release
from tests.together.vocabulary import full_size_tokenizer

pytestmark = pytest.mark.slow

REAL = {"ngram_vocab_size_base": 250_000}  # the whole table would take 48 GiB
FREE = 48 << 30  # bytes of GPU memory, for transformers in float32
TINY = {
    "hidden_size": 128,
    "hc_lowrank": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_attention_heads": 4,
    "indexer_budget": 512,
    "num_experts": 16,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 32,
    "ple_embed_dim": 256,
    "ngram_vocab_size_base": 1000,
}
ON_A_CPU = "--device cpu --dtype bfloat16 --max-num-seqs 1 --max-model-len 4096 --speculative-tokens 1"

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "Cairo"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "strict": True, "parameters": PARAMETERS}}]
# Random weights predict nothing, so drafts are accepted only where the noise that they share with the answer decides.
UNFILTERED = {"top_k": -1, "top_p": 1}


@dataclass
class Turn:
    prompt: list[int]  # as transformers renders and encodes it
    answer: list[int]
    scored: torch.Tensor  # [tokens, 21], each token of the answer and the 20 likeliest in its place
    logprobs: torch.Tensor  # the server's, of those
    cached: int
    finish_reason: str


class Chat:
    def __init__(self, server, tokenizer, system, length):
        self._server, self._tokenizer, self._length = server, tokenizer, length
        self.messages, self.turns = [{"role": "system", "content": system}], []
        self._model = server.client.models.list().data[0].id
        spellings = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        self._ids = {bytes(map(byte_of.get, spelling)): token for token, spelling in enumerate(spellings)}

    def say(self, message, thinking=False, sampling=(), **fields):
        """Stream the answer to a message, and return it as it goes into the history."""
        self.messages.append(message)
        variables = {"enable_thinking": thinking, "reasoning_effort": "medium"}  # which adds nothing to the prompt
        prompt = self._tokenizer.apply_chat_template(
            list(map(with_parsed_arguments, self.messages)), TOOLS, add_generation_prompt=True, **variables
        )["input_ids"]
        stream = self._server.client.chat.completions.create(
            **{"max_tokens": self._length} | fields,
            model=self._model,
            messages=self.messages,
            tools=TOOLS,
            seed=len(self.turns),
            logprobs=True,
            top_logprobs=20,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"chat_template_kwargs": variables, "return_token_ids": True, **dict(sampling)},
        )
        *chunks, last = stream
        choices = [chunk.choices[0] for chunk in chunks]
        answer = [token for choice in choices for token in getattr(choice, "token_ids", ())]
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), len(answer))
        assert choices[-1].delta.to_dict() == {}

        places = [[own, *own.top_logprobs] for choice in choices if choice.logprobs for own in choice.logprobs.content]
        scored = torch.tensor([list(map(self._id, place)) for place in places])
        assert scored[:, 0].tolist() == answer
        logprobs = torch.tensor([[entry.logprob for entry in place] for place in places])
        cached = last.usage.prompt_tokens_details.cached_tokens
        self.turns.append(Turn(prompt, answer, scored, logprobs, cached, choices[-1].finish_reason))

        reply = {"role": "assistant"}
        for field in "content", "reasoning_content":
            reply[field] = "".join(getattr(choice.delta, field, None) or "" for choice in choices)
        for piece in (piece for choice in choices for piece in choice.delta.tool_calls or ()):
            if piece.index == len(calls := reply.setdefault("tool_calls", [])):
                calls.append(piece.to_dict())
            else:
                calls[piece.index]["function"]["arguments"] += piece.function.arguments
        self.messages.append(reply)
        return reply

    def _id(self, entry):
        """An id past the tokenizer's is named like `<123>`."""
        return self._ids[key] if (key := bytes(entry.bytes)) in self._ids else int(entry.token[1:-1])


def with_parsed_arguments(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return message | {"tool_calls": [own | {"arguments": json.loads(own["arguments"])} for own in functions]}


def converse(server, tokenizer, words, length):
    """Return three turns: thinking and a forced call, an answer to its result, and an answer to a further question."""
    rng = random.Random(0)
    system = tokenizer.decode([rng.randrange(tokenizer.vocab_size // 2) + 256 for _ in range(words)])
    chat = Chat(server, tokenizer, system, length)

    reply = chat.say(
        {"role": "user", "content": "Will it rain?"},
        thinking=True,
        sampling=UNFILTERED,
        tool_choice={"type": "function", "function": {"name": "forecast"}},
        logit_bias={tokenizer.convert_tokens_to_ids("</think>"): 10},  # it ends the thinking after about 20 tokens
        max_tokens=500,
    )
    (call,) = reply["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert (call["function"]["name"], arguments.keys()) == ("forecast", {"city", "days"})
    assert arguments["city"] in ("Oslo", "Cairo") and arguments["days"] in range(1, 8)
    assert reply["reasoning_content"] and not reply["content"]

    for message, sampling in [
        ({"role": "tool", "tool_call_id": call["id"], "content": "Wet, 9 °C."}, {}),
        ({"role": "user", "content": "And next week?"}, UNFILTERED),
    ]:
        reply = chat.say(message, sampling=sampling)
        assert reply["content"] == tokenizer.decode(chat.turns[-1].answer, skip_special_tokens=True)
    return chat.turns


def broken_bounds(release, turns, dtype):
    """The server may stray from float32 by twice as much as transformers does in the server's type.

    Both round at much the same points, so their errors are of one size. That is asked of each turn's mean. The
    worst single place may be three times transformers' worst, since that rests on one chance flip of a router.
    """

    def reference(dtype, reads_stale=False):
        found = release.logprobs([turn.prompt for turn in turns], [turn.answer for turn in turns], dtype, reads_stale)
        return torch.cat([own.gather(1, turn.scored) for own, turn in zip(found, turns, strict=True)])

    served, exact = torch.cat([turn.logprobs for turn in turns]), reference(torch.float32)
    ours, theirs = ((found - exact).abs().mean(1) for found in (served, reference(dtype)))
    faulty = (served - reference(torch.float32, reads_stale=True)).abs().mean(1)
    lengths = [len(turn.answer) for turn in turns]
    means, faulty_means = (torch.stack([own.mean() for own in errors.split(lengths)]) for errors in (ours, faulty))
    print(f"Mean error in {dtype}: ours {ours.mean():.4f}, by turn {means}, transformers {theirs.mean():.4f}")
    print(f"Worst place: ours {ours.max():.4f}, transformers {theirs.max():.4f}. With a fault, by turn {faulty_means}")
    bounds = {
        "a turn's mean error is too large": means.max() <= 2 * theirs.mean(),
        "the worst place's error is too large": ours.max() <= 3 * theirs.max(),
        "the bound is too wide to notice a layer's wrong experts": faulty_means.min() > 2 * theirs.mean(),
    }
    return [f"In {dtype}, {complaint}" for complaint, holds in bounds.items() if not holds]


@pytest.fixture(scope="module")
def tokenizer(published):
    return full_size_tokenizer((published / "chat_template.jinja").read_text())


@pytest.fixture
def folder(tmp_path):
    """pytest would keep it, and at the real width it takes 20 GB."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def run_job(published, tokenizer, folder, layout, changes, servers, words, length):
    """`servers` gives the flags of each, and the type that it then computes in."""
    release, started = Release(published, layout, changes), time.monotonic()
    release.write(folder)
    tokenizer.save_pretrained(folder)
    print(f"\n{layout}: written after {time.monotonic() - started:.0f} s")
    budget = open_checkpoint(str(folder)).config.attention.budget
    if layout == "nvfp4":
        assert stored_tensors(folder) == release.nvidia_tensors
    else:
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert stored_tensors(folder).keys() > index["weight_map"].keys()

    broken = []
    for flags, dtype in servers:
        torch.cuda.empty_cache()
        with Server(folder, *flags) as server:
            turns = converse(server.ready(), tokenizer, words, length)
            drafted, accepted = (server.metric(f"draft_tokens{kind}_total") for kind in ("", "_accepted"))
            stop(server)
        print(f"{layout} {flags}: served after {time.monotonic() - started:.0f} s")
        print("Prompt, cached, answer:", [(len(turn.prompt), turn.cached, len(turn.answer)) for turn in turns])
        print(f"Drafts: {accepted:.0f} accepted of {drafted:.0f}")
        broken += broken_bounds(release, turns, dtype)
        assert [turn.finish_reason for turn in turns] == ["tool_calls", "length", "length"]
        assert len(turns[0].prompt) > budget, "the indexer must have blocks to choose among"
        assert 0 < accepted < drafted
        assert turns[0].cached == 0
        for earlier, turn in itertools.pairwise(turns):  # all of the earlier prompt, up to its answer's opening
            opening = tokenizer.convert_tokens_to_ids("<|im_start|>")
            assert turn.cached >= len(earlier.prompt) - 1 - earlier.prompt[::-1].index(opening)
    assert not broken


def stop(server):
    """With default flags the server fills the card, which transformers needs next."""
    children = children_of(server.process.pid)
    server.process.terminate()
    assert server.wait() == 0
    eventually(lambda: all_gone(children))
    if torch.cuda.is_available():
        eventually(lambda: torch.cuda.mem_get_info()[0] > FREE)


def stored_tensors(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        found |= {name: (own["dtype"], tuple(own["shape"])) for name, own in header.items() if name != "__metadata__"}
    return found


@pytest.mark.gpu
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", ["awq", "nvfp4"])
def test_at_the_real_width(published, tokenizer, folder, layout):
    if torch.cuda.mem_get_info()[0] <= FREE:
        pytest.skip("needs 48 GiB of free GPU memory")
    servers = [([], torch.bfloat16)] + [(["--kernels", "v100"], torch.float16)] * (layout == "awq")
    run_job(published, tokenizer, folder, layout, REAL, servers, words=1200, length=128)


@pytest.mark.parametrize("layout", ["nvfp4", "awq"])
def test_at_a_tiny_width(published, tokenizer, folder, layout):
    run_job(published, tokenizer, folder, layout, TINY, [(ON_A_CPU.split(), torch.bfloat16)], words=20, length=12)
