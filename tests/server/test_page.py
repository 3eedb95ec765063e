"""The page at /, in Chromium."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from flashover.frontend import request_limits
from flashover.wire.requests import Load, Updates
from flashover.wire.startup import Progress
from tests.launch.running import eventually
from tests.pictures import saved
from tests.server.test_listening import serving

pytestmark = pytest.mark.slow

expect.set_options(timeout=60_000)
MARKUP = '<img src=x onerror="document.title = 1"><script>document.title = 2</script> **a** &amp;'


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """It must raise nothing, and ask for nothing but what its own server has."""
    page, problems, requests = browser.new_page(), [], []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert (problems, [url for url in requests if not url.startswith(page.url)]) == ([], [])
    page.close()


def ask(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_the_page_asks_for_the_key_and_then_chats_and_shows_the_engine(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill("a\x01\x00b")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    for key, sign in ("wrong", "That key is wrong."), (server.key, "Stage 0: layers 0"):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.get_by_text(sign)).to_be_visible()
    ask(page, "What is 47 + 38?")
    expect(page.locator("#turns .note")).to_contain_text("tokens")
    assert page.locator(".thinking").inner_text().strip() and page.locator(".answer").inner_text().strip()
    expect(page.locator("#boot")).to_contain_text("Starting the runners")
    expect(page.locator("#tiers")).to_contain_text("iB")
    expect(page.locator("#figures")).to_contain_text("tokens/s written")


def test_a_boot_is_shown_as_it_goes(page, url, status):
    status.advance(Progress("Loading layers", 12, 48))
    page.goto(url)
    expect(page.locator("#boot")).to_contain_text("Loading layers, 12 of 48")
    expect(page.locator("#send")).to_be_disabled()
    assert page.locator("#progress").get_attribute("value") == "0.25"
    page.get_by_label("Message").fill("Early")
    page.keyboard.press("Enter")
    expect(page.locator("#hint")).to_contain_text("still loading")
    expect(page.get_by_label("Message")).to_have_value("Early")
    status.fail(RuntimeError(MARKUP))
    expect(page.locator("#failure")).to_have_text(MARKUP)


def test_output_is_text_and_a_stream_can_fail_or_be_stopped(page, url, script):
    page.goto(url)
    script.text = f"{MARKUP}</think>{MARKUP}"
    ask(page, MARKUP)
    for part in ".user", ".thinking":
        expect(page.locator(part)).to_have_text(MARKUP)
    expect(page.locator(".answer")).to_have_text(MARKUP.replace("**", "").replace("&amp;", "&"))
    assert (page.title(), page.locator("#turns img, #turns script").count()) == ("Flashover", 0)

    script.finish = "failed"
    ask(page, "Again")
    expect(page.locator("#turns .error")).to_contain_text("not finite")
    assert script.prompt.count(MARKUP) == 3

    script.held, script.finish, script.text = True, None, "Half"
    ask(page, "Once more")
    eventually(lambda: "Once more" in script.prompt and script.client.open)
    script.answer(script.request)
    expect(page.locator(".thinking").last).to_have_text("Half")
    page.get_by_role("button", name="Stop").click()
    eventually(lambda: script.request.id in script.aborted)


ANSWER = """# Plan

3. **Bold** and `a < b`
4. [Docs](https://example.com/a), [run](javascript:alert(1)), [here](/v1/models) and ![cat](http://127.0.0.1:9/c.png)

| Left | Right |
| --- | ---: |
| <style>*{color:red}</style> | <iframe src="/live"></iframe> |

```python
def f():
    return "<b>"
```
"""
# The label soon changes back, so a look from outside the page could miss it.
NOTE_NEXT_LABEL = """button => {
    window.nextLabel = new Promise(note => {
        new MutationObserver(() => note(button.textContent)).observe(button, { childList: true });
    });
}"""


def hold(page, script, text):
    """Ask, and return once the request waits for its first token."""
    script.held, script.request = True, None
    ask(page, text)
    eventually(lambda: script.request and script.client.open)


@pytest.mark.parametrize("secure", [True, False])
def test_markdown_is_shown_and_code_copied_but_nothing_runs_or_loads(page, url, script, secure):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(url)
    page.evaluate("window.board = navigator.clipboard")
    if not secure:
        page.evaluate("delete Navigator.prototype.clipboard")
    script.text = f"</think>{ANSWER}"
    ask(page, "Go")
    expect(page.locator(".turn.done h1")).to_have_text("Plan")
    expect(page.locator("ol[start='3'] strong")).to_have_text("Bold")
    expect(page.locator("td").last).to_have_css("text-align", "right")
    links = page.locator(".answer a").evaluate_all("links => links.map(each => each.href)")
    assert links == ["https://example.com/a", "http://127.0.0.1:9/c.png"]
    assert page.locator(".answer :is(img, style, iframe, b)").count() == 0
    page.evaluate("board.writeText('')")
    copier = page.get_by_role("button", name="Copy")
    copier.evaluate(NOTE_NEXT_LABEL)
    copier.click()
    assert page.evaluate("nextLabel") == "Copied"
    assert page.evaluate("board.readText()") == 'def f():\n    return "<b>"'
    ask(page, "More")
    eventually(lambda: "More" in script.prompt)
    assert ANSWER.strip() in script.prompt


def test_a_double_click_asks_once_and_a_late_stop_sends_nothing(page, url, script):
    page.goto(url)
    script.held, script.text = True, "</think>Yes."
    page.get_by_label("Message").fill("\n    indented()\nnot_indented()\n")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#turns .note")).to_contain_text("reading the conversation")
    assert page.locator(".user").text_content() == "    indented()\nnot_indented()"
    eventually(lambda: script.client.open)
    page.get_by_label("Message").fill("Draft")
    page.keyboard.press("Enter")
    expect(page.locator("#hint")).to_contain_text("Wait for the answer")
    stop = page.get_by_role("button", name="Stop").bounding_box()
    script.answer(script.request)
    expect(page.locator(".turn.done .answer")).to_have_text("Yes.")
    page.mouse.click(stop["x"] + 9, stop["y"] + 9)
    expect(page.get_by_label("Message")).to_have_value("Draft")
    assert (page.locator(".turn").count(), script.aborted) == (1, [])


def test_a_failed_question_is_marked_and_can_be_sent_again_and_a_reload_keeps_everything(page, url, script):
    page.goto(url)
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief.")
    script.text = "Hm.</think>*First*"
    ask(page, "One")
    expect(page.locator(".turn.done")).to_have_count(1)
    hold(page, script, "Two")
    page.get_by_label("Message").fill("Draft")
    script.finish = "failed"
    script.answer(script.request)
    expect(page.locator(".turn.failed")).to_contain_text("will not see this turn")

    page.reload()
    expect(page.locator(".turn.done em")).to_have_text("First")
    expect(page.get_by_label("Message")).to_have_value("Draft")
    expect(page.locator("#send")).to_be_enabled()
    script.held, script.finish = False, "stop"
    for script.text in "</think>Second", "</think>Better":
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".turn.done .answer")).to_have_text(["First", script.text.removeprefix("</think>")])
    counts = [script.prompt.count(text) for text in ("Be brief.", "One", "*First*", "Two", "Second", "Draft")]
    assert counts == [1, 1, 1, 1, 0, 0]

    hold(page, script, "Three")
    page.reload()
    expect(page.locator(".turn.failed .user")).to_have_text("Three")


def test_a_full_context_is_said_in_view_and_offers_a_new_chat(page, url, script):
    page.goto(url)
    script.text, script.burst = "</think>" + "1\n\n" * 1000, 500
    ask(page, "Count")
    expect(page.locator(".turn.done")).to_have_count(1)
    ask(page, question := "2" * 3000)
    expect(page.locator("#turns .error")).to_contain_text("filled the model's context")
    expect(page.locator("#turns .error")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Start a new chat").click()
    expect(page.get_by_label("Message")).to_have_value(question)
    assert page.locator(".turn").count() == 0


def test_a_slow_prompt_has_its_true_rate_between_its_steps(page, url, script, http):
    def poll_after(seconds, **load):
        script.client.dispatch(Updates([], Load(running=1, **load)))
        page.clock.set_fixed_time(1000 + seconds)
        page.evaluate("refresh()")
        return page.locator("#figures div", has_text="tokens/s read").locator("dd").text_content()

    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.goto(url)
    expect(page.locator("#traffic")).to_be_visible()
    assert poll_after(1, reading=True) == "\N{HORIZONTAL ELLIPSIS}"
    assert [poll_after(at, reading=True, read_tokens=1750, read_seconds=3.5) for at in (4, 5, 6, 7)] == ["500"] * 4
    assert "flashover_prompt_tokens_total 1750.0" in http.get("/metrics").text
    assert [poll_after(at, read_tokens=3500, read_seconds=7) for at in (8, 9)] == ["500", "0"]
    expect(page.locator("#reading-top")).to_have_text("up to 500 tokens/s")
    assert page.locator("#reading").get_attribute("points").split()[1:3] == ["292.0,1.0", "295.0,1.0"]


def test_a_lost_server_is_said_and_its_figures_go(page, api, script):
    with serving(api, root_path="/llm") as (_, port):
        page.goto(f"http://127.0.0.1:{port}/llm")
        expect(page.locator("#figures")).to_be_visible()
        hold(page, script, "One")
        script.answer(script.request)
        expect(page.locator(".turn.done")).to_have_count(1)
    page.evaluate("ask('Two')")  # before the next poll has found the server gone
    expect(page.locator("#turns .error")).to_contain_text("connection to the server was lost")
    expect(page.locator("#failure")).to_have_text("The server does not answer.")
    assert page.locator("aside section:visible").count() == 0


def test_images_are_pasted_dropped_and_chosen(page, server):
    page.add_init_script(f"sessionStorage.setItem('key', '{server.key}')")
    page.goto(server.url)
    give = """([kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
        const options = { bubbles: true, clipboardData: data, dataTransfer: data };
        const Kind = kind === "paste" ? ClipboardEvent : DragEvent;
        document.body.dispatchEvent(new Kind(kind, options));
    }"""
    for kind, colour in ("paste", "red"), ("drop", "blue"), ("choose", "green"):
        data = saved(Image.new("RGB", (300, 200), colour))
        if kind == "choose":
            page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": data})
        else:
            page.evaluate(give, [kind, list(data)])
        expect(page.locator("#attached img")).to_have_count(1)
        ask(page, "What colour is this?")
        expect(page.locator(".answer").last).to_have_text(f"The picture is {colour}.")
    expect(page.locator("#send")).to_be_enabled()
    page.reload()
    expect(page.locator(".user img")).to_have_count(3)


def attach(page, size):
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": bytes(size)})
    expect(page.locator("#attached img")).to_have_count(1)


def test_a_reload_loses_only_the_images_that_the_browser_has_no_room_for(page, url, script):
    page.goto(url)
    attach(page, 5_000_000)
    ask(page, "Photo")
    expect(page.locator(".turn.failed")).to_have_count(1)  # this server has no tower
    attach(page, 100)
    page.get_by_label("Message").fill("Draft")
    page.reload()
    expect(page.locator(".user")).to_contain_text("too large for the browser")
    expect(page.get_by_label("Message")).to_have_value("Draft")
    expect(page.locator("#attached img")).to_have_count(1)
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".turn.done")).to_have_count(1)
    assert "through a reload.]\n\nPhoto" in script.prompt


def test_a_chat_that_has_outgrown_a_request_offers_a_new_one(page, url, script, monkeypatch):
    monkeypatch.setattr(request_limits, "BODY_BYTES", 1000)
    page.goto(url)
    ask(page, "Hi")
    attach(page, 1000)
    ask(page, "Photo")
    expect(page.locator(".turn.failed")).to_contain_text("This chat and its images are more than the server takes")
    page.get_by_role("button", name="Start a new chat").click()
    expect(page.get_by_label("Message")).to_have_value("Photo")
    expect(page.locator("#attached img")).to_have_count(1)
