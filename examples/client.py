"""kvmesh's own client, over gRPC: python examples/client.py [HOST:PORT]"""

import asyncio
import os
import sys

import kvmesh

TARGET = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
KEY = os.environ.get("KVMESH_API_KEY")

with kvmesh.Client(TARGET, api_key=KEY) as client:
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    for response in client.stream(chat, max_tokens=32, temperature=0):
        print(response.text, end="", flush=True)
    print(f"\n{response.usage.completion_tokens} tokens")

    chat = [{"role": "user", "content": "Is the sea salty?"}]
    [verdict] = client.generate(chat, structured_outputs={"choice": ["Yes", "No"]}, timeout=60)
    print("Salty:", verdict.text)


async def several_at_once() -> None:
    async with kvmesh.AsyncClient(TARGET, api_key=KEY) as client:
        starts = "Once upon a time", "In the beginning"
        calls = (client.generate(start, max_tokens=8, seed=1) for start in starts)
        for start, [answer] in zip(starts, await asyncio.gather(*calls), strict=True):
            print(repr(start + answer.text))


asyncio.run(several_at_once())
