"""A scripted server that wants OAuth, for `tests.client.website` to serve."""

import hashlib
from base64 import b64decode, urlsafe_b64encode
from urllib.parse import urlencode


class Provider:
    """A protected server that is its own issuer. Its refresh tokens work once."""

    def __init__(self):
        self.path = "/mcp"
        self.grants = []
        self.valid = set()
        self.lifetime = 3600
        self.sign_ins = 0
        self.denies = False
        self.is_down = False
        self.registrations = 0
        self.refresh_error = "invalid_grant"
        self.allowed = {"read"}  # of the scopes that are asked for
        self.needed = "read"
        self.refuses_offline = False
        self.named = None  # the authorization server, if not itself
        self.metadata = {}
        self.forms = []
        self.scopes = {"read"}  # of the latest sign-in

    def respond(self, visit):
        origin = visit.server.origin
        if "oauth-protected-resource" in visit.place:
            servers = {"authorization_servers": [self.named or origin]}
            visit.answer(200, {"resource": origin + self.path, **servers})
        elif "oauth-authorization-server" in visit.place:
            metadata = {"issuer": origin, "code_challenge_methods_supported": ["S256"]}
            for name in ("authorization", "token", "registration", "revocation"):
                metadata[f"{name}_endpoint"] = f"{origin}/{name}"
            visit.answer(503 if self.is_down else 200, metadata | self.metadata)
        elif visit.place == "/registration":
            self.registrations += 1
            visit.answer(201, {"client_id": "registered"})
        elif visit.place == "/revocation":
            self.valid.remove(visit.fields["token"])
            visit.answer(200)
        elif visit.place == "/authorization":
            self.authorize(visit)
        elif visit.place == "/token":
            self.issue(visit)
        elif visit.headers.get("Authorization", "")[7:] in self.valid:
            if visit.method == "tools/list":
                visit.result({"tools": []})
            elif self.needed in self.scopes:
                visit.as_modern_server()
            else:
                challenge = f'Bearer error=insufficient_scope, scope="{self.needed}"'
                visit.answer(403, WWW_Authenticate=challenge)
        else:
            visit.answer(401, WWW_Authenticate='Bearer scope="read"')

    def authorize(self, visit):
        self.sign_ins += 1
        self.valid.add(visit.fields["code_challenge"])
        fields = {"state": visit.fields["state"], "code": "code"}
        asked = visit.fields["scope"].split()
        self.scopes = self.allowed.intersection(asked)
        if self.refuses_offline and "offline_access" in asked:
            fields["error"] = "invalid_scope"
        if self.denies:
            fields["error"] = "access_denied"
        visit.answer(
            302, Location=f"{visit.fields['redirect_uri']}?{urlencode(fields)}"
        )

    def issue(self, visit):
        if self.is_down:
            return visit.answer(503)
        kind = visit.fields["grant_type"]
        self.forms.append(visit.fields)
        if kind == "authorization_code":
            digest = hashlib.sha256(visit.fields["code_verifier"].encode()).digest()
            proof = urlsafe_b64encode(digest).decode().rstrip("=")
        elif kind == "refresh_token":
            proof = visit.fields["refresh_token"]
        elif "client_assertion" in visit.fields:
            proof = "signed"  # The test checks the signature.
            self.valid.add(proof)
        else:
            proof = b64decode(visit.headers["Authorization"][6:]).decode()
            self.valid.add("robot:s3%3Acret")
        if proof not in self.valid:
            return visit.answer(400, {"error": self.refresh_error})
        self.valid.remove(proof)
        self.grants.append(kind)
        tokens = {
            name: f"{name}-{len(self.grants)}"
            for name in ("access_token", "refresh_token")
        }
        self.valid.update(tokens.values())
        return visit.answer(
            200, {**tokens, "expires_in": self.lifetime, "scope": " ".join(self.scopes)}
        )

    def revoke(self, kind):
        self.valid = {token for token in self.valid if not token.startswith(kind)}
