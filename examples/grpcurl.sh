#!/bin/sh
# grpcurl, by reflection: examples/grpcurl.sh [HOST:PORT]
set -eu
target=${1:-127.0.0.1:50051}

call() {
  grpcurl -plaintext -H "authorization: Bearer ${KVMESH_API_KEY:-none}" -d "$2" \
    "$target" "kvmesh.v1.Inference/$1"
}

call GetModel '{}'
call Generate '{"prompt": "Once upon a time", "max_tokens": 4, "temperature": 0}'
