package retention

// The tests' histories are small, so they take several transactions only with a low, fixed size.
func init() { maxBatchEvents = minBatchEvents }
