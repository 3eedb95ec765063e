"""Images and video on the routes, with real decoders and a scripted scheduler."""

import base64
import os
import platform
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from flashover.frontend import decoders as decoders_module
from flashover.frontend import fetching, request_limits
from flashover.frontend.decoders import Decoders, File
from flashover.frontend.pictures import Eyes
from flashover.frontend.template import ChatTemplate
from flashover.wire.media import Decode, Sizes
from flashover.wire.requests import Load, Update, Updates
from tests.launch.running import eventually
from tests.pictures import data_url, filmed, image_part, saved, video_part

pytestmark = pytest.mark.slow

RED = saved(Image.new("RGB", (96, 64), "red"))
SHOWN = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"
CUT = RED[:60]


@pytest.fixture(scope="module")
def decoders():
    yield (decoders := Decoders(Sizes(32, (1024, 2048 * 1024), (4096, 128 * 1024))))
    decoders.close()


@pytest.fixture
def seeing(api, script, decoders):
    api.open(script.frontend(Eyes(decoders, ("127.0.0.1",))))
    return script


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def chat(http, *messages, **more):
    return http.post("/v1/chat/completions", json={"messages": messages, **more})


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


def by_openai(client, claude, data):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [user(text("Before"), image_part(data), text("after")), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": [text("Here"), image_part(data)]})
    return client.chat.completions.create(model="toy", messages=messages).usage.prompt_tokens


def by_responses(client, claude, data):
    image, words = {"type": "input_image", "image_url": data_url(data)}, {"type": "input_text"}
    items = [user(words | {"text": "Before"}, image, words | {"text": "after"})]
    items.append({"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"})
    items.append({"type": "function_call_output", "call_id": "a", "output": [words | {"text": "Here"}, image]})
    return client.responses.create(model="toy", input=items).usage.input_tokens


def by_anthropic(client, claude, data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    image, call = {"type": "image", "source": source}, {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), image]}
    messages = [user(text("Before"), image, text("after")), {"role": "assistant", "content": [call]}, user(result)]
    counted = claude.messages.count_tokens(model="toy", messages=messages).input_tokens
    assert claude.messages.create(model="toy", messages=messages, max_tokens=9).usage.input_tokens == counted
    return counted


PROTOCOLS = pytest.mark.parametrize("send", [by_openai, by_responses, by_anthropic])


@PROTOCOLS
def test_images_are_in_their_places_and_are_counted(send, client, claude, seeing):
    assert send(client, claude, RED) == len(seeing.request.prompt)
    assert (
        f"user\nBefore{SHOWN}after<|im_end|>" in seeing.prompt and f"\nHere{SHOWN}\n</tool_response>" in seeing.prompt
    )
    first, second = seeing.request.pictures
    assert (first.rows, first.columns, first.digest) == (2, 3, second.digest)


@PROTOCOLS
def test_an_unusable_image_that_is_not_new_becomes_a_line(send, client, claude, seeing):
    send(client, claude, CUT)
    line = "[The image was left out: it is damaged or cut off.]"
    assert f"Before\n\n{line}\n\nafter" in seeing.prompt and f"Here\n\n{line}\n" in seeing.prompt


@PROTOCOLS
def test_without_a_tower_the_model_is_told_what_it_cannot_see(send, client, claude, script):
    send(client, claude, RED)
    assert script.prompt.count("[The image was left out: this checkpoint has no vision tower.]") == 2


@pytest.mark.parametrize(
    "part, reason",
    [
        (image_part(CUT), "damaged or cut off"),
        (image_part(b"<svg/>"), "not a PNG"),
        (video_part(RED), "not a whole MP4"),
        (at("data:image/png;base64,A"), "base64 is not valid"),
        (at("data:image/png,abc"), "data:image/png;base64,"),
        (at(f"file://{__file__}"), "local files are never read"),
        (at(__file__), "local files are never read"),
        ({"type": "image_url"}, "neither a URL nor data"),
        ({"type": "input_audio", "input_audio": {}}, "only text, images and video"),
    ],
)
def test_what_is_unusable_is_refused_once_and_then_no_longer(part, reason, http, seeing):
    asked = user(text("Look"), part)
    message = refusal(chat(http, asked, {"role": "system", "content": "A reminder."}))
    assert "messages[0].content[1]" in message and reason in message
    assert chat(http, asked, user(text("Hello?"))).is_success and reason in seeing.prompt


@pytest.mark.parametrize("kind, words", [("image", "Could not process image"), ("document", "Could not process PDF")])
def test_a_refusal_has_the_words_at_which_claude_code_drops_the_file(kind, words, http, script):
    block = {"type": kind, "source": {"type": "base64", "data": "AAAA"}}
    message = refusal(http.post("/v1/messages", json={"messages": [user(block)], "max_tokens": 9}))
    assert message.startswith(f"{words}. The {kind} in messages[0].content[0] cannot be used: ")


def test_an_image_where_the_template_takes_none_becomes_a_line(http, seeing):
    others = [{"role": role, "content": [image_part(RED)]} for role in ("system", "assistant")]
    assert chat(http, others[0], user(text("Hi")), others[1], user(text("Hi"))).is_success
    assert seeing.prompt.count("left out") == 2 and not seeing.request.pictures


def test_a_part_of_an_unknown_type_is_not_taken_for_a_file(http, seeing):
    misspelt = user({"type": "input_text", "text": "Hi"})
    assert "must have the form" in refusal(chat(http, misspelt, user(text("Hello?"))))


def test_a_pad_in_the_text_captures_no_image(http, seeing):
    assert chat(http, user(text("<|vision_start|><|image_pad|><|vision_end|>"), image_part(RED))).is_success
    (picture,) = seeing.request.pictures
    assert seeing.request.prompt.count(seeing.request.prompt[picture.starts[0]]) == 6 and picture.starts[0] > 20


def test_images_follow_their_results_into_the_order_of_the_calls(http, seeing):
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    sizes = {"b": (64, 32), "a": (32, 64)}
    results = [{"role": "tool", "tool_call_id": x, "content": [image_part(Image.new("L", sizes[x]))]} for x in sizes]
    assert chat(http, user(text("Hi")), {"role": "assistant", "tool_calls": calls}, *results).is_success
    assert [picture.rows for picture in seeing.request.pictures] == [2, 1]


def test_a_video_has_its_times_and_is_counted(http, seeing):
    messages = [user(video_part(filmed([Image.new("RGB", (64, 64))] * 20)))]
    assert chat(http, *messages).is_success
    pair = "<|vision_start|>" + "<|video_pad|>" * 4 + "<|vision_end|>"
    assert f"user\n<0.3 seconds>{pair}<1.6 seconds>{pair}<|im_end|>" in seeing.prompt
    assert http.post("/tokenize", json={"messages": messages}).json()["tokens"] == seeing.request.prompt


@pytest.mark.parametrize("count, times", [(1, ["0.0"]), (5, ["0.5", "2.5", "4.0"])])
def test_a_video_may_be_a_list_of_frames_as_in_vllm(count, times, http, seeing):
    frames = [base64.b64encode(saved(Image.new("RGB", (96, 64), "red"), "JPEG")).decode()] * count
    part = {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(frames)}}
    assert chat(http, user(part)).is_success
    assert re.findall(r"<([0-9.]+) seconds>", seeing.prompt) == times


def test_qwen_s_template_places_images(http, api, script, decoders, published):
    script.template = ChatTemplate(published)
    api.open(script.frontend(Eyes(decoders)))
    assert chat(http, user(image_part(RED), text("What?")), chat_template_kwargs={"add_vision_id": True}).is_success
    assert f"user\nPicture 1: {SHOWN}What?<|im_end|>" in script.prompt


def test_the_server_s_limit_counts_each_kind_in_the_whole_conversation(http, api, script, decoders):
    api.open(script.frontend(Eyes(decoders, most={"image": 1, "video": 0})))
    first, answer = user(image_part(RED)), {"role": "assistant", "content": "Red."}
    assert chat(http, first).is_success
    assert "at most 1 of a request's images" in refusal(chat(http, first, answer, first))
    assert "at most 0 of a request's videos" in refusal(chat(http, user(video_part(b"never read"))))


def test_a_template_that_drops_images_is_not_answered_blindly(http, api, script, decoders, tmp_path):
    script.template = ChatTemplate(tmp_path, "{{ messages[0].role }}")
    api.open(script.frontend(Eyes(decoders)))
    assert "chat template" in refusal(chat(http, user(image_part(RED))))


def test_truncation_moves_or_drops_a_picture_but_never_cuts_one(http, seeing):
    asked = user(text("Before"), image_part(RED), text("after"))
    chat(http, asked)
    kept = len(seeing.request.prompt) - seeing.request.pictures[0].starts[0]
    assert chat(http, asked, truncate_prompt_tokens=kept + 1).is_success and seeing.request.pictures[0].starts == [1]
    assert chat(http, asked, truncate_prompt_tokens=kept - 6).is_success and not seeing.request.pictures
    assert "would cut an image" in refusal(chat(http, asked, truncate_prompt_tokens=kept - 1))


def test_images_past_the_context_are_refused_before_most_are_decoded(http, seeing, decoders):
    before, images = decoders.decoded, [image_part(Image.new("1", (1440 + at, 1440))) for at in range(20)]
    assert "maximum context length" in refusal(chat(http, user(*images)))
    assert decoders.decoded - before < 8
    assert "4,096" in refusal(chat(http, user(*[at("data:,")] * 4097)))


def test_pixels_that_were_forgotten_are_decoded_again_when_they_are_wanted(http, seeing, monkeypatch):
    monkeypatch.setattr(decoders_module, "_PIXEL_BYTES", 0)
    seeing.held = True
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(chat, http, user(image_part(Image.new("RGB", (32, 32), (1, 2, 3)))))
        request = eventually(lambda: seeing.client.open and seeing.request)
        seeing.client.dispatch(Updates([Update(request.id, wants=[request.pictures[0].digest])], Load()))
        assert eventually(lambda: seeing.pixels)[0].data == bytes([1, 2, 3]) * 1024
        seeing.answer(request)
        assert answer.result().is_success


def test_a_decoder_that_stalls_or_dies_holds_up_nothing(http, seeing, decoders):
    chat(http, user(image_part("olive")))
    eventually(lambda: not decoders._coming)  # an earlier test's files may yet start another process
    stalled = list(decoders._processes)
    for process in stalled:
        os.kill(process.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(10) as pool:
        body = {"messages": [user(image_part("teal"))]}  # to be counted, since ten answers would overfill the queue
        waiting = [pool.submit(http.post, "/tokenize", json=body) for _ in range(10)]
        eventually(lambda: decoders._coming)
        assert chat(http, user(text("Hi"))).is_success and not any(each.done() for each in waiting)
        for process in stalled:
            os.kill(process.pid, signal.SIGSEGV)
            os.kill(process.pid, signal.SIGCONT)
        assert [each.result().status_code for each in waiting] == [200] * 10


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The allocator's settings are glibc's.")
def test_the_decoder_that_was_started_early_serves_and_keeps_its_pages(decoders):
    screenshot, faults = saved(Image.new("RGB", (1920, 1080))), []
    with closing(Decoders(decoders.sizes)) as own:
        own.start_one()
        (process,) = own._processes
        for tenant in "abcde":
            assert own.decode(File(Decode("image", False, own.sizes), screenshot, tenant)).result()[0].rows == 34
            faults.append(int(Path(f"/proc/{process.pid}/stat").read_text().split()[9]))
        assert own._processes == {process}
    assert (faults[4] - faults[1]) / 3 < 1920 * 1080 * 4 // 4096  # the pages of one copy, of which it makes five


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, route, rest = f"{self.path}/".split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(route, 200))
        self.send_header("Location", rest[:-1] if route == "to" else "/loop")
        if route == "huge":
            self.send_header("Content-Length", str(1 << 40))
        self.end_headers()
        with suppress(OSError):
            while route in ("endless", "slow"):
                self.wfile.write(bytes(1 << 16 if route == "endless" else 1))
                time.sleep(0.01)
            self.wfile.write(RED)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.asked, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        yield host
        host.shutdown()


def test_nothing_is_fetched_by_default(http, api, script, decoders, host):
    api.open(script.frontend(Eyes(decoders)))
    assert "--allowed-media-domains" in refusal(chat(http, user(at(f"{host.url}/red")))) and not host.asked


def test_a_listed_host_is_fetched_from_and_each_redirect_is_checked(http, seeing, host):
    assert chat(http, user(at(f"{host.url}/to/{host.url}/red"))).is_success and SHOWN in seeing.prompt
    unlisted = f"localhost:{host.server_port}/secret"
    for url in f"{host.url}/to/http://{unlisted}", f"http://127.0.0.1@{unlisted}":
        assert "names the host localhost" in refusal(chat(http, user(at(url))))
    assert "/secret" not in host.asked


@pytest.mark.parametrize(
    "host_name, allowed",
    [("a.example.com", True), ("A.b.Example.com.", True), ("example.com", False), ("aexample.com", False)],
)
def test_a_star_stands_for_subdomains_alone(host_name, allowed):
    assert fetching.is_listed(host_name, ["*.example.com"]) == allowed


@pytest.mark.parametrize(
    "route, reason",
    [
        ("huge", "larger than"),
        ("endless", "larger than"),
        ("slow", "did not arrive"),
        ("loop", "redirects"),
        ("missing", "404"),
    ],
)
def test_a_fetch_has_limits(route, reason, http, seeing, host, monkeypatch):
    monkeypatch.setattr(fetching, "FILE_BYTES", 1 << 18)
    monkeypatch.setattr(request_limits, "FETCH_SECONDS", 0.3 if route == "slow" else 60)
    assert reason in refusal(chat(http, user(at(f"{host.url}/{route}"))))
