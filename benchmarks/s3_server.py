"""moto's S3 server on loopback, with a log of its requests, an added delay, and a way to take it down."""

import logging
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    ranged: bool
    sent: int  # bytes


class S3Server:
    def __init__(self, delay: float = 0.0) -> None:
        from moto.server import DomainDispatcherApplication, create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.delay, self.requests, self.port = delay, list[Request](), 0
        self._app, self._server = DomainDispatcherApplication(create_backend_app), None
        self.start()

    @property
    def variables(self) -> dict[str, str]:
        """With these, a client talks to this server and looks for credentials nowhere else."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self) -> None:
        """Again after `stop`: on the same port, with the same objects."""
        from werkzeug.serving import make_server

        if not self._server:
            server: Any = make_server("127.0.0.1", self.port, self._answer, threaded=True)
            self._server, self.port = server, server.server_port
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            listening = server.socket.dup()
            server.shutdown()
            with suppress(OSError):  # or it would go on listening in forked loader workers
                listening.shutdown(socket.SHUT_RDWR)
            listening.close()
            server.server_close()

    def _answer(self, request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        time.sleep(self.delay)
        body = b"".join(self._app(request, respond))
        self.requests.append(
            Request(request["REQUEST_METHOD"], request["PATH_INFO"], "HTTP_RANGE" in request, len(body))
        )
        return [body]

    def upload(self, folder: Path, bucket: str) -> str:
        """Returns the address."""
        import boto3

        endpoint = self.variables["AWS_ENDPOINT_URL"]
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket=bucket)
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            client.put_object(Bucket=bucket, Key=path.relative_to(folder).as_posix(), Body=path.read_bytes())
        return f"s3://{bucket}"

    def bytes_sent(self, name: str = "") -> int:
        """Of the objects whose path has `name`."""
        found = (each for each in self.requests if each.path.endswith((".tar", ".parquet")) and name in each.path)
        return sum(each.sent for each in found if each.method == "GET")
