package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/testing/testcluster"
)

// cluster is one scenario's Postgres, its two replicas, and a client of each.
type cluster struct {
	binary, plots string

	postgres      *localpg.Postgres
	replicas      [2]*testcluster.Replica
	clients       [2]*client.Client
	missedTargets error
}

func (c *cluster) start(ctx context.Context, dir, policyYAML string) (err error) {
	if c.postgres, err = testcluster.StartDatabase(ctx, dir, policyYAML); err != nil {
		return err
	}
	for i := range c.replicas {
		if c.replicas[i], err = testcluster.StartReplica(ctx, c.binary, c.postgres.URL(), ""); err != nil {
			return err
		}
		if c.clients[i], err = c.dial(i); err != nil {
			return err
		}
	}
	return nil
}

func (c *cluster) dial(replica int) (*client.Client, error) {
	return client.New(c.replicas[replica].Addr, client.WithKey(testcluster.CallerKey))
}

func (c *cluster) stop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	var err error
	for i := range c.replicas {
		if c.clients[i] != nil {
			err = errors.Join(err, c.clients[i].Close(ctx))
		}
		if c.replicas[i] != nil {
			c.replicas[i].Kill()
		}
	}
	if c.postgres != nil {
		err = errors.Join(err, c.postgres.Stop())
	}
	return err
}

// getLimit returns the status of the first limit that applies to model.
func (c *cluster) getLimit(ctx context.Context, model string) (*client.Limit, error) {
	limits, err := c.clients[0].Status(ctx, "observer", map[string]string{"model": model})
	if err != nil {
		return nil, err
	}
	return limits[0], nil
}

// reportResult prints a result, and adds it to missedTargets unless isMet.
func (c *cluster) reportResult(isMet bool, format string, args ...any) {
	line, verdict := fmt.Sprintf(format, args...), "ok"
	if !isMet {
		verdict, c.missedTargets = "MISSED", errors.Join(c.missedTargets, errors.New("missed: "+line))
	}
	fmt.Printf("  %-6s  %s\n", verdict, line)
}

func (c *cluster) writePlot(name string, panels ...panel) error {
	if c.plots == "" {
		return nil
	}
	return os.WriteFile(filepath.Join(c.plots, name), drawPlot(panels), 0o600)
}
