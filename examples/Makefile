# Builds each client into $(OUT)/LANGUAGE-client, with Debian's gRPC for Go and Java.
OUT ?= $(CURDIR)/../build/examples
PYTHON ?= $(CURDIR)/../.venv/bin/python
JARS := $(subst $() ,:,$(patsubst %,/usr/share/java/%.jar,grpc-api grpc-context grpc-core grpc-netty \
	grpc-protobuf grpc-protobuf-lite grpc-stub protobuf proto-google-common-protos guava gson \
	perfmark-api geronimo-annotation-1.3-spec netty-buffer netty-codec netty-codec-http \
	netty-codec-http2 netty-common netty-handler netty-handler-proxy netty-resolver netty-transport))

launcher = mkdir -p "$(OUT)" && printf '\#!/bin/sh\n%s "$$@"\n' '$(1)' > "$(OUT)/$@-client" \
	&& chmod +x "$(OUT)/$@-client"

.PHONY: all stubs python go java typescript
all: python go java typescript

stubs:
	cd ../protos && buf generate --output "$(OUT)/stubs"

python:
	$(call launcher,exec "$(PYTHON)" "$(CURDIR)/python/client.py")

# Debian's Go libraries are not modules, so the module is built in a GOPATH, under its own name.
GO_MODULE = $(shell sed -n 's/^module //p' go/go.mod)
go:
	mkdir -p "$(OUT)/go/src/$(GO_MODULE)" && cp go/*.go "$(OUT)/go/src/$(GO_MODULE)" && cp -r ../protos "$(OUT)/go"
	export GO111MODULE=off GOPATH="$(OUT)/go:/usr/share/gocode" \
		&& go generate $(GO_MODULE) && go build -o "$(OUT)/go-client" $(GO_MODULE)

# Debian's proto-google-common-protos is older than ErrorInfo, so that class is generated too.
java: stubs
	protoc --java_out="$(OUT)/stubs/java" google/rpc/error_details.proto \
		-I "$$("$(PYTHON)" -c 'import google.rpc; print(google.rpc.__path__[0].removesuffix("google/rpc"))')"
	javac -encoding UTF-8 -nowarn -cp $(JARS) -sourcepath "$(OUT)/stubs/java" -d "$(OUT)/java" java/Client.java
	$(call launcher,exec java -Dfile.encoding=UTF-8 -cp "$(OUT)/java:$(JARS)" Client)

typescript:
	mkdir -p "$(OUT)/node/examples/typescript" && cp -r ../protos "$(OUT)/node"
	cp typescript/*.* "$(OUT)/node/examples/typescript"
	cd "$(OUT)/node/examples/typescript" && npm install --no-audit --no-fund --silent && npm run --silent build
	$(call launcher,exec node "$(OUT)/node/examples/typescript/build/client.js")
