"""Getting and keeping the tokens that a protected server asks for.

The path of a first request, with any of the `auth=` objects:

1. `bearer.Bearer` sends it with the token that it has, if any, and gets a 401.
2. `discovery` follows the `WWW-Authenticate` challenge to the protected resource's
   metadata, and on to that of its authorization server, checking each URL.
3. The subclass gets a `grants.Grant`. `browser.BrowserLogin` runs the authorization
   code flow, waits for the browser at `callback`, and keeps the grant in `token_file`.
   The two in `credentials` need no person, and keep it in memory.
4. `Bearer` sends the request again. Later it renews the token before it ends, and signs
   in again when a 403 names scopes that the token lacks.

The requests themselves are made by `arbormcp._oauth`, which the server shares.
"""
