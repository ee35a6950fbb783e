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
it (`visitors`). docs/sign-in-rules.md lists what each step must refuse.

A new identity provider is a `providers.Provider`, chosen by name in `login`. One that
speaks OpenID Connect needs no code.
"""
