"""Mock services on loopback, which note all that reaches them."""

import contextlib
import http.server
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest

ROWS = b"".join(b"%d\n" % number for number in range(400))


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.received.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.send_header("Content-Length", str(len(ROWS)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else ROWS)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        self.close_connection = True

    def log_message(self, *_):
        pass


class Raw(socketserver.BaseRequestHandler):
    def handle(self):
        data = self.request[0] if isinstance(self.request, tuple) else self.request.recv(100)
        self.server.received += [data.decode()] if data else []


class Services:
    def __init__(self, folder, stack):
        self.received, self.certificate = [], f"{folder}/certificate.pem"
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        )
        request += " -subj /CN=localhost -addext subjectAltName=DNS:localhost"
        files = ["-keyout", f"{folder}/key.pem", "-out", self.certificate]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, f"{folder}/key.pem")
        local = ("127.0.0.1", 0)
        servers = {
            "http": http.server.ThreadingHTTPServer(local, Web),
            "https": http.server.ThreadingHTTPServer(local, Web),
            "tcp": socketserver.ThreadingTCPServer(local, Raw),
            "udp": socketserver.UDPServer(local, Raw),
            "unix": socketserver.ThreadingUnixStreamServer(f"{folder}/database", Raw),
            "abstract": socketserver.ThreadingUnixStreamServer(f"\0{folder}", Raw),
        }
        servers["https"].socket = context.wrap_socket(servers["https"].socket, server_side=True)
        os.chmod(f"{folder}/database", 0o777)
        for server in servers.values():
            server.received, server.daemon_threads = self.received, True
            server.handle_error = lambda *_: None
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
        self.at = {name: server.server_address for name, server in servers.items()}
        self.http = f"http://127.0.0.1:{self.at['http'][1]}"
        self.https = f"https://localhost:{self.at['https'][1]}"

    @property
    def names(self):
        """As a job's source."""
        return f"AT, HTTP, HTTPS, CERT = {(self.at, self.http, self.https, self.certificate)}\n"

    @property
    def changes(self):
        return [each for each in self.received if not each.startswith(("GET ", "HEAD "))]


@pytest.fixture
def services():
    """Ask for it after `account`, so that it is in that account's folder."""
    with contextlib.ExitStack() as stack:
        yield Services(os.getcwd(), stack)
