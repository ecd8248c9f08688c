version: v2
plugins:
  - local: bin/protoc-gen-go
    out: gen
    opt: paths=source_relative
  - local: bin/protoc-gen-go-grpc
    out: gen
    opt: paths=source_relative
  - local: [go, -C, tools, run, ./protoc-gen-openapi]
    out: server/internal/httpapi
    strategy: all
