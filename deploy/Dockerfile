# Untried: no test builds or runs this image.
#
#   docker build -f deploy/Dockerfile -t ration .
#
# The default command needs a database URL, keys, and a certificate or --plaintext.
# docs/deploy.md has the command line under "Containers".

FROM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags='-s -w' -o /ration ./cmd/ration && mkdir /empty

# The binary is static and carries its own time zones. The roots are for the webhook.
FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /ration /ration
# Audit, export and simulate sort here.
COPY --from=build --chown=65532:65532 /empty /tmp
USER 65532:65532
EXPOSE 7420 7421
ENV RATION_GRPC_ADDR=:7420 RATION_HTTP_ADDR=:7421
ENTRYPOINT ["/ration"]
CMD ["serve"]
