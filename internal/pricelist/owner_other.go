//go:build !unix

package pricelist

import (
	"io/fs"
	"os"
)

func copyOwner(*os.File, fs.FileInfo) {}
