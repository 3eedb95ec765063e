"""Image and video files for tests, and a small model with a vision tower, with transformers as its oracle."""

import base64
import shutil
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Qwen4ExpConfig, Qwen4ExpForConditionalGeneration
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from flashover.checkpoint.opening import DEMO
from tests.oracle import SMALL, randomise

TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 52, "num_heads": 2, "num_position_embeddings": 25}
PADS = {"vision_start_token_id": 1011, "vision_end_token_id": 1012, "image_token_id": 1013, "video_token_id": 1014}


def noise(width, height, seed=0):
    """Smooth enough that its parts stay different when it is scaled."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 7 + 1, width // 7 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_part(image):
    """`image` is one of Pillow's, a colour, or a file."""
    image = Image.new("RGB", (96, 64), image) if isinstance(image, str) else image
    return {"type": "image_url", "image_url": {"url": data_url(image if isinstance(image, bytes) else saved(image))}}


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def filmed(frames, rate=10, format="mp4", codec="libx264", pixels="yuv420p", rotation=0, mirrored=False):
    av = pytest.importorskip("av")  # so that the tests of images run where it is missing
    with av.open(file := BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, pixels
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        layout = "rgba" if frames[0].mode == "RGBA" else "rgb24"
        for frame in *(av.VideoFrame.from_ndarray(np.asarray(each), layout) for each in frames), None:
            container.mux(stream.encode(frame))
    return file.getvalue()


def processor(least=65536, most=16777216):
    size = {"shortest_edge": least, "longest_edge": most}
    return Qwen2VLImageProcessorPil(size=size, patch_size=16, merge_size=2, image_mean=[0.5] * 3, image_std=[0.5] * 3)


def sighted_model(folder, text=None, tower=None):
    """Write it in the published layout, with the demo's tokenizer, template and sizes."""
    text = SMALL | {"vocab_size": 1024, "max_position_embeddings": 1024} | (text or {})
    config = Qwen4ExpConfig(
        text_config=text, vision_config=TOWER | (tower or {}) | {"out_hidden_size": text["hidden_size"]}, **PADS
    )
    model = randomise(Qwen4ExpForConditionalGeneration(config))
    with torch.no_grad():
        model.model.visual.patch_embed.proj.weight.normal_(0.0, 0.05)
        for module in model.model.visual.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight += 1
    model.save_pretrained(folder)
    for name in "tokenizer*", "chat_template.jinja", "*preprocessor_config.json":
        for file in DEMO.glob(name):
            shutil.copy(file, folder)
    return model
