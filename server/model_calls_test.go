package server_test

import (
	"slices"
	"time"
)

// Each call on the model returns its response as text: a gRPC code, or the outcome and the limits.

type modelReservation struct {
	modelCall
	id                                 string // assigned by the service
	state                              string
	initialEstimate, estimate, charged int64
	price                              int64
	initialServedModel, servedModel    string // "big", or empty for the requested one
	expiresAt                          time.Time
	entries                            []*modelEntry
}

func (r *modelReservation) getChargedPrice() int64 {
	if r.servedModel == "big" {
		return bigFactor * r.price
	}
	return r.price
}

func (m *model) addHolds(r *modelReservation, costs map[*modelLimit]int64) {
	for _, l := range m.matchLimits(&r.modelCall) {
		cost, hasCost := costs[l]
		if !hasCost {
			continue
		}
		e := m.newEntry(l, l.getSubject(&r.modelCall), m.now)
		if l.hasWindow("refill") && l.unit == "requests" {
			m.setUsed(e, cost)
			continue
		}
		e.held, e.reserved = cost, cost
		r.entries = append(r.entries, e)
	}
}

// closeReservation sets r's state and charges tokens. If tokens is negative, it charges nothing.
func (m *model) closeReservation(r *modelReservation, state string, tokens int64) {
	r.state, r.charged = state, max(tokens, 0)
	allocated, refills := map[string]int64{}, map[string]*modelEntry{}
	for i, e := range r.entries {
		used := e.limit.computeCost(&r.modelCall, r.charged, r.getChargedPrice()) - allocated[e.limit.name]
		if slices.ContainsFunc(r.entries[i+1:], func(later *modelEntry) bool { return later.limit.name == e.limit.name }) {
			used = min(used, e.held)
		}
		if tokens < 0 {
			used = 0
		}
		allocated[e.limit.name] += used
		if e.reserved = 0; e.limit.hasWindow("refill") {
			refills[e.limit.name] = e // A bucket has one level, regardless of when the holds were made.
		} else {
			m.setUsed(e, used)
		}
	}
	for name, e := range refills {
		m.setUsed(e, allocated[name])
	}
}

func (m *model) advanceClock(d time.Duration) {
	m.now = m.now.Add(d)
	for _, r := range m.reservations {
		switch {
		case r.state != "open" || r.expiresAt.After(m.now):
		case m.releasesOnExpiry:
			m.closeReservation(r, "expired", -1)
		default:
			m.closeReservation(r, "expired", r.estimate)
		}
	}
}

func (m *model) reserve(c modelCall, requestID string, tokens int64, ttl time.Duration) string {
	if r := m.reservations[c.user+requestID]; r != nil {
		switch {
		case r.modelCall != c || r.initialEstimate != tokens || r.initialServedModel != "":
			return "AlreadyExists"
		case r.state != "open":
			return "FailedPrecondition"
		}
		return "granted until " + r.expiresAt.String() + m.formatStatus(&c)
	}
	costs := map[*modelLimit]int64{}
	for _, l := range m.matchLimits(&c) {
		costs[l] = l.computeCost(&c, tokens, m.findPrice(m.now))
	}
	if denial := m.findDenial(&c, costs); denial != "" {
		return denial + m.formatStatus(&c)
	}
	r := &modelReservation{modelCall: c, state: "open", initialEstimate: tokens, estimate: tokens, price: m.findPrice(m.now), expiresAt: m.now.Add(ttl)}
	m.reservations[c.user+requestID] = r
	m.addHolds(r, costs)
	return "granted until " + r.expiresAt.String() + m.formatStatus(&c)
}

func (m *model) settle(r *modelReservation, tokens int64, servedModel string) string {
	switch {
	case r.state == "refunded", r.state == "settled" && (r.charged != tokens || r.servedModel != servedModel):
		return "FailedPrecondition"
	case r.state != "settled":
		r.servedModel = servedModel
		m.closeReservation(r, "settled", tokens)
	}
	return "ok" + m.formatStatus(&r.modelCall)
}

func (m *model) refund(r *modelReservation) string {
	if r.state == "settled" {
		return "FailedPrecondition"
	}
	m.closeReservation(r, "refunded", -1)
	return "ok" + m.formatStatus(&r.modelCall)
}

func (m *model) extend(r *modelReservation, tokens int64, ttl time.Duration) string {
	if r.state != "open" {
		return "FailedPrecondition"
	}
	c, costs := &r.modelCall, map[*modelLimit]int64{}
	for _, l := range m.matchLimits(c) {
		cost, holds := l.computeCost(c, tokens, r.price), l.hasWindow("request")
		for _, e := range r.entries {
			if e.limit.name == l.name && !l.hasWindow("request") {
				cost, holds = cost-e.held, true
			}
		}
		if holds && l.unit != "requests" && tokens > r.estimate {
			costs[l] = cost
		}
	}
	if denial := m.findDenial(c, costs); denial != "" {
		return denial + m.formatStatus(c)
	}
	m.addHolds(r, costs)
	if r.estimate = max(r.estimate, tokens); m.now.Add(ttl).After(r.expiresAt) {
		r.expiresAt = m.now.Add(ttl)
	}
	return "granted until " + r.expiresAt.String() + m.formatStatus(c)
}

func (m *model) record(c modelCall, requestID string, tokens int64, servedModel string, occurred time.Time) string {
	if r := m.reservations[c.user+requestID]; r != nil {
		if r.modelCall != c {
			return "AlreadyExists"
		}
		return m.settle(r, tokens, servedModel)
	}
	r := &modelReservation{modelCall: c, initialEstimate: tokens, initialServedModel: servedModel, price: m.findPrice(occurred)}
	m.reservations[c.user+requestID] = r
	for _, l := range m.matchLimits(&c) {
		r.entries = append(r.entries, m.newEntry(l, l.getSubject(&c), occurred))
	}
	return m.settle(r, tokens, servedModel)
}
