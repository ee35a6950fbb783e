"""An identity provider on loopback, which plays an OpenID one or GitHub."""

import base64
import hashlib
import json
import secrets
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.issuer import OPENID, Handler, Issuer

CLIENT_ID, CLIENT_SECRET = "our-app", "our secret/0123456789"


def challenge_of(verifier):
    digest = hashlib.sha256(verifier.encode()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def query_of(url):
    return dict(parse_qsl(urlsplit(str(url)).query))


class Provider(Issuer):
    """Its refresh tokens work once, as those of Okta, Auth0 and GitHub Apps do."""

    def __init__(self, port=0):
        super().__init__(port)
        self.RequestHandlerClass = ProviderHandler
        self.documents[OPENID] |= {
            "authorization_endpoint": self.origin + "/authorize?policy=ours",
            "token_endpoint": self.origin + "/token",
            "scopes_supported": ["openid", "email", "offline_access"],
        }
        self.person = {"sub": "ada"}  # overrides the claims of its ID tokens
        self.user = {"id": 583231, "login": "ada", "avatar_url": "https://a.example"}
        self.answer = {"expires_in": 3600}  # overrides its answers with tokens
        self.codes, self.refresh_tokens, self.access_tokens = {}, set(), []
        self.entrances, self.forms, self.secrets = [], [], []
        self.api = {}  # what it answers to the holder of an access token, by path
        self.refuses = lambda form: None  # gives the error for a request for tokens
        self.revoked = []

    def sign_in(self, url):
        """What a person's visit to `url` ends with: the way back to the server."""
        query, code = query_of(url), secrets.token_hex()
        assert url.startswith(self.origin) and query["client_id"] == CLIENT_ID
        self.entrances.append(query)
        self.codes[code] = query
        return f"{query['redirect_uri']}?code={code}&state={query['state']}"

    def tokens(self, form):
        self.forms.append(form)
        if error := self.refuses(form):
            return {"error": error}
        if (form["client_id"], form["client_secret"]) != (CLIENT_ID, CLIENT_SECRET):
            return {"error": "invalid_client"}
        asked = {}
        if form["grant_type"] == "refresh_token":
            if form["refresh_token"] not in self.refresh_tokens:
                return {"error": "invalid_grant"}
            self.refresh_tokens.remove(form["refresh_token"])
        else:
            asked = self.codes.pop(form["code"], {})
            sent = challenge_of(form["code_verifier"]), form["redirect_uri"]
            if sent != (asked.get("code_challenge"), asked.get("redirect_uri")):
                return {"error": "invalid_grant"}
        access, refresh = secrets.token_hex(), secrets.token_hex()
        claims = {"aud": CLIENT_ID, "nonce": asked.get("nonce"), "at_hash": "x"}
        id_token = self.token(**claims | self.person)
        self.access_tokens.append(access)
        self.refresh_tokens.add(refresh)
        self.secrets += access, refresh, id_token
        answer = {
            "access_token": access,
            "refresh_token": refresh,
            "id_token": id_token,
            **self.answer,
        }
        return {name: value for name, value in answer.items() if value is not None}


class ProviderHandler(Handler):
    def do_GET(self):
        if self.path.startswith("/authorize?"):
            self.send_response(303)
            self.send_header(
                "location", self.server.sign_in(self.server.origin + self.path)
            )
            self.send_header("content-length", "0")
            return self.end_headers()
        api = self.server.api | {"/api/v3/user": self.server.user}
        if self.path not in api:
            return super().do_GET()
        token = self.headers["authorization"].removeprefix("Bearer ")
        if token not in self.server.access_tokens:
            return self.reply(401, {"message": "Bad credentials"})
        self.reply(200, api[self.path])

    def do_DELETE(self):
        assert self.path == f"/api/v3/applications/{CLIENT_ID}/token"
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.revoked.append(json.loads(body)["access_token"])
        self.reply(503 if self.server.down else 200, {})

    def do_POST(self):
        provider = self.server
        body = self.rfile.read(int(self.headers["content-length"]))
        form = dict(parse_qsl(body.decode()))
        if "authorization" in self.headers:
            pair = base64.b64decode(self.headers["authorization"][6:]).decode()
            id, secret = map(unquote, pair.split(":"))
            form |= {"client_id": id, "client_secret": secret, "by": "basic"}
        provider.requests.append(self.path)
        provider.answering.wait()
        if provider.down:
            return self.reply(503, {})
        if self.path == "/revoke" and form["client_secret"] == CLIENT_SECRET:
            provider.revoked.append(form["token"])
            return self.reply(200, {})
        answer = provider.tokens(form)
        if self.headers["accept"] != "application/json":  # GitHub would send a form
            return self.reply(406, {})
        if "error" not in answer:
            return self.reply(200, answer)
        if self.path == "/login/oauth/access_token":  # GitHub reports errors with a 200
            return self.reply(200, {"error": "bad_refresh_token"})
        self.reply(400, answer)

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def running_provider(port=0):
    with Provider(port) as provider:
        threading.Thread(
            target=provider.serve_forever, args=[0.01], daemon=True
        ).start()
        try:
            yield provider
        finally:
            provider.answering.set()
            provider.shutdown()
