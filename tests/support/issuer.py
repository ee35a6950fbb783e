"""An authorization server on loopback: its metadata, its keys and its tokens."""

import json
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "https://mcp.example.com/mcp"
OPENID = "/.well-known/openid-configuration"
KEYS = "/keys/"


@cache
def private_key(name, algorithm="RS256"):
    if algorithm == "ES256":
        return ec.generate_private_key(ec.SECP256R1())
    if algorithm == "EdDSA":
        return ed25519.Ed25519PrivateKey.generate()
    return rsa.generate_private_key(65537, 1024 if name == "short" else 2048)


def public_key(name, algorithm="RS256", **fields):
    key = private_key(name, algorithm).public_key()
    return {
        **jwt.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True),
        "kid": name,
        **fields,
    }


def bearer(token):
    return {"authorization": f"Bearer {token}"}


class Issuer(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.origin = self.url = f"http://127.0.0.1:{self.server_port}"
        self.documents = {OPENID: {"issuer": self.url, "jwks_uri": self.origin + KEYS}}
        self.publish(public_key("first", alg="RS256"))
        self.requests = []
        self.headers = {}  # of the latest request
        self.down = False
        self.answering = threading.Event()
        self.answering.set()

    def publish(self, *keys):
        self.documents[KEYS] = {"keys": keys}

    def claims(self, **changes):
        claims = {
            "iss": self.url,
            "aud": AUDIENCE,
            "sub": "ada",
            "exp": int(time.time()) + 600,
            **changes,
        }
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, key="first", algorithm="RS256", header=None, **changes):
        header = {"kid": key} if header is None else header
        loaded = jwt.Key.load(private_key(key, algorithm), algorithm)
        return jwt.encode(self.claims(**changes), loaded, algorithm, header)

    def handle_error(self, request, client_address):
        """A client that gave up waiting is no error."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        issuer.requests.append(self.path)
        issuer.headers = self.headers
        issuer.answering.wait()
        document = issuer.documents.get(self.path)
        body = (
            document if isinstance(document, bytes) else json.dumps(document).encode()
        )
        self.send_response(503 if issuer.down else 404 if document is None else 200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def running_issuer():
    with Issuer() as issuer:
        threading.Thread(target=issuer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield issuer
        finally:
            issuer.answering.set()
            issuer.shutdown()
