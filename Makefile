# The product's module, and every module beside it but the pinned tools and those in SKIP.
MODULES := $(filter-out tools $(SKIP),. $(patsubst %/go.mod,%,$(wildcard */go.mod)))
BUF := bin/buf
PLUGINS := bin/protoc-gen-go bin/protoc-gen-go-grpc
PLATFORMS := linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

# Tests spend much of their time waiting for Postgres, and golangci-lint runs every analyzer of go vet.
TEST_FLAGS := -parallel=4 -vet=off
CONCURRENT_TESTS := Concurrent|Stream|Wait|Share|Shutdown|Queue|Expir|Client|Workers

# Runs a command in every module, and fails at the end if it failed in any.
each = @ok=true; for m in $(MODULES); do echo "== $$m: $(1)"; (cd $$m && $(1)) || ok=false; done; $$ok

.PHONY: help compile test race lint generate verify bench faults dist FORCE

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  %-9s %s\n", $$1, $$2 }' Makefile

compile: ## Compile the code and tests of every module into the build cache
	$(call each,go list -export -test ./... >/dev/null)

test: ## Run the tests of every module, on a real Postgres; needs only Go
	$(call each,go test $(TEST_FLAGS) $(ARGS) ./...)

race: ## Run the tests of the concurrent packages under the race detector
	go test -race $(TEST_FLAGS) $(ARGS) ./client/... ./internal/engine/...
	go test -race $(TEST_FLAGS) $(ARGS) -run '$(CONCURRENT_TESTS)' ./server

lint: $(filter bin/%,$(BUF)) bin/golangci-lint node_modules ## Check the protos, the JavaScript, and the Go code of every module
	$(BUF) lint
	npm run --silent lint
	$(call each,'$(CURDIR)/bin/golangci-lint' run --allow-parallel-runners ./...)
	cd tools && ../bin/golangci-lint run --allow-parallel-runners ./protoc-gen-openapi

generate: $(filter bin/%,$(BUF)) $(PLUGINS) ## Generate code and the OpenAPI document from proto/
	$(BUF) generate

verify: $(filter bin/%,$(BUF)) $(PLUGINS) ## Fail if a generated file or a go.mod is out of date
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(BUF) generate --output "$$fresh" && \
	for f in $$( (find gen -type f; cd "$$fresh" && find * -type f) | sort -u); do \
		cmp -s "$$f" "$$fresh/$$f" || { echo "$$f is out of date: run make generate"; exit 1; }; \
	done
	$(call each,go mod tidy -diff)

bench: ## Measure speed with fsync on; pass flags in ARGS
	cd bench && go run . $(ARGS)

faults: ## Run the long fault suite on real processes; pass flags in ARGS
	cd e2e && RATION_FAULTS=long go test -count=1 -timeout=30m -v ./faults $(ARGS)

dist: ## Build static binaries for Linux and macOS into dist/
	@for p in $(PLATFORMS); do \
		out=dist/ration-$${p%/*}-$${p#*/}/ration; echo $$out; \
		CGO_ENABLED=0 GOOS=$${p%/*} GOARCH=$${p#*/} go build -trimpath -buildvcs=auto -ldflags='-s -w' -o $$out ./cmd/ration || exit; \
	done

node_modules: package-lock.json
	npm ci
	@touch $@

# A tool is stale when the version it was built from is not the one pinned.
# File times would rebuild it, for minutes, after every checkout. The gcflags shorten the build.
bin/%: FORCE
	@built=$$(go version -m $@ 2>/dev/null | awk '$$1 == "mod" { print $$2, $$3 }'); \
	grep -qF "$${built:-missing} " tools/go.mod || { \
		echo "building $@"; \
		cd tools && go build -ldflags='-s -w' -gcflags='github.com/...=-dwarf=false -l' -o ../$@ $$(awk '$$1 ~ "/$*$$" && NF == 1' go.mod); \
	}
