"""Servers on loopback: one that answers as a test says, and relays that put a fault in front of a real llama.cpp."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

LENIENT = {"chat_parser": '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'}
"""Without it, llama.cpp answers 500 when a text is not UTF-8."""


@contextmanager
def answering(answer):
    """`answer(path, body, headers)` gives a document, or (status, document, headers); None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (found := answer(self.path, json.loads(data) if data else None, self.headers)) is None:
                return
            status, document, headers = found if isinstance(found, tuple) else (200, found, {})
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((document if isinstance(document, str) else json.dumps(document)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that has timed out is gone
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward(url, path, body):
    status, text = forward_text(url, path, body)
    return status, json.loads(text)


def forward_text(url, path, body):
    with requests.Session() as session:
        session.trust_env = False
        reply = session.request("GET" if body is None else "POST", url + path, json=body, timeout=60)
    return reply.status_code, reply.content.decode()


def relay(url, before=lambda body: None, after=lambda reply, sent: None, openai=True):
    """`before` edits the body of each completion, and `after` its reply. With `openai`, only /v1 is served."""

    def answer(path, body, _):
        if openai and not path.startswith("/v1/"):
            return 404, "Not Found", {}
        if path != ("/v1/completions" if openai else "/completion"):
            return *forward(url, path, body), {}
        sent = dict(body)
        before(body)
        status, reply = forward(url, path, body | (LENIENT if openai else {}))
        for each in (reply if isinstance(reply, list) else [reply]) if status == 200 else []:
            after(each, sent)
        return status, reply, {}

    return answering(answer)


def text_alone(reply, _):
    reply["choices"][0]["logprobs"] = None


def texts_for_ids(reply, _):
    """The layout of OpenAI's own completions: each token by its text, and numbers to 4 decimals."""
    choice = reply["choices"][0]
    entries = (choice["logprobs"] or {}).get("content", [])
    choice["logprobs"] = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [round(entry["logprob"], 4) for entry in entries],
        "top_logprobs": [
            {each["token"]: round(each["logprob"], 4) for each in reversed(entry["top_logprobs"])} for entry in entries
        ],
    }


def cut_long_prompts(body):
    if isinstance(body["prompt"], list) and len(body["prompt"]) > 128:
        body["prompt"] = body["prompt"][-66:]


def cut_long_texts(body):
    if isinstance(body["prompt"], str):
        body["prompt"] = body["prompt"][-300:]


def no_counts(reply, _):
    del reply["usage"]
