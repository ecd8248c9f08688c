package scan

import (
	"time"

	"github.com/ration/ration/internal/store"
)

// A job measures the load in two ways, and takes the higher. The replica's own calls include
// denials and reads. The transaction ids that Postgres assigns cover the writes of the other
// replicas, and of any other application on that server.
const (
	loadSampleInterval = 100 * time.Millisecond

	fullLoadCallsPerSecond = 5000
	// A batch takes two transaction ids, and background tasks take a few each second.
	fullLoadXIDsPerSecond = 1000
	idleXIDsPerSecond     = 50
)

// loadMeter turns two running counts into a load from 0 to 1.
type loadMeter struct {
	load        float64
	sampledAt   time.Time // zero before the first sample
	callCount   int64
	nextXID     store.XID
	ownXIDCount int // since the last sample
}

func (m *loadMeter) addSample(now time.Time, callCount int64, nextXID store.XID) {
	if !m.sampledAt.IsZero() {
		seconds := now.Sub(m.sampledAt).Seconds()
		callRate := float64(callCount-m.callCount) / seconds
		xidRate := float64(int(int32(nextXID-m.nextXID))-m.ownXIDCount) / seconds
		m.load = min(1, max(callRate/fullLoadCallsPerSecond, (xidRate-idleXIDsPerSecond)/fullLoadXIDsPerSecond))
	}
	m.sampledAt, m.callCount, m.nextXID, m.ownXIDCount = now, callCount, nextXID, 0
}

// CountCalls tells the jobs that the replica has answered callCount more calls.
func (r *Runner) CountCalls(callCount int) { r.callCount.Add(int64(callCount)) }

// CountTransaction excludes one of the job's own write transactions from the load.
func (j *Job) CountTransaction() { j.meter.ownXIDCount++ }

// GetLoad returns how busy the replica and Postgres have lately been with other work, from 0 to 1.
func (j *Job) GetLoad() float64 { return j.meter.load }

func (j *Job) sampleLoad() error {
	if time.Since(j.meter.sampledAt) < loadSampleInterval {
		return nil
	}
	nextXID, err := j.Store.ReadNextXID(j.Ctx)
	if err == nil {
		j.meter.addSample(time.Now(), j.runner.callCount.Load(), nextXID)
	}
	return err
}
