package main

import (
	"archive/zip"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
)

type timezonesCommand struct {
	Show timezonesShowCommand `cmd:"" help:"Print the version of the time zone data in force."`
	Load timezonesLoadCommand `cmd:"" help:"Put newer time zone data in force on every replica."`
}

type timezonesShowCommand struct{ serverFlags }

func (c *timezonesShowCommand) Run(ctx context.Context, out *console) error {
	response, err := c.newAdminClient().GetTimeZones(ctx, &rationv1.GetTimeZonesRequest{})
	return out.printResponse(response, err, func() {
		out.printLinef("Time zone data %s, in force since %s.", response.GetVersion(), formatTime(response.GetEffectiveAt()))
	})
}

type timezonesLoadCommand struct {
	Path        string `arg:"" help:"A directory or a zip file of TZif files, such as /usr/share/zoneinfo or Go's lib/time/zoneinfo.zip."`
	IANAVersion string `name:"iana-version" placeholder:"2027a" help:"The release that the files are of. By default it is read from tzdata.zi."`
	Force       bool   `help:"Load the files even if their version is not newer than the one in force."`
	serverFlags
}

func (*timezonesLoadCommand) Help() string {
	return "A window in progress keeps its counter and its reset time. The next one ends by the new data."
}

func (c *timezonesLoadCommand) Run(ctx context.Context, out *console) error {
	request, err := c.readRequest()
	if err != nil {
		return err
	}
	response, err := c.newAdminClient().LoadTimeZones(ctx, request)
	return out.printResponse(response, err, func() {
		if response.GetChanged() {
			out.printLinef("Loaded %s of time zone data %s.", formatCount(int64(len(request.GetZones())), "zone"), request.GetVersion())
		} else {
			out.printLinef("Time zone data %s is already in force.", request.GetVersion())
		}
	})
}

func (c *timezonesLoadCommand) readRequest() (*rationv1.LoadTimeZonesRequest, error) {
	info, err := os.Stat(c.Path)
	if err != nil {
		return nil, err
	}
	source := os.DirFS(c.Path)
	if !info.IsDir() {
		archive, err := zip.OpenReader(c.Path)
		if err != nil {
			return nil, fmt.Errorf("%s is neither a directory nor a zip file: %w", c.Path, err)
		}
		defer archive.Close()
		source = archive
	}
	version := cmp.Or(c.IANAVersion, readZoneVersion(source))
	if version == "" {
		return nil, fmt.Errorf("%s has no tzdata.zi that names its version: give --iana-version", c.Path)
	}
	names, err := policy.ListZoneNames()
	if err != nil {
		return nil, err
	}
	files, err := policy.ReadZoneFiles(source, names)
	return &rationv1.LoadTimeZonesRequest{Version: version, Zones: files, Force: c.Force}, err
}

// readZoneVersion returns the version on the first line of tzdata.zi, or "" if there is none.
func readZoneVersion(source fs.FS) string {
	text, _ := fs.ReadFile(source, "tzdata.zi")
	line, _, _ := strings.Cut(string(text), "\n")
	if version, found := strings.CutPrefix(line, "# version "); found {
		version, _, _ = strings.Cut(version, "-") // a suffix such as -rearguard names a format
		return strings.TrimSpace(version)
	}
	return ""
}
