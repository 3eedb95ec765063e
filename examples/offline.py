"""Run a model inside a Python program: python examples/offline.py [MODEL]"""

import sys

from flashover import Engine, SamplingParams

params = SamplingParams(temperature=0, max_tokens=200)

with Engine(sys.argv[1] if len(sys.argv) > 1 else "demo", max_model_len=2048) as engine:
    reply = engine.chat([{"role": "user", "content": "What is 17 + 25?"}], params)
    print("Thinking:", reply.reasoning)
    print("Answer:", reply.text)

    for piece in engine.stream_chat([{"role": "user", "content": "Who are you?"}], params):
        print(piece.text, end="", flush=True)
    print()
