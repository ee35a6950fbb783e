"""Connected accounts: the credentials that each person gives for other services.

The path of one, under `Login`:

1. A server names it, with a `CallerSecret` or a `CallerLogin` (`credentials`).
   `declared` finds those, for the check at start and for the page.
2. A request needs it, and `extension.Accounts` finds none in the person's `keyring`.
   So the caller gets a link, which only that person can open.
3. On the `page` they enter the secret, or go on to sign in at the server (`sign_in`).
4. The keyring seals it in the store, and tells every worker. The person's clients hear
   that their lists have changed.
5. Each use comes with a `Term`. When they replace or remove the account that ends, and
   the gateway closes the connections that were opened with it.
"""
