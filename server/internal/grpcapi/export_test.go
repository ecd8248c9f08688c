package grpcapi

// HasPermission reports whether method is in the table of permissions.
func HasPermission(method string) bool {
	_, isListed := permissions[method]
	return isListed
}
