version: "2"

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - funlen
    - gocheckcompilerdirectives
    - gocognit
    - gocritic
    - intrange
    - misspell
    - modernize
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - predeclared
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    # A function fits a screen.
    funlen:
      lines: 70
      statements: -1
    gocognit:
      min-complexity: 30
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      # ST1005 would refuse errors that begin with a name, such as Postgres.
      checks: [all, -ST1005, -QF1008]
    # Imports run one way: policy, account and credit, counter, quota, store, engine, the reports, grpcapi, httpapi, server, cmd.
    depguard:
      rules:
        policy:
          files: ["${config-path}/internal/policy/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/jsonstring
            - github.com/ration/ration/internal/wildcard
            - github.com/ration/ration/internal/pricing
            - github.com/ration/ration/internal/usd
          deny: &other-layers
            - pkg: github.com/ration/ration
              desc: a package imports only the layers below it
        pricing:
          files: ["${config-path}/internal/pricing/**", "${config-path}/internal/wildcard/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/ration/ration/internal/wildcard
        account:
          files: ["${config-path}/internal/account/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/packed
            - github.com/ration/ration/internal/policy
          deny: *other-layers
        credit:
          files: ["${config-path}/internal/credit/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/packed
          deny: *other-layers
        counter:
          files: ["${config-path}/internal/counter/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/credit
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/packed
            - github.com/ration/ration/internal/policy
          deny: *other-layers
        accountcsv:
          files: ["${config-path}/internal/accountcsv/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/disksort
            - github.com/ration/ration/internal/policy
          deny: *other-layers
        quota:
          files: ["${config-path}/internal/quota/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/credit
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/policy
            - github.com/ration/ration/internal/counter
            - github.com/ration/ration/internal/usd
            - github.com/ration/ration/internal/pricing
          deny: *other-layers
        waitqueue:
          files: ["${config-path}/internal/waitqueue/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/credit
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/policy
            - github.com/ration/ration/internal/counter
            - github.com/ration/ration/internal/quota
          deny: *other-layers
        pgpipeline:
          files: ["${config-path}/internal/pgpipeline/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/dbtime
          deny: *other-layers
        pgpool:
          files: ["${config-path}/internal/pgpool/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/loopback
            - github.com/ration/ration/internal/pgpipeline
            - github.com/ration/ration/internal/sleep
          deny: *other-layers
        store:
          files: ["${config-path}/internal/store/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/credit
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/policy
            - github.com/ration/ration/internal/counter
            - github.com/ration/ration/internal/quota
            - github.com/ration/ration/internal/jsonstring
            - github.com/ration/ration/internal/packed
            - github.com/ration/ration/internal/periodic
            - github.com/ration/ration/internal/pgpipeline
            - github.com/ration/ration/internal/pgpool
            - github.com/ration/ration/internal/sleep
            - github.com/ration/ration/migrations
            - github.com/ration/ration/internal/pricing
          deny: *other-layers
        engine:
          files: ["${config-path}/internal/engine/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/credit
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/policy
            - github.com/ration/ration/internal/counter
            - github.com/ration/ration/internal/quota
            - github.com/ration/ration/internal/periodic
            - github.com/ration/ration/internal/sleep
            - github.com/ration/ration/internal/store
            - github.com/ration/ration/internal/waitqueue
          deny: *other-layers
        jobs:
          files: ["${config-path}/internal/alert/**", "${config-path}/internal/audit/**", "${config-path}/internal/demo/**", "${config-path}/internal/export/**", "${config-path}/internal/preflight/**", "${config-path}/internal/report/**", "${config-path}/internal/retention/**", "${config-path}/internal/scan/**", "${config-path}/internal/simulation/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/internal/account
            - github.com/ration/ration/internal/credit
            - github.com/ration/ration/gen
            - github.com/ration/ration/internal/counter
            - github.com/ration/ration/internal/dbtime
            - github.com/ration/ration/internal/disksort
            - github.com/ration/ration/internal/engine
            - github.com/ration/ration/internal/jsonstring
            - github.com/ration/ration/internal/packed
            - github.com/ration/ration/internal/periodic
            - github.com/ration/ration/internal/policy
            - github.com/ration/ration/internal/quota
            - github.com/ration/ration/internal/scan
            - github.com/ration/ration/internal/sleep
            - github.com/ration/ration/internal/store
            - github.com/ration/ration/internal/usd
          deny: *other-layers
        # The proxy is a caller of Ration, and reaches it only through the client.
        proxy:
          files: ["${config-path}/internal/proxy/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/ration/ration/client
            - github.com/ration/ration/internal/apikey
            - github.com/ration/ration/internal/httpserver
            - github.com/ration/ration/internal/periodic
            - github.com/ration/ration/internal/provider
          deny: *other-layers
        internal:
          files: ["${config-path}/internal/**", "!${config-path}/internal/proxy/**", "!${config-path}/internal/testing/**", "!$test"]
          deny:
            - pkg: github.com/ration/ration/server
              desc: the transports and the wiring are above the machinery
            - pkg: github.com/ration/ration/client
              desc: the server does not import its client
        grpcapi:
          files: ["${config-path}/server/internal/grpcapi/**", "!$test"]
          deny:
            - pkg: github.com/ration/ration/server/internal/httpapi
              desc: HTTP is an adapter of the gRPC handlers, not the reverse
        fixtures:
          files: ["!${config-path}/internal/testing/**", "!${config-path}/bench/**", "!${config-path}/e2e/**", "!$test"]
          deny:
            - pkg: github.com/ration/ration/internal/testing
              desc: only tests and benchmarks use the fixtures
        pgx:
          files:
            - "!${config-path}/internal/store/**"
            - "!${config-path}/internal/pgpipeline/**"
            - "!${config-path}/internal/pgpool/**"
            - "!${config-path}/internal/localpg/**"
            - "!${config-path}/internal/testing/**"
            - "!${config-path}/bench/**"
            - "!${config-path}/e2e/**"
            - "!$test"
          deny:
            - pkg: github.com/jackc/pgx
              desc: all SQL lives in internal/store
        client:
          files: ["${config-path}/client/**", "!${config-path}/client/quotahttp/**", "!${config-path}/client/quotagrpc/**", "!${config-path}/client/quotaotel/**", "!${config-path}/client/internal/metering/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/ration/ration/client
            - github.com/ration/ration/gen
            - github.com/ration/ration/internal/brief
            - github.com/ration/ration/internal/failover
            - github.com/ration/ration/internal/loopback
            - github.com/ration/ration/internal/sleep
            - google.golang.org/genproto/googleapis/rpc
            - google.golang.org/grpc
            - google.golang.org/protobuf
        stream:
          files: ["${config-path}/client/internal/stream/**", "${config-path}/client/internal/rpcerror/**", "!$test"]
          deny:
            - pkg: github.com/ration/ration/client/internal/outage
              desc: the stream is below the retry queue and the outage detector
            - pkg: github.com/ration/ration/client/internal/retryqueue
              desc: the stream is below the retry queue and the outage detector
        quotahttp:
          files: ["${config-path}/client/quotahttp/**", "${config-path}/client/quotagrpc/**", "${config-path}/client/internal/metering/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/ration/ration/client
            - github.com/ration/ration/gen
            - github.com/ration/ration/internal/pricing # provider links it too
            - github.com/ration/ration/internal/provider
            - github.com/ration/ration/internal/quotaheader
            - github.com/tidwall # gjson and sjson, which both model SDKs need too
            - google.golang.org/genproto/googleapis/rpc
            - google.golang.org/grpc
            - google.golang.org/protobuf
        # An application that imports quotaotel links OpenTelemetry's API, and chooses its own SDK.
        quotaotel:
          files: ["${config-path}/client/quotaotel/**", "${config-path}/internal/quotaspan/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/ration/ration/client
            - github.com/ration/ration/gen
            - github.com/ration/ration/internal/quotaspan
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/codes
            - go.opentelemetry.io/otel/propagation
            - go.opentelemetry.io/otel/semconv
            - go.opentelemetry.io/otel/trace
            - google.golang.org/genproto/googleapis/rpc
            - google.golang.org/grpc
        tracing:
          files: ["${config-path}/internal/tracing/**", "!$test"]
          deny: *other-layers
        testing:
          deny:
            - pkg: github.com/stretchr/testify
              desc: tests use the standard library
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go
        linters: [funlen, gocognit, unparam]
      # Methods that implement a generated service or a command are documented there.
      - linters: [revive]
        text: "exported: exported method"
        path: (server/internal/grpcapi|cmd)/
      # The parser needs every command's Run to return an error.
      - linters: [unparam]
        text: "Run - result 0"
        path: cmd/

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofumpt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/ration/ration]
