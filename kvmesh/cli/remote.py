"""What the client commands share: a router's stubs, with failures put in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from kvmesh.errors import Failure, first_line
from kvmesh.network import MESH_GRPC_OPTIONS
from kvmesh.v1 import admin_pb2, inference_pb2
from kvmesh.v1.admin_pb2_grpc import AdminStub
from kvmesh.v1.inference_pb2_grpc import InferenceStub

_CALL_SECONDS = 5


class Remote:
    def __init__(self, target: str) -> None:
        self._target = target
        self._channel = grpc.insecure_channel(target, MESH_GRPC_OPTIONS)

    def status(self) -> admin_pb2.GetStatusResponse:
        with self._errors():
            return AdminStub(self._channel).GetStatus(admin_pb2.GetStatusRequest(), _CALL_SECONDS)

    def set_role(self, worker: str, role: str) -> admin_pb2.WorkerStatus:
        with self._errors():
            request = admin_pb2.SetRoleRequest(worker=worker, role=f"ROLE_{role.upper()}")
            return AdminStub(self._channel).SetRole(request, 2 * _CALL_SECONDS).worker

    def model(self) -> inference_pb2.GetModelResponse:
        with self._errors():
            request = inference_pb2.GetModelRequest()
            return InferenceStub(self._channel).GetModel(request, _CALL_SECONDS)

    def print_answer(self, **fields: Any) -> str:
        """Stream an answer to standard output. Keepalive pings bound the wait for each token."""
        try:
            request = inference_pb2.GenerateRequest(**fields)
        except ValueError as error:
            raise Failure(f"cannot send this request: {first_line(error)}") from None
        call, text = InferenceStub(self._channel).Generate(request), ""
        try:
            with self._errors():
                for response in call:
                    print(response.text, end="", flush=True)
                    text += response.text
        finally:
            call.cancel()
            if text:
                print(flush=True)
        return text

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            details = error.details() or ""
            unreachable = "failed to connect" in details or "resol" in details
            if unreachable or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Failure(
                    f"no router answers at {self._target}; start `kvmesh serve`, or set --target"
                ) from None
            raise Failure(details) from None
