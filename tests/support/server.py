"""A scripted OpenAI-compatible server on loopback, which answers from the pixels it is sent."""

import base64
import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from mcbm.data.drawn import COLOURS


def colour_of(image):
    pixels = np.asarray(image)[::8, ::8].reshape(-1, 3).astype(float)
    vivid = pixels[np.ptp(pixels, axis=1) > 0.4 * pixels.max(1).clip(60)]
    if not len(vivid):
        return None
    known = np.array(list(COLOURS.values()), dtype=float)
    nearest = (vivid @ (known / np.linalg.norm(known, axis=1, keepdims=True)).T).argmax(1)
    return list(COLOURS)[np.bincount(nearest).argmax()]


def completion(text, finish="stop", refusal=None, tokens=900):
    message = {"role": "assistant", "content": text, "refusal": refusal}
    usage = {"prompt_tokens": tokens, "completion_tokens": 20}
    return 200, {
        "choices": [{"index": 0, "finish_reason": finish, "message": message}],
        "usage": usage,
    }


def failure(status, message, kind=None, code=None):
    return status, {"error": {"message": message, "type": kind, "code": code}}


class Call:
    def __init__(self, body, headers):
        self.body, self.headers = body, headers
        parts = body["messages"][0]["content"]
        self.text = " ".join(part.get("text", "") for part in parts)
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        self.images = [Image.open(io.BytesIO(base64.b64decode(u.split(",")[1]))) for u in urls]
        self.identity = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        grid = re.search(r"grid of (\d+) photos", self.text)
        self.cells = int(grid[1]) if grid else 0
        self.naming = "Name the feature" in self.text

    def truthful(self):
        tokens = len(self.text) // 4 + 765 * len(self.images)
        if '{"names"' in self.text:
            names = [f"{colour} paint" for colour in filter(None, [colour_of(self.images[0])])]
            return completion(json.dumps({"names": names}), tokens=tokens)
        if self.naming:
            return completion(f"{colour_of(self.images[0])} paint", tokens=tokens)
        if not self.images:
            return completion("\n".join(f"- {colour} paint" for colour in COLOURS), tokens=tokens)
        wanted, sheet = re.search(r'(?:concept|show) "(\w+)', self.text)[1], self.images[-1]
        if not self.cells:
            return completion("Yes." if colour_of(sheet) == wanted else "No.", tokens=tokens)
        columns = sheet.width // 224
        corners = [(n % columns * 224, n // columns * 224) for n in range(self.cells)]
        answers = [colour_of(sheet.crop((x, y, x + 224, y + 224))) == wanted for x, y in corners]
        return completion(json.dumps({"answers": answers}), tokens=tokens)


class Server(ThreadingHTTPServer):
    """`script(call)` may return a (status, body) to send in place of the truthful one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda call: None
        self.calls, self.lock = [], threading.Lock()
        self.has_embeddings, self.in_flight, self.most_in_flight = True, 0, 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that was killed, or that hung up on a long reply, is no error."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/embeddings"):
            vectors = [[float(colour in text) for colour in COLOURS] for text in body["input"]]
            data = [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]
            embedded = 200, {"data": data, "usage": {"prompt_tokens": 10}}
            status, reply = embedded if server.has_embeddings else failure(404, "Not found")
        else:
            call = Call(body, self.headers)
            with server.lock:
                server.calls.append(call)
                server.in_flight += 1
                server.most_in_flight = max(server.most_in_flight, server.in_flight)
            status, reply = server.script(call) or call.truthful()
            with server.lock:
                server.in_flight -= 1
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "20")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
