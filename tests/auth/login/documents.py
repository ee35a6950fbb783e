"""A site on loopback that publishes clients' metadata documents, over TLS."""

import json
import select
import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        # Each handshake in its own thread, or one left unfinished stops the site.
        self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        self.host = f"localhost:{self.server_port}"
        self.pages, self.requests = {}, []
        self.answering = threading.Event()
        self.answering.set()

    def publish(self, redirect, path="/client.json", status=200, headers=(), **changes):
        """Gives the document's URL, which is the client's id."""
        url = f"https://{self.host}{path}"
        document = {
            "client_id": url,
            "client_name": "Desk",
            "redirect_uris": [redirect],
        }
        self.pages[path] = status, dict(headers), json.dumps(document | changes)
        return url

    def handle_error(self, request, client_address):
        """A client that gave up is no error."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["host"], self.path))
        self.server.answering.wait()
        status, headers, body = self.server.pages.get(self.path, (404, {}, ""))
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@contextmanager
def running_site(certificate):
    with Site(certificate) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.answering.set()
            site.shutdown()


class Tunnel(BaseHTTPRequestHandler):
    """An egress proxy that leads to the one site, whatever it is asked for."""

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        with socket.create_connection(self.server.site_address) as site:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {site: self.connection, self.connection: site}
            while ready := select.select(list(other), [], [], 10)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                other[ready[0]].sendall(data)


@contextmanager
def running_proxy(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        proxy.site_address, proxy.tunnels = site.server_address, []
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
