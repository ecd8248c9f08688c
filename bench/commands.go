package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/ration/ration/internal/testing/testcluster"
)

// commandLines have no net effect on usage. POLICY is replaced by the current policy's file, and
// ID by the reservation that the previous line created.
var commandLines = []string{
	"reserve --user user-1 --tokens 10 --json",
	"settle ID --tokens 0",
	"reserve --user user-2 --tokens 10 --json",
	"refund ID",
	"status --user user-1",
	"policy check POLICY",
	"policy apply POLICY",
	"policy show",
	"override --limit per-user --user nobody --max 5",
	"grant --limit per-user --user nobody --amount 5",
	"adjust --limit per-user --user nobody --set-used 0",
	"pause --user nobody",
	"resume --user nobody",
	"top",
	"top --by feature",
	"explain --user user-1",
	"export",
	"export --json",
	"export --user user-1",
	"export --until 2020-01-01",
	"audit",
	"policy simulate POLICY",
	"prune --before 2020-01-01 --dry-run",
	"prune --before 2020-01-01",
}

// timeCommands runs each command once, as a process, on the scenario's database.
func timeCommands(ctx context.Context, t *trial) error {
	policyFile := filepath.Join(t.dir, "policy.yaml")
	if err := os.WriteFile(policyFile, []byte(t.policy), 0o600); err != nil {
		return err
	}
	fmt.Printf("%s\n\n| Command | Seconds | Server MB |\n|---|--:|--:|\n", t.title)
	var id string
	for _, line := range commandLines {
		args := strings.Fields(line)
		for i, arg := range args {
			args[i] = strings.NewReplacer("POLICY", policyFile, "ID", id).Replace(arg)
		}
		cmd := exec.CommandContext(ctx, t.options.ration, args...)
		cmd.Env = append(os.Environ(), "RATION_ADDR="+t.runningReplicas[0].Addr, "RATION_KEY="+testcluster.AdminKey)
		var output, stderr bytes.Buffer
		if cmd.Stderr = &stderr; args[0] == "reserve" {
			cmd.Stdout = &output
		}
		started := time.Now()
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%s: %w: %s", line, err, &stderr)
		}
		fmt.Printf("| `%s` | %.3f | %.0f |\n", line, time.Since(started).Seconds(), float64(t.getResidentBytes())/1e6)

		var reply struct {
			ID string `json:"reservation_id"`
		}
		if json.Unmarshal(output.Bytes(), &reply) == nil {
			id = reply.ID
		}
	}
	return nil
}
