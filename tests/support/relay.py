"""A hop on loopback that records what clients send: plain, ending TLS, or as a CONNECT proxy."""

import socket
import socketserver
import threading
from contextlib import suppress


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        relay.sent.append(record := bytearray())
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target)) as upstream:
            if relay.tls:
                client = relay.tls.wrap_socket(client, server_side=True)
            if relay.proxy:
                while not record.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
                    record += byte
                client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            threading.Thread(
                target=_copy, args=(upstream, client, bytearray()), daemon=True
            ).start()
            _copy(client, upstream, record)


def _copy(source, target, record):
    with suppress(OSError):
        while data := source.recv(65536):
            record += data
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url, *, tls=None, proxy=False):
        """Everything goes to the loopback port of `url`."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.tls, self.proxy = int(url.rsplit(":", 1)[1]), tls, proxy
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.sent = []  # for each connection

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
