package main

import (
	"fmt"
	"maps"
	"time"
	"uuid"

	"github.com/ration/ration/internal/proxy"
	"github.com/ration/ration/internal/quota"
)

const tokenIDLabel = "token_id"

type proxyTokenCommand struct {
	TokenSecret string            `required:"" placeholder:"SECRET" help:"The proxy's secret. Prefer the variable, which other users cannot see."`
	User        string            `required:"" help:"The user that the token's calls are charged to."`
	Labels      map[string]string `name:"label" mapsep:"none" placeholder:"NAME=VALUE" help:"A label of each call, such as org=acme. Repeat for more."`
	Until       boundaryTime      `required:"" placeholder:"TIME" help:"When the token expires, such as 2030-01-31T14:05; a day or month stands for its start."`
	timezoneFlag
}

// accessToken is a signed token, and what an operator needs to know about it later.
type accessToken struct {
	Token     string    `json:"token"`
	TokenID   string    `json:"token_id"`
	ExpiresAt time.Time `json:"expires_at"`
}

func (c *proxyTokenCommand) Run(out *console) error {
	secret, err := proxy.ParseTokenSecret(c.TokenSecret)
	if err != nil {
		return fmt.Errorf("--token-secret: %w", err)
	}
	c.Until.resolveInZone(c.Timezone.location)
	if !c.Until.getTime().After(time.Now()) {
		return fmt.Errorf("--until is %s, which has passed", formatTime(c.Until.at))
	}
	token, err := createAccessToken(secret, c.User, c.Labels, c.Until.getTime())
	if err != nil {
		return err
	}
	out.printValue(token, func() {
		out.printLinef("%s", token.Token)
		out.getStderr().printLinef("It expires at %s. To stop it sooner: ration pause --label %s",
			formatTime(c.Until.at), quoteForShell(tokenIDLabel+"="+token.TokenID))
	})
	return nil
}

// createAccessToken adds a new token_id to labels, unless they have one. It rejects a user or
// labels with which every call would fail.
func createAccessToken(secret proxy.TokenSecret, user string, labels map[string]string, expiresAt time.Time) (token accessToken, err error) {
	const labelsAddedCount = 2 // model and provider
	tokenLabels := map[string]string{tokenIDLabel: uuid.NewV7().String()}
	maps.Copy(tokenLabels, labels)
	for name := range labels {
		if proxy.IsReservedLabel(name) {
			return token, fmt.Errorf("the proxy sets the label %s from each call: remove it", name)
		}
	}
	if maxCount := quota.MaxLabels - labelsAddedCount; len(tokenLabels) > maxCount {
		return token, fmt.Errorf("the token has %d labels with %s: give it at most %d", len(tokenLabels), tokenIDLabel, maxCount)
	}
	if err := quota.CheckText("--user", user, true); err != nil {
		return token, err
	}
	if err := quota.CheckLabels(tokenLabels); err != nil {
		return token, err
	}
	token = accessToken{TokenID: tokenLabels[tokenIDLabel], ExpiresAt: expiresAt}
	token.Token, err = secret.SignToken(user, tokenLabels, expiresAt)
	return token, err
}
