"""A loopback HTTP proxy that injects faults in front of rclone's S3 server.

The proxy is a process of its own, because a forked loader worker would keep a thread's sockets open.
"""

import http.client
import json
import random
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from itertools import cycle

ERROR_CODES = {403: "AccessDenied", 404: "NoSuchKey", 429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        fault = self.server.choose_fault(self.path)
        if fault == "reset":
            return self.reset_connection()
        if isinstance(fault, int):
            body = f"<Error><Code>{ERROR_CODES.get(fault, 'Unknown')}</Code><Message>injected</Message></Error>"
            return self.send(fault, [("Content-Length", len(body))], body.encode())
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        connection.request(self.command, self.path, headers=self.headers)
        response = connection.getresponse()
        body = response.read()
        connection.close()
        headers = [pair for pair in response.getheaders() if pair[0] not in ("Content-Length", "Transfer-Encoding")]
        headers.append(("Content-Length", response.getheader("Content-Length", len(body))))
        self.send(response.status, headers, body[: len(body) // 2] if fault else body)
        if fault == "reset in body":
            self.reset_connection()
        self.close_connection |= fault == "close in body"

    do_HEAD = do_GET

    def send(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        socket.close(self.connection.detach())
        self.close_connection = True


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.counts, self.generator = upstream_port, Counter(), random.Random(0)
        self.faults, self.rate, self.path_part, self.is_down = iter(()), 0, "", False
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def choose_fault(self, path):
        is_faulty = self.path_part in path and self.generator.random() < self.rate
        fault = "reset" if self.is_down else next(self.faults, None) if is_faulty else None
        self.counts[str(fault)] += 1
        return fault

    def handle_error(self, request, client_address):
        """Clients that disconnect are expected."""

    def start_outage(self, seconds):
        """Refuse new connections, and reset the open ones. The port stays bound, so nothing else can take it."""
        self.is_down = True
        self.shutdown()
        self.socket.close()
        self.socket = socket.socket()
        self.server_bind()
        threading.Timer(seconds, self.end_outage).start()

    def end_outage(self):
        self.is_down = False
        self.server_activate()
        self.serve_forever(0.02)


class FaultProxy:
    def __init__(self, process):
        self._process, self.port = process, int(process.stdout.readline())

    def inject(self, faults=(), rate=1.0, path_part="", outage_seconds=0):
        """Apply `faults` in turn to that fraction of the requests with `path_part`. Return the last setting's counts.

        A fault is an HTTP status, "reset", "reset in body" or "close in body".
        """
        print(
            json.dumps([faults, rate if faults else 0, path_part, outage_seconds]), file=self._process.stdin, flush=True
        )
        return Counter(json.loads(self._process.stdout.readline()))

    def make_profile(self, **options):
        """Return a Multi-Storage Client profile for the directory `bucket`."""
        options |= {"base_path": "bucket", "endpoint_url": f"http://127.0.0.1:{self.port}", "region_name": "us-east-1"}
        credentials = {"type": "S3Credentials", "options": {"access_key": "tester", "secret_key": "testing"}}
        return {"storage_provider": {"type": "s3", "options": options}, "credentials_provider": credentials}


@contextmanager
def serve_with_faults(directory):
    """Serve each subdirectory of `directory` as a bucket, and yield the `FaultProxy` in front of the server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server_command = ["rclone", "serve", "s3", "--config=", f"--addr=127.0.0.1:{port}", "--auth-key=tester,testing"]
    proxy_command = [sys.executable, "-P", __file__, str(port)]
    with (
        subprocess.Popen([*server_command, directory], stderr=subprocess.DEVNULL) as server,
        subprocess.Popen(proxy_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy,
    ):
        try:
            while not _is_listening(port):
                assert server.poll() is None, "rclone exited"
                time.sleep(0.05)
            yield FaultProxy(proxy)
        finally:
            server.kill()
            proxy.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _run_proxy(upstream_port):
    proxy = _Proxy(upstream_port)
    print(proxy.server_address[1], flush=True)
    for line in sys.stdin:
        faults, rate, path_part, outage_seconds = json.loads(line)
        proxy.faults, proxy.rate, proxy.path_part = cycle(faults), rate, path_part
        counts, proxy.counts = proxy.counts, Counter()
        if outage_seconds:
            proxy.start_outage(outage_seconds)
        print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    _run_proxy(int(sys.argv[1]))
