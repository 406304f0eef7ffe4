"""An HTTP server that answers as told."""

import http.server
import threading
import urllib.request

_TEXT = {"Content-Type": "text/plain; version=0.0.4"}


class StandIn(http.server.ThreadingHTTPServer):
    """`answer(request)` gives a body, or (status, body), or (status, body, headers)."""

    request_queue_size = 128

    def __init__(self, answer, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.answer, self.requests, self.port = answer, [], self.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        answer = self.server.answer(self)
        status, body, *headers = (200, answer) if isinstance(answer, bytes) else answer
        self.send_response(status)
        for header in {**_TEXT, "Content-Length": len(body), **dict(*headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def forward(server, path):
    with urllib.request.urlopen(server.url + path, timeout=60) as response:
        return response.read()
