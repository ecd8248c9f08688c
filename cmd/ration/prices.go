package main

import (
	"context"
	"fmt"

	"github.com/ration/ration/internal/pricelist"
)

type pricesCommand struct {
	Import pricesImportCommand `cmd:"" help:"Convert the price list of genai-prices to a policy's imported_prices. It needs no server."`
}

type pricesImportCommand struct {
	Source   string   `arg:"" help:"The list's data.json: a file, or an http or https address."`
	Provider []string `placeholder:"ID" help:"The providers to import, or all. The earlier wins a name. The default is anthropic,openai,google."`
	Into     string   `placeholder:"FILE" help:"Replace the block in this policy file, instead of printing it."`
}

func (*pricesImportCommand) Help() string {
	return "The list is prices/new_data/v2/data.json in github.com/pydantic/genai-prices. " +
		"Each model that a policy cannot express is named on standard error."
}

func (c *pricesImportCommand) Run(ctx context.Context, out *console) error {
	list, err := pricelist.ReadSource(ctx, c.Source)
	if err != nil {
		return fmt.Errorf("cannot read the price list: %w", err)
	}
	result, err := pricelist.Convert(list, c.Provider)
	for _, omission := range result.Omissions {
		out.getStderr().printLinef("Not imported: %s.", omission)
	}
	if err != nil {
		return fmt.Errorf("the price list %w", err)
	}
	if c.Into == "" {
		out.printValue(map[string]any{"models": result.ModelCount, "yaml": result.Block}, func() { out.writeText(result.Block) })
		return nil
	}
	isChanged, err := pricelist.UpdateFile(c.Into, result.Block)
	if err != nil {
		return err
	}
	out.printValue(map[string]any{"models": result.ModelCount, "changed": isChanged}, func() {
		models := formatCount(int64(result.ModelCount), "model")
		if !isChanged {
			out.printLinef("Nothing to change: %s has these prices of %s.", c.Into, models)
			return
		}
		out.printLinef("Wrote the prices of %s to %s. To see what changes: ration policy apply --dry-run %[2]s", models, c.Into)
	})
	return nil
}
