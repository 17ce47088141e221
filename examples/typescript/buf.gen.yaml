version: v2
inputs:
  - directory: ../../protos
    paths: [../../protos/nanoserve/v1/inference.proto]
  - proto_file: error_details.proto
plugins:
  - {local: protoc-gen-es, out: generated, opt: [target=ts, import_extension=js]}
