"""A moto server, which mocks S3, EC2 and IAM, and a server for the image parameters and quotas that moto lacks."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support.studies import wait_until

_CREATE_BUCKET_SCRIPT = "import boto3; boto3.client('s3').create_bucket(Bucket='studies')"


@dataclass
class MockAws:
    environment: dict
    log_path: Path

    def read_requests(self):
        return self.log_path.read_text().splitlines()


@contextmanager
def start_mock_aws(directory, host="127.0.0.1", command_prefix=()):
    """Start a server with the bucket `studies`. `command_prefix` runs a command in the server's network namespace."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    mock = MockAws(environment, directory / "moto.log")
    with mock.log_path.open("w") as log_file:
        command = [*command_prefix, sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)]
        server = subprocess.Popen(command, stdout=log_file, stderr=log_file)
    try:
        wait_until(lambda: "Running on" in mock.log_path.read_text(), while_running=server)
        variables = [f"{name}={value}" for name, value in environment.items()]
        subprocess.run([*command_prefix, "env", *variables, sys.executable, "-c", _CREATE_BUCKET_SCRIPT], check=True)
        yield mock
    finally:
        server.kill()
        server.wait()


class _AccountHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "QuotaCode" in request:
            name, value = self.server.quotas[request["QuotaCode"]]
            status, response = 200, {"Quota": {"QuotaName": name, "Value": value}}
        elif self.server.allows_ssm:
            status, response = (
                200,
                {"Parameters": [{"Name": name} for name in request["Names"]], "InvalidParameters": []},
            )
        else:
            status, response = 400, {"__type": "AccessDeniedException", "message": "not authorized"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def start_mock_account():
    """Yield a server for SSM and Service Quotas. Its `quotas` and `allows_ssm` start as those of a new account."""
    with HTTPServer(("127.0.0.1", 0), _AccountHandler) as server:
        server.allows_ssm = False
        server.quotas = {"L-3819A6DF": ("All G and VT Spot", 0.0), "L-34B43A08": ("All Standard Spot", 5.0)}
        url = f"http://127.0.0.1:{server.server_port}"
        server.environment = {"AWS_ENDPOINT_URL_SSM": url, "AWS_ENDPOINT_URL_SERVICE_QUOTAS": url}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
