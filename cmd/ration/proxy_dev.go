package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/loopback"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/provider"
	"github.com/ration/ration/internal/proxy"
	"github.com/ration/ration/server"
)

const devTokenLifetime = 30 * 24 * time.Hour

// devProxyFlags are the flags with which dev also runs a proxy.
type devProxyFlags struct {
	ProxyAddr string `group:"proxy" default:"127.0.0.1:7422" help:"Where to serve the proxy, which runs if there is an upstream or its key."`
	proxyFlags
}

// devProxyInfo describes the proxy of a running `ration dev`. It is the zero value if there is none.
type devProxyInfo struct {
	ProxyAddr  string `json:"proxy_addr,omitempty"`
	ProxyToken string `json:"proxy_token,omitempty"`

	upstreamNames []string
}

// runWithProxy is [replicaFlags.runReplica], with a proxy if there is an upstream. The proxy stops
// before the replica does, so that its last charges are stored.
func (f *devProxyFlags) runWithProxy(
	ctx context.Context, flags *replicaFlags, config server.Config, activePolicy *policy.Policy,
	whileServing func(context.Context, *server.Server, devProxyInfo),
) error {
	if len(f.Upstream) == 0 && len(f.UpstreamKeys) == 0 {
		return flags.runReplica(ctx, config, func(ctx context.Context, replica *server.Server) { whileServing(ctx, replica, devProxyInfo{}) })
	}
	if err := checkAddr("--proxy-addr", f.ProxyAddr); err != nil {
		return err
	}
	if !loopback.IsLocalAddress(f.ProxyAddr) {
		return fmt.Errorf("--proxy-addr %s is beyond loopback, and dev has no TLS: use `ration proxy`", f.ProxyAddr)
	}
	f.TokenSecret = cmp.Or(f.TokenSecret, rand.Text()+rand.Text())
	proxyConfig, reloaders, err := f.loadProxyConfig(config.Log.With("service", "proxy"))
	if err != nil {
		return err
	}
	labels := map[string]string{}
	for _, name := range activePolicy.RequireLabels {
		if !proxy.IsReservedLabel(name) {
			labels[name] = "example"
		}
	}
	token, err := createAccessToken(proxyConfig.TokenSecrets[0], "alice", labels, time.Now().Add(devTokenLifetime))
	if err != nil {
		return err
	}

	ctx, stopReplica := context.WithCancel(ctx)
	defer stopReplica()
	var proxyErr error
	err = flags.runReplica(ctx, config, func(ctx context.Context, replica *server.Server) {
		defer stopReplica()
		proxyConfig.Addr = f.ProxyAddr
		tracingOption, stopTracing := startProxyTracing(ctx, proxyConfig)
		defer stopTracing()
		if proxyConfig.Quota, proxyErr = client.New(replica.GetGRPCAddr(), tracingOption); proxyErr != nil {
			return
		}
		proxyErr = flags.runProxy(ctx, proxyConfig, "--proxy-addr", func(ctx context.Context, p *proxy.Proxy) {
			go watchFiles(ctx, config.Log, nil, reloaders)
			whileServing(ctx, replica, devProxyInfo{p.GetAddr(), token.Token, slices.Sorted(maps.Keys(proxyConfig.Upstreams))})
		})
	})
	return errors.Join(err, proxyErr)
}

// printProxyExample prints a call to each upstream that can be pasted into a shell.
func (info devProxyInfo) printProxyExample(out *console) {
	if info.ProxyAddr == "" {
		return
	}
	out.printLinef("The proxy is at http://%s. Try it as alice, with the name of a model in place of MODEL:", info.ProxyAddr)
	out.printLinef("")
	out.printLinef("  TOKEN=%s", info.ProxyToken)
	for _, name := range info.upstreamNames {
		path, options := "/v1/chat/completions", `-d '{"model": "MODEL", "messages": [{"role": "user", "content": "Hello"}]}'`
		switch provider.Format(name) {
		case provider.Anthropic:
			path = "/v1/messages"
			options = `-H 'anthropic-version: 2023-06-01' -d '{"model": "MODEL", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}'`
		case provider.Gemini:
			path, options = "/v1beta/models/MODEL:generateContent", `-d '{"contents": [{"parts": [{"text": "Hello"}]}]}'`
		default:
		}
		out.printLinef(`  curl -i %s -H "authorization: Bearer $TOKEN" %s`, quoteForShell("http://"+info.ProxyAddr+"/"+name+path), options)
	}
	out.printLinef("")
}
