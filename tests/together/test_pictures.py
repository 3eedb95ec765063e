"""From files in a conversation to log-probabilities, against transformers' processor and model."""

import itertools
from io import BytesIO

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
from transformers.video_utils import VideoMetadata

from flashover import Engine, SamplingParams
from flashover.checkpoint.opening import DEMO
from flashover.frontend.conversation import Conversation
from flashover.frontend.decoders import Decoders
from flashover.frontend.pictures import Eyes, sizes_for
from flashover.wire.steps import Sampling
from tests.local import Local, tokens_of
from tests.oracle import randomise
from tests.paces import fix_pace
from tests.pictures import PADS, filmed, image_part, noise, processor, sighted_model, video_part
from tests.server.scripted import Script
from tools.demo.mtp import Mtp, add_to_checkpoint

pytestmark = pytest.mark.slow

TOKENIZER = AutoTokenizer.from_pretrained(DEMO)
SCORED = Sampling(logprobs=5, logit_bias=dict.fromkeys(PADS.values(), -100))  # transformers refuses a pad in an answer
IMAGES = [noise(333, 171, 1), noise(45, 301, 2), noise(20, 30, 3)]
CLIP = filmed([noise(150, 100, seed) for seed in range(25)], codec="png", pixels="rgb24", format="mov")


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    model = sighted_model(folder := tmp_path_factory.mktemp("sighted"))
    add_to_checkpoint(folder, randomise(Mtp(model.config.text_config), 1))
    return folder, model


def said(*parts):
    """Parts are texts, Pillow's images, and video files."""
    return [{"role": "user", "content": list(parts)}]


def as_sent(messages):
    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return video_part(given) if isinstance(given, bytes) else image_part(given)

    return [message | {"content": list(map(part, message["content"]))} for message in messages]


def video_inputs(data):
    """transformers' own steps, apart from the scaling, for which it needs torchvision."""
    with av.open(BytesIO(data)) as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
    steps = Qwen3VLVideoProcessor()
    chosen = steps.sample_frames(VideoMetadata(total_num_frames=len(frames), fps=10))
    size = smart_resize(len(chosen), *frames[0].size[::-1], factor=32, min_pixels=4096, max_pixels=128 * 1024)
    pixels = np.stack([frames[at].resize(size[::-1], Image.Resampling.BICUBIC) for at in chosen]) / 127.5 - 1
    patches, *grid = steps.patchify(torch.tensor(pixels).float().permute(0, 3, 1, 2)[None].contiguous(), 16, 2, 2)
    return patches[0], grid, Qwen3VLProcessor._calculate_timestamps(None, chosen, 10)


@torch.no_grad()
def expected(model, messages, answer):
    """Return the prompt, and the log-probabilities at each of its positions and the answer's."""
    text = TOKENIZER.apply_chat_template(as_sent(messages), tokenize=False, add_generation_prompt=True)
    parts, inputs = [part for message in messages for part in message["content"]], {}
    if images := [part for part in parts if isinstance(part, Image.Image)]:
        inputs = dict(processor(4096, 65536)(images, return_tensors="pt"))
        pads = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"])
        text = "".join(map("".join, itertools.zip_longest(text.split("<|image_pad|>"), pads, fillvalue="")))
    for clip in (part for part in parts if isinstance(part, bytes)):
        inputs["pixel_values_videos"], grid, times = video_inputs(clip)
        inputs["video_grid_thw"], span = torch.tensor([grid]), "<|video_pad|>" * (grid[1] * grid[2] // 4)
        pairs = "".join(f"<{time:.1f} seconds><|vision_start|>{span}<|vision_end|>" for time in times)
        text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", pairs)
    prompt = TOKENIZER.encode(text)
    tokens = torch.tensor([prompt + answer[:-1]])
    kinds = (tokens == PADS["image_token_id"]) + 2 * (tokens == PADS["video_token_id"])
    return prompt, model(tokens, mm_token_type_ids=kinds, use_cache=False, **inputs).logits[0].log_softmax(-1)


def check(scores, logprobs):
    assert len(scores) == len(logprobs)
    found = torch.tensor([[value for _, value in score.top] for score in scores])
    tokens = torch.tensor([[token for token, _ in score.top] for score in scores])
    torch.testing.assert_close(found, logprobs.gather(1, tokens), atol=1e-4, rtol=0)


class Seeing(Local):
    """With a real frontend's prompts, and real decoders."""

    def __init__(self, sighted, **settings):
        super().__init__(sighted[0], **settings)
        self.model, self.looked = sighted[1], []
        self.decoders = Decoders(sizes_for(self.runner.limits.vision, self.runner.limits))
        self._frontend, look = Script().frontend(Eyes(self.decoders)), self.runner.viewer.look

        def note(looks):
            self.looked += [each.picture.digest for each in looks if each.pixels]
            look(looks)

        self.runner.viewer.look = note

    def answer(self, *conversations, count=6, score_prompt=False):
        """Check each answer, and return its updates."""
        requests = []
        for messages in conversations:
            _, prompt, gallery = self._frontend.prompt(Conversation(as_sent(messages)))
            starts = [at for at, token in enumerate(prompt) if at and token == prompt[0]]
            more = {"pictures": gallery.pictures, "score_prompt": score_prompt, "boundaries": starts}
            requests.append(self.request(prompt, count, SCORED, **more))
            self.galleries[requests[-1].id] = gallery
        answers = self.updates(*requests)
        for messages, request, updates in zip(conversations, requests, answers, strict=True):
            prompt, logprobs = expected(self.model, messages, tokens_of(updates))
            assert request.prompt == prompt
            scores = [score for update in updates for score in (*update.prompt_scores, *update.scores)]
            check(scores, logprobs if score_prompt else logprobs[len(prompt) - 1 :])
        return answers


@pytest.fixture
def seeing(sighted):
    made = []
    yield lambda **settings: made.append(Seeing(sighted, **settings)) or made[-1]
    for each in made:
        each.decoders.close()


@pytest.mark.parametrize("step, drafts", [(512, 0), (23, 3)])
def test_every_position_agrees_for_images_of_odd_sizes_and_a_video(seeing, step, drafts):
    local = seeing(max_num_batched_tokens=step, speculative_tokens=drafts, enable_prefix_caching=False)
    several = said("Look:", IMAGES[0], IMAGES[1], "and", CLIP, IMAGES[2], IMAGES[0], "Well?")
    local.answer(several, said(IMAGES[1]), said("No picture at all."), score_prompt=True)
    local.answer(*[said("Text in the slots that had pictures.")] * 3)
    assert bool(local.scheduler.load.rounds) == bool(drafts) and local.runner.viewer.room([]) == (0, 0)


def test_a_history_s_images_are_neither_decoded_nor_looked_at_again(seeing):
    local, history = seeing(), said(IMAGES[0], IMAGES[1], "First?")
    local.answer(history)
    later = [*history, {"role": "assistant", "content": ["Yes."]}, *said(IMAGES[2], "Second?")]
    (updates,) = local.answer(later)
    assert updates[0].cached > 64
    assert len(local.looked) == len(set(local.looked)) == local.decoders.decoded == 3


def test_a_hit_inside_an_image_goes_on_from_there(seeing):
    local, lead = seeing(), "Some words first. " * 3
    answers = local.answer(*(said(lead, IMAGES[0], question) for question in ("One?", "Two, then?")))
    assert answers[1][0].cached == 64


def test_an_image_with_one_other_pixel_shares_only_the_text_before_it(seeing):
    local, lead, first = seeing(), "Many words come first. " * 12, noise(256, 256)
    (other := first.copy()).putpixel((255, 255), (1, 2, 3))
    cached = [local.answer(said(lead, image, "Which?"))[0][0].cached for image in (first, other, noise(256, 256, 9))]
    before = len(TOKENIZER.encode(f"<|im_start|>user\n{lead}<|vision_start|>"))
    assert cached == [0, 0, before // 64 * 64] and cached[2]


@pytest.mark.parametrize("caching", [False, True])
def test_an_evicted_sequence_sees_its_images_again(seeing, caching):
    local = seeing(max_model_len=256, kv_cache_memory_bytes=280_000, enable_prefix_caching=caching)
    local.answer(*(said(noise(200, 200, seed), "Go on.") for seed in range(3)), count=80)
    assert local.scheduler.load.evictions


def test_a_haul_gets_its_images_with_its_first_leg(seeing):
    local, pastes = seeing(max_num_batched_tokens=64), []
    fix_pace(local.scheduler, 1000, haul_tokens=40)
    local.after_launch = lambda plan: plan.leg and pastes.extend(plan.leg.pastes)
    local.answer(said("Hi."), said("Many words come first. " * 8, IMAGES[0], "and", IMAGES[1], "Well?"), count=30)
    assert any(paste.source for paste in pastes)


def test_two_stages_of_two_ranks_agree(sighted):
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_num_batched_tokens": 40, "max_num_seqs": 2}
    first = said(IMAGES[0], CLIP, IMAGES[1], "Well?")
    with Engine(sighted[0], device="cpu", dtype="float32", **layout) as engine:
        for messages in first, [*first, {"role": "assistant", "content": ["Yes."]}, *said(IMAGES[2])]:
            output = engine.chat(as_sent(messages), SamplingParams(max_tokens=6, temperature=0, logprobs=5))
            prompt, logprobs = expected(sighted[1], messages, output.token_ids)
            check(output.logprobs, logprobs[len(prompt) - 1 :])
        assert output.cached_tokens > 100 and engine.limits.drafts
