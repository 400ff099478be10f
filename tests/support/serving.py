"""A small model behind the replies that llama.cpp, vLLM and SGLang give, by their source."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


def word(n):
    return f" w{n}"


def sampled(model, request):
    """For each new token: its id, and the likeliest tokens' log-probabilities by id."""
    random, ids, steps = torch.Generator().manual_seed(request["seed"]), [*request["prompt"]], []
    for _ in range(request["max_tokens"]):
        with torch.no_grad():
            output = model(torch.tensor([ids]), use_cache=False)
        log_p = output.logits[0, -1].log_softmax(-1)
        ids.append(int(log_p.exp().multinomial(1, generator=random)))
        values, indices = (t.tolist() for t in log_p.topk(request["logprobs"]))
        steps.append((ids[-1], float(log_p[ids[-1]]), dict(zip(indices, values, strict=True))))
    return steps


def completion(dialect, steps, request):
    choice = {"text": "".join(word(n) for n, _, _ in steps), "finish_reason": "length"}
    if dialect == "llama.cpp":

        def entry(n, logprob):
            return {"id": n, "token": word(n), "bytes": list(word(n).encode()), "logprob": logprob}

        choice["logprobs"] = {
            "content": [
                entry(n, x) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
                for n, x, top in steps
            ]
        }
    else:
        by_id = dialect == "vllm" and request.get("return_tokens_as_token_ids")
        name = "token_id:{}".format if by_id else "w{}".format
        # vLLM puts the token that it drew first, whether or not that is among the likeliest.
        tops = [({n: x} if dialect == "vllm" else {}) | top for n, x, top in steps]
        choice["logprobs"] = {
            "tokens": [name(n) for n, _, _ in steps],
            "top_logprobs": [{name(n): x for n, x in top.items()} for top in tops],
        }
        choice["token_ids"] = [n for n, _, _ in steps] if request.get("return_token_ids") else None
    return {"choices": [choice], "usage": {"completion_tokens": len(steps)}}


@contextmanager
def serving(model, dialect="vllm", change=lambda path, reply: reply):
    """Yields the URL, and a list of each request's path, headers and fields.

    `change` may alter a reply, or return a status, a body and headers in its place.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(None, {"data": [{"id": "tiny"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":
                text = request["content" if dialect == "llama.cpp" else "prompt"]
                return self.answer(request, {"tokens": [int(w[1:]) for w in text.split()]})
            return self.answer(request, completion(dialect, sampled(model, request), request))

        def answer(self, request, reply):
            seen.append((self.path, dict(self.headers), request))
            reply = change(self.path, reply)
            status, body, headers = (
                reply if isinstance(reply, tuple) else (200, json.dumps(reply), {})
            )
            self.send_response(status)
            for pair in headers.items():
                self.send_header(*pair)
            self.end_headers()
            with suppress(ConnectionError):  # The client may have given up.
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
