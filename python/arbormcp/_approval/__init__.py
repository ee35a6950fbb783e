"""The approval page: asks the user in a browser, when the client cannot be asked.

`extension` decides who can be reached, and loads the rest when a page is
needed. `asker` keeps a call waiting on a `page`, whose form is made by `fields`. On
stdio, a browser opens the page on loopback. Under `Login`, the user follows a link,
and `links` carries each visit to the worker that has the call.
"""
