package localpg

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"

	embedded "github.com/fergusstrange/embedded-postgres/v2"
)

// releases are the builds whose checksums the library pins, by major version.
// A new cluster, 0, gets the newest.
var releases = map[int]embedded.PostgresVersion{
	0: embedded.V18, 15: embedded.V15, 16: embedded.V16, 17: embedded.V17, 18: embedded.V18,
}

// rootCacheDir is outside root's home, which Postgres's account may not enter.
const rootCacheDir = "/var/cache/ration"

// downloadSource is where builds are downloaded from and cached. An empty field selects the
// library's default.
type downloadSource struct{ mirror, cacheDir string }

func getDefaultSource() downloadSource {
	if os.Geteuid() == 0 {
		return downloadSource{cacheDir: rootCacheDir}
	}
	return downloadSource{}
}

// downloadBuild returns the bin directory of a cached build, and downloads the build if it is
// missing.
func downloadBuild(ctx context.Context, major int, from downloadSource) (string, error) {
	release, ok := releases[major]
	if !ok {
		return "", fmt.Errorf("no build of Postgres %d is known", major)
	}
	provider := embedded.DownloadProvider{BaseURL: from.mirror, CacheDir: from.cacheDir, Offline: true}
	request := embedded.BinaryRequest{Version: release, GOOS: runtime.GOOS, GOARCH: runtime.GOARCH}
	build, err := provider.Acquire(ctx, request)
	if err != nil {
		slog.InfoContext(ctx, "downloading Postgres, once", "version", release)
		provider.Offline = false
		build, err = provider.Acquire(ctx, request)
	}
	if err != nil {
		return "", err
	}
	if from.cacheDir == rootCacheDir {
		// The library makes these two directories accessible only to root.
		err = errors.Join(os.Chmod(rootCacheDir, 0o755), os.Chmod(filepath.Dir(build.Dir), 0o755))
	}
	return filepath.Join(build.Dir, "bin"), errors.Join(err, build.Release())
}
