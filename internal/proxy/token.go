package proxy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

const (
	// minSecretBytes is the minimum for HS256 in RFC 7518. Whoever holds a token can test guesses offline.
	minSecretBytes = 32
	// maxExpiryYear rejects an exp in milliseconds, with which a token would never expire.
	maxExpiryYear = 9999
	// maxCachedTokens bounds the cache to about 10 MB of typical tokens.
	maxCachedTokens = 16_384
)

// A TokenSecret signs and verifies access tokens, which are JWTs.
type TokenSecret struct{ key []byte }

// ParseTokenSecret ignores surrounding whitespace, such as the newline that ends a file.
func ParseTokenSecret(text string) (TokenSecret, error) {
	if text = strings.TrimSpace(text); len(text) < minSecretBytes {
		return TokenSecret{}, fmt.Errorf("the secret is shorter than %d characters: generate one with `openssl rand -hex 32`", minSecretBytes)
	}
	return TokenSecret{[]byte(text)}, nil
}

type tokenClaims struct {
	jwt.RegisteredClaims
	Labels map[string]string `json:"labels,omitempty"`
}

// SignToken returns an access token for user, with labels.
func (s TokenSecret) SignToken(user string, labels map[string]string, expiresAt time.Time) (string, error) {
	claims := tokenClaims{jwt.RegisteredClaims{Subject: user, ExpiresAt: jwt.NewNumericDate(expiresAt)}, labels}
	return jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(s.key)
}

var (
	tokenParser = jwt.NewParser(jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Alg()}), jwt.WithExpirationRequired())

	errUnknownCredential = errors.New("the API key is not a valid access token or backend key")
)

// tokenVerifier caches the valid tokens, since parsing one is about a tenth of the work of a call.
type tokenVerifier struct {
	secrets []TokenSecret

	mu    sync.RWMutex
	cache map[[sha256.Size]byte]*tokenClaims // by digest, so the duration of a lookup reveals nothing about a token
}

// verifyToken is [parseToken] behind the cache. The claims must not be changed.
func (v *tokenVerifier) verifyToken(token string) (*tokenClaims, error) {
	digest := sha256.Sum256([]byte(token))
	v.mu.RLock()
	claims := v.cache[digest]
	v.mu.RUnlock()
	if claims != nil && time.Now().Before(claims.ExpiresAt.Time) {
		return claims, nil
	}
	claims, err := parseToken(v.secrets, token)
	if err != nil {
		return nil, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.cache == nil || len(v.cache) >= maxCachedTokens {
		v.cache = map[[sha256.Size]byte]*tokenClaims{}
	}
	v.cache[digest] = claims
	return claims, nil
}

// parseToken returns the claims of a token that one of secrets has signed. Its error is for the
// token's holder, and quotes no part of the token.
func parseToken(secrets []TokenSecret, token string) (*tokenClaims, error) {
	var keys jwt.VerificationKeySet
	for _, secret := range secrets {
		keys.Keys = append(keys.Keys, secret.key)
	}
	var claims tokenClaims
	_, err := tokenParser.ParseWithClaims(token, &claims, func(*jwt.Token) (any, error) { return keys, nil })
	switch {
	case errors.Is(err, jwt.ErrTokenExpired):
		return nil, errors.New("the access token has expired")
	case errors.Is(err, jwt.ErrTokenNotValidYet):
		return nil, errors.New("the access token is not valid yet")
	case errors.Is(err, jwt.ErrTokenMalformed) && strings.Count(token, ".") == 2:
		return nil, errors.New("the access token is malformed: sub and the values of labels must be strings, and exp a number")
	case err != nil && !errors.Is(err, jwt.ErrTokenRequiredClaimMissing):
		return nil, errUnknownCredential
	case err != nil || claims.ExpiresAt.Year() > maxExpiryYear || claims.Subject == "":
		return nil, errors.New("the access token needs the claims sub, which is the user, and exp, in seconds since 1970")
	default:
		return &claims, nil
	}
}
