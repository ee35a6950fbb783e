"""Outbound HTTP.

`client` is the public face. It builds a request from `address`, `headers` and `bodies`,
and `sender` sees it through retries and redirects. A `backend` makes each exchange.
"""
