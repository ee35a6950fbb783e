"""`Login`: an authorization server that sends people on to their identity provider.

Toward MCP clients it issues its own tokens. Toward the provider it is one confidential
client, whose tokens never leave the server. `login` has the options, and `service`
puts the parts together for one run. The path of one sign-in:

1. A client gets a 401, reads our metadata, and registers (`backchannel`). Nothing is
   stored: its id is a signed record, or the URL of its metadata document (`clients`,
   `documents`).
2. The person's browser comes to `/oauth/authorize`, and is asked for consent
   (`browser`, `pages`). A cookie ties every later step to that browser.
3. On a yes it goes to the provider, and comes back to `/oauth/callback` with a code,
   which is traded for the person's identity (`round_trip`, `providers`).
4. `allow=` (or `rules`) gives the person's scopes. A grant is stored, encrypted, and
   the browser takes a code of ours back to the client (`grants`, `records`).
5. The client trades that at `/oauth/token` for a signed access token and refresh token.
6. A request's access token is opened, and its grant looked up, once per worker
   (`Service.principal_of`). Each refresh asks the provider and `allow=` again. When a
   grant ends, a broadcast makes all workers forget its tokens.

There are two shorter paths. A client may bring an identity assertion straight to step 5
(`assertions`). And a page of another feature uses step 3 alone, to learn who has opened
it (`visitors`).

A new identity provider is a `providers.Provider`, chosen by name in `login`. One that
speaks OpenID Connect needs no code.

The security rules, each of which has its tests in tests/auth/login:

1. PKCE with `S256` is required. The provider gets a verifier of its own.
2. Consent is asked before every visit to the provider. The page names the client, where
   it will return to, and both sets of scopes. Its form needs the browser's cookie.
3. A redirect URI must match exactly, but for the port on `127.0.0.1`, `[::1]` and
   `localhost`. It is HTTPS, HTTP on those hosts, or of a listed scheme, and in
   `redirect_uris` if that is set. A mismatch is never redirected, and no error sends
   anyone to a web site unasked.
4. The `state` sent to the provider is made after consent. It is encrypted, and works
   once, until five minutes after the consent page, with the browser's cookie. That is a
   `__Host-` one, except over plain HTTP on loopback.
5. A code works once, for 60 s, and only with its client, redirect URI, challenge and
   resource. A second use ends the sign-in. Redirects carry `iss`.
6. Refresh tokens rotate, and stay with their client. An old one ends the sign-in,
   except as a retry within 10 s. A sign-in lasts 30 days at most.
7. Access tokens last ten minutes, and only for `resource`. Revocation is broadcast to
   the workers. One that is cut off from the store honours a token that it has seen
   until that expires or the store is back.
8. The provider's tokens reach no client, claim or log. An ID token's signature, `iss`,
   `aud`, `exp` and `nonce` are checked. Userinfo must name the same `sub`, and cannot
   override the ID token.
9. Records are encrypted with AES-GCM, each tied to its name, and have a format version.
   Codes are stored as hashes, and this server's tokens not at all.
10. Clients' metadata documents and key sets are fetched from public addresses only, by
    connecting to the address that was checked, with no redirect, and no proxy but
    `documents_proxy`. A client whose document declares only `private_key_jwt` must sign
    each request for a token.
11. All that a client sends is shown as text. Pages load nothing, and cannot be framed
    or cached.
12. `allow` is required, and runs again at each refresh. It gets the present claims from
    GitHub, and from an OpenID provider that renews the ID token or has userinfo;
    otherwise those of the sign-in.
13. An assertion works once, and may last an hour at most. An identity assertion needs
    the `typ` `oauth-id-jag+jwt`, the signature of a trusted issuer, this server's
    issuer as its only `aud`, and the client's id; any `resource` must be this server.
    Without `MCP_STORE_URL`, one issued before the server started is refused.
14. A link to a person's page grants nothing. Whoever opens it signs in at the provider,
    must pass `allow`, and must be that person. The page takes forms only from its own
    origin, for ten minutes. An approval page that was shown within those takes its form
    until the question expires.
"""
