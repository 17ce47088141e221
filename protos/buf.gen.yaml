# In this folder: buf generate --output DIR. Remove the languages that you do not need.
version: v2
inputs:
  - directory: .
    paths: [nanoserve/v1]
plugins:
  - {local: protoc-gen-go, out: go, opt: paths=source_relative}
  - {local: protoc-gen-go-grpc, out: go, opt: paths=source_relative}
  - {protoc_builtin: java, out: java}
  - {local: grpc_java_plugin, out: java}
