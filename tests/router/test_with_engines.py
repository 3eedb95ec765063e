"""Both routers in front of three demo servers, as the three protocols' own clients use them."""

from collections import Counter
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests.launch.running import SMALL, Server
from tests.router.routers import PORT, address, running

pytestmark = pytest.mark.slow

KEY = "the-key"
OPENING = 9  # the tokens of "<|im_start|>assistant\n<think>\n\n</think>\n\n"
SYSTEM = "You are a helpful assistant. Answer each question in one short sentence, and be polite. " * 4


class Chat:
    """One conversation. `ask` streams a turn, and returns the prompt's tokens and how many of them were reused."""

    def __init__(self, number, clients):
        self.number, self.clients, self.messages = number, clients, []

    def ask(self, router, question):
        self.messages.append({"role": "user", "content": question})
        protocol = (self._chat, self._responses, self._messages)[self.number // 10]
        pieces, prompt, reused = protocol(*self.clients[router])
        assert len(pieces) > 1
        self.messages.append({"role": "assistant", "content": "".join(pieces)})
        return prompt, reused

    def _chat(self, client, _):
        messages = [{"role": "system", "content": SYSTEM}, *self.messages]
        more = {"stream_options": {"include_usage": True}, "reasoning_effort": "none", "max_tokens": 3}
        *chunks, last = client.chat.completions.create(model="demo", messages=messages, stream=True, **more)
        pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
        return pieces, last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens

    def _responses(self, client, _):
        more = {"instructions": SYSTEM, "reasoning": {"effort": "none"}, "max_output_tokens": 3}
        *events, last = client.responses.create(model="demo", input=self.messages, stream=True, **more)
        pieces, usage = (
            [each.delta for each in events if each.type == "response.output_text.delta"],
            last.response.usage,
        )
        return pieces, usage.input_tokens, usage.input_tokens_details.cached_tokens

    def _messages(self, _, claude):
        more = {"system": SYSTEM, "thinking": {"type": "disabled"}, "max_tokens": 3}
        with claude.messages.stream(model="demo", messages=self.messages, **more) as stream:
            pieces, usage = list(stream.text_stream), stream.get_final_message().usage
        return pieces, usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def stored_responses_are_found(clients, routers):
    """Every use changes routers. A first turn goes to each replica in turn, so no other rule could find them all."""
    brief = {"model": "demo", "reasoning": {"effort": "none"}, "max_output_tokens": 2}
    firsts = [clients[0].responses.create(input=f"My code is {number}.", **brief) for number in range(6)]
    assert len({first.id[:13] for first in firsts}) == 3
    routers.wait_until_they_agree()
    for first in firsts[::-1]:
        second = clients[1].responses.create(input="What is my code?", previous_response_id=first.id, **brief)
        reference = {"type": "item_reference", "id": second.output[0].id}
        clients[0].responses.create(input=[reference, {"role": "user", "content": "Hello!"}], **brief)
        assert clients[1].responses.retrieve(second.id).output_text == second.output_text
        assert len(clients[0].responses.input_items.list(second.id).data) == 3
        clients[1].responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            clients[0].responses.retrieve(first.id)


def test_conversations_spread_return_to_their_cache_and_outlive_a_replica():
    hosts, flags = [address() for _ in range(3)], [*SMALL, "--speculative-tokens", 0, "--port", PORT]
    with ExitStack() as stack:
        routers = stack.enter_context(running(hosts))
        servers = [stack.enter_context(Server(*flags, "--host", host, key=KEY)) for host in hosts]
        clients = [
            (
                openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0),
                anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0),
            )
            for url in routers.urls
        ]
        for server in servers:
            server.ready()
        routers.wait_for(3)
        with pytest.raises(openai.AuthenticationError):
            clients[0][0].with_options(api_key="wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            clients[1][1].with_options(api_key="wrong").models.list()

        chats, prompts = [Chat(number, clients) for number in range(30)], {}

        def turn(number, question):
            """Each conversation changes routers at every turn. Return the share that reused all the last prompt."""
            hits = 0
            for chat in sorted(chats, key=lambda chat: (chat.number * (6 * number + 1)) % 31):
                prompt, reused = chat.ask((chat.number + number) % 2, question.format(1000 + 37 * chat.number))
                # The engine's snapshot is before the answer's opening, which the next prompt spells differently.
                hits += reused >= prompts.get(chat, 0) - OPENING
                prompts[chat] = prompt
            routers.wait_until_they_agree()
            return hits / len(chats)

        turn(0, "My password is {}. Please remember it for me, because I will ask you for it later on.")
        shares = Counter({each.url: each.metric("requests_total", reason="length") for each in servers})
        later = [turn(1, "What is the capital of France?"), turn(2, "What is my password?")]
        print(f"conversations: {list(shares.values())}, later turns that reused the whole prompt: {later}")
        assert shares.total() == 30 and min(shares.values()) >= 6 and min(later) >= 0.9

        stored_responses_are_found([client for client, _ in clients], routers)

        servers[0].process.kill()  # the next turn begins before any router has noticed
        moved = turn(3, "What is the capital of Italy?")
        settled = turn(4, "What is the capital of Japan?")
        print(f"after a loss: {moved}, and a turn later: {settled}")
        assert moved >= 0.9 * (1 - shares[servers[0].url] / 30) and settled >= 0.9
