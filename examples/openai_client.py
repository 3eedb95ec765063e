"""Offer a tool to a running `flashover serve`, with the openai package: python examples/openai_client.py [URL]"""

import json
import sys

from openai import OpenAI

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def get_weather(city: str) -> str:
    return json.dumps({"city": city, "temperature": 12, "sky": "cloudy"})


client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
request = {
    "model": client.models.list().data[0].id,
    "tools": [{"type": "function", "function": WEATHER}],
    "temperature": 0,
}
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

message = client.chat.completions.create(messages=messages, **request).choices[0].message
if message.tool_calls:
    messages.append(message.model_dump())
    for call in message.tool_calls:
        print("Call:", call.function.name, call.function.arguments)
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    message = client.chat.completions.create(messages=messages, **request).choices[0].message
print("Answer:", message.content)
