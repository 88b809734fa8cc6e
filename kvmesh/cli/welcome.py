"""What `serve` prints once the mesh is ready."""

import json
import shlex
from typing import Any

from kvmesh.cli.remote import Remote
from kvmesh.errors import Failure
from kvmesh.logs import log
from kvmesh.network import dialable, join_address
from kvmesh.settings import RouterSettings

_TEXT = """
kvmesh is serving {model}
  OpenAI API  {url}
  gRPC        {target}

Try:
  curl {url}/{route} -H 'Content-Type: application/json' -d {body}
  grpcurl -plaintext -d {request} {target} kvmesh.v1.Inference/Generate

Ctrl-C stops it."""


def welcome(router: RouterSettings, sample_prompt: str) -> None:
    host = dialable(router.host)
    target = join_address(host, router.grpc_port)
    remote, text = Remote(target), sample_prompt or "Hello"
    try:
        model = remote.model()
        body: dict[str, Any] = {"prompt": text if model.has_tokenizer else [1, 2, 3]}
        if model.has_chat_template:
            body = {"messages": [{"role": "user", "content": text}]}
        request = body if model.has_tokenizer else {"token_ids": body["prompt"]}
        limit = {"max_tokens": min(64, model.max_model_len // 4)}
        if sample_prompt:
            print(f"\n> {sample_prompt}", flush=True)
            remote.print_answer(**request, **limit, temperature=0)
    except Failure as error:
        log.warning("%s", error)
        return
    text = _TEXT.format(
        model=model.name,
        url=f"http://{join_address(host, router.http_port)}/v1",
        target=target,
        route="chat/completions" if model.has_chat_template else "completions",
        body=shlex.quote(json.dumps({"model": model.name, **body, **limit})),
        request=shlex.quote(json.dumps({**request, **limit})),
    )
    print(text, flush=True)
