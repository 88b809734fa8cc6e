"""The Admin gRPC service."""

import grpc

from kvmesh.errors import InvalidRequest
from kvmesh.router.pools import Pools
from kvmesh.serving import errors_as_status
from kvmesh.v1 import admin_pb2

Context = grpc.aio.ServicerContext


class AdminFront:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools

    async def GetStatus(
        self, request: admin_pb2.GetStatusRequest, context: Context
    ) -> admin_pb2.GetStatusResponse:
        pools = self._pools
        return admin_pb2.GetStatusResponse(workers=pools.statuses(), guarantee=pools.guarantee())

    async def SetRole(
        self, request: admin_pb2.SetRoleRequest, context: Context
    ) -> admin_pb2.SetRoleResponse:
        async with errors_as_status(context):
            if request.role not in (admin_pb2.ROLE_PREFILL, admin_pb2.ROLE_DECODE):
                raise InvalidRequest("role must be ROLE_PREFILL or ROLE_DECODE")
            worker = await self._pools.set_role(request.worker, request.role)
            return admin_pb2.SetRoleResponse(worker=worker)
