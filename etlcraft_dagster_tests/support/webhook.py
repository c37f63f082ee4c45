"""A webhook server on loopback that records the alerts posted to it."""

import json
import os
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest.mock import patch

from etlcraft_dagster_tests.support.processes import LOOPBACK


class WebhookServer(HTTPServer):
    """Responds with `status_code` and `headers`, and appends the JSON body to `messages` if that is 200.

    `on_request` is called before each response.
    """

    def __init__(self):
        super().__init__((LOOPBACK, 0), _RequestHandler)
        self.url = f"http://{LOOPBACK}:{self.server_port}/secret-path"
        self.status_code = 200
        self.headers = {"Location": "/redirected", "Retry-After": "0"}
        self.messages = []
        self.on_request = lambda: None


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.on_request()
        if self.server.status_code == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status_code)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        """Suppress the access log."""


@contextmanager
def start_webhook_server(project, **settings):
    """Yield a `WebhookServer`, after replacing the settings of `project` with its URL and `settings`."""
    with patch.dict(os.environ, no_proxy=LOOPBACK), WebhookServer() as server:
        project.write_settings(alerts={"webhook": server.url}, **settings)
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()
