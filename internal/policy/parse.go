package policy

import (
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/wildcard"
)

// MaxBytes is the maximum size of a policy file.
const MaxBytes = 1 << 20

// The bounds of the values in a policy. docs/policy.md lists them too.
const (
	maxAmount       = 4e18 // the sum of two amounts fits in an int64
	maxWeight       = 1e9
	maxShareWeight  = 1e6
	maxShareLabels  = 2
	maxNameBytes    = 64
	maxTextBytes    = 256 // the longest user or label value of a call
	maxLabels       = 16  // the highest label count of a call
	maxWindowLength = 366 * 24 * time.Hour
)

var (
	policyKeys = []string{"limits", "prices", ImportedPricesKey, "timezone", "on_expiry", "require_labels", "account"}
	limitKeys  = []string{
		"unit", "window", "max", "plans", "per", "when", "unless", "burst", "weights", "shadow", "visible",
		"timezone", "reset_day", "alert_at", "share", "adaptive", "token_weights", "display_name", "per_seat", "markup",
	}
	expiryActions = []string{"charge", "release"}
)

// Parse reads a new policy file and applies every validation rule. The filename is used
// only in error messages. Any error is an [*Error].
func Parse(filename string, data []byte) (*Policy, error) {
	return (&reader{filename: filename, isStrict: true}).readFile(data)
}

// ParseStored reads a policy version that the database already holds. It skips the
// validation rules that an earlier release did not have, so every stored version loads with
// the meaning that it had when it was applied.
func ParseStored(name string, data []byte) (*Policy, error) {
	return (&reader{filename: name}).readFile(data)
}

// ParseShape rebuilds a Shape from its stored columns. If the window has no time zone or
// reset day, zone is "" and resetDay is 0.
func ParseShape(name string, per []string, unit, window, zone string, resetDay int) (Shape, error) {
	s := Shape{Name: name, Per: per}
	var err error
	if s.Unit, err = ParseUnit(unit); err == nil {
		s.Window, err = parseWindow(window)
	}
	if err == nil && s.Window.Kind == Calendar && zone != "" {
		s.Window.Zone, err = loadZone(zone)
	}
	if err != nil {
		return Shape{}, fmt.Errorf("limit %s: %w", quoteText(name), err)
	}
	if s.Window.isMonth() {
		s.Window.ResetDay = max(resetDay, 1)
	}
	return s, nil
}

func (r *reader) readFile(data []byte) (*Policy, error) {
	source := r.normalizeSource(data)
	root := r.readDocument(source)
	if r.err != nil {
		return nil, r.err
	}
	r.checkExpansion(root)
	r.emptyTags = findEmptyTags(source)
	p := r.readPolicy(field{key: "policy", node: root, line: root.Line})
	if r.err != nil {
		return nil, r.err
	}
	p.Source, p.matcher = source, newMatcher(p.Limits)
	if r.checkLimitsPerCall(p); r.err != nil {
		return nil, r.err
	}
	return p, nil
}

func (r *reader) readPolicy(root field) *Policy {
	keys := indexByKey(r.readEntries(root, r.readPolicyKey))
	if !keys["limits"].isPresent() {
		r.reportError(root.line, "the policy has no `limits`: add them, or for none at all write `limits: {}`")
	}
	p := &Policy{
		// Every call has a user, and it is not a label.
		RequireLabels:  slices.DeleteFunc(r.readLabels(keys["require_labels"]), isUserKey),
		byName:         map[string]*Limit{},
		ownPrices:      r.readPrices(keys["prices"]),
		importedPrices: r.readPrices(keys[ImportedPricesKey]),
	}
	p.Prices = pricing.NewTable(p.ownPrices, p.importedPrices)
	if f := keys["on_expiry"]; f.isPresent() {
		p.ReleaseOnExpiry = expiryActions[r.readEnumIndex(f, "`on_expiry`", expiryActions)] == "release"
	}
	p.Account, p.Zone = r.readAccountLabel(keys["account"]), r.readZone(keys["timezone"], time.UTC)
	var visibleByDefault []*Limit
	for i, entry := range r.readEntries(keys["limits"], r.readLimitName) {
		l, hasVisibleKey := r.readLimit(entry, p)
		l.Index = i
		p.Limits, p.byName[l.Name] = append(p.Limits, l), l
		if l.Visible && !hasVisibleKey {
			visibleByDefault = append(visibleByDefault, l)
		}
	}
	if slices.ContainsFunc(p.Limits, (*Limit).HasMarkup) {
		// The amounts of a usd limit without a markup are the operator's cost.
		for _, l := range visibleByDefault {
			l.Visible = l.Unit != USD || l.HasMarkup()
		}
	}
	return p
}

// readPolicyKey accepts any key that starts with x-, so that a file can define anchors there.
func (r *reader) readPolicyKey(key field) string {
	name := strings.ToLower(key.node.Value)
	if strings.HasPrefix(name, "x-") {
		return key.node.Value
	}
	if slices.Contains(limitKeys, name) && !slices.Contains(policyKeys, name) {
		r.reportError(key.line, "%s belongs to a limit: indent it under the limit's name", quoteText(name))
	}
	return r.readKeyword(key, policyKeys)
}

func (r *reader) readZone(f field, defaultValue *time.Location) *time.Location {
	if !f.isPresent() || r.err != nil {
		return defaultValue
	}
	zone, err := loadZone(r.readScalar(f))
	r.checkValue(f, err)
	return zone
}

func (r *reader) readLimitName(key field) string {
	name := r.readName(key)
	if len(name) > maxNameBytes {
		r.reportError(key.line, "limit name %s is longer than %d bytes: shorten it", quoteText(name), maxNameBytes)
	}
	return name
}

func (r *reader) readLimit(f field, p *Policy) (l *Limit, hasVisibleKey bool) {
	if f.node.Value != "" && slices.Contains(limitKeys, strings.ToLower(f.key)) {
		r.reportError(f.line, "%s belongs to a limit: indent it under the limit's name", quoteText(f.key))
	}
	keys := r.readFields(f, limitKeys...)
	l = &Limit{Shape: r.readShape(f, keys, p.Zone), Line: f.line}
	r.checkKeysApply(keys, l.Shape)
	r.readAllowance(l, keys)
	l.when, l.unless = r.readConditions(keys["when"], "unless"), r.readConditions(keys["unless"], "when")
	r.checkUnlessLeavesCalls(keys["unless"], l, p.RequireLabels)
	l.weights = r.readWeights(keys["weights"], 0, maxWeight)
	l.Shadow = r.readBoolean(keys["shadow"], false)
	l.Visible = r.readBoolean(keys["visible"], l.IsPerUser()) && !l.Shadow
	l.AlertAt = r.readPercents(keys["alert_at"])
	l.Share = r.readShare(keys["share"], l)
	l.Adaptive = r.readAdaptive(keys["adaptive"], l)
	l.DisplayName, l.markups = r.readDisplayName(keys["display_name"]), r.readMarkups(keys["markup"])
	r.readAccountKeys(l, keys, p.Account)
	return l, keys["visible"].isPresent()
}

func (r *reader) readDisplayName(f field) string {
	if !f.isPresent() {
		return ""
	}
	name := strings.TrimSpace(r.readScalar(f))
	switch {
	case name == "":
		r.reportError(f.line, "`display_name` is empty: fill it in, or remove it")
	case len(name) > maxTextBytes:
		r.reportError(f.line, "`display_name` is longer than %d bytes: shorten it", maxTextBytes)
	case strings.ContainsFunc(name, unicode.IsControl):
		r.reportError(f.line, "`display_name` has a control character or a line break: remove it")
	}
	return name
}

func (r *reader) readShape(f field, keys map[string]field, zone *time.Location) Shape {
	s := Shape{Name: f.key, Per: r.readLabels(keys["per"])}
	unit, window := keys["unit"], keys["window"]
	if !unit.isPresent() {
		r.reportError(f.line, "limit %s has no `unit`: %s", quoteText(f.key), formatSuggestion("", unitNames))
	}
	if !window.isPresent() {
		r.reportError(f.line, "limit %s has no `window`: add one, like `window: day`", quoteText(f.key))
	}
	if r.err != nil {
		return s
	}
	var err error
	s.Unit, err = ParseUnit(r.readScalar(unit))
	r.checkValue(unit, err)
	s.Window, err = parseWindow(r.readScalar(window))
	r.checkValue(window, err)
	if s.Window.Kind == Calendar {
		s.Window.Zone = r.readZone(keys["timezone"], zone)
	}
	if resetDay := keys["reset_day"]; resetDay.isPresent() && s.Window.isMonth() {
		s.Window.ResetDay = int(r.readAmount(resetDay, Requests, 1, 31))
	}
	s.TokenWeights = r.readTokenWeights(keys["token_weights"])
	return s
}

// checkKeysApply rejects the keys that the limit's window or unit would ignore.
func (r *reader) checkKeysApply(keys map[string]field, s Shape) {
	kind := s.Window.Kind
	for _, rule := range []struct {
		key         string
		applies     bool
		requirement string
	}{
		{"timezone", kind == Calendar, "a calendar window, `minute` to `year`, or a `billing` one"},
		{"reset_day", s.Window.isMonth() && !s.Window.IsBilling, "`window: month`"},
		{"burst", kind == Refill, "a `refill` window"},
		{"weights", s.Unit == Requests, "`unit: requests`"},
		{"token_weights", s.Unit == Tokens, "`unit: tokens`"},
		{"markup", s.Unit == USD, "`unit: usd`"},
		{"alert_at", kind == Calendar || kind == FirstUse || kind == Lifetime, "a calendar, `first-use` or `lifetime` window"},
		{"share", kind == InFlight || kind == Rolling, "an `in-flight` or `rolling` window"},
		{"adaptive", kind == InFlight, "`window: in-flight`"},
	} {
		if f := keys[rule.key]; f.isPresent() && !rule.applies {
			r.reportError(f.line, "`%s` needs %s: remove it, or change the limit", rule.key, rule.requirement)
		}
	}
}

func (r *reader) readAllowance(l *Limit, keys map[string]field) {
	plans := map[string]int64{}
	for _, plan := range r.readEntries(keys["plans"], r.readExactName) {
		plans[plan.key] = r.readMaximum(plan, l.Unit)
	}
	l.plans = wildcard.NewNameTable(plans)
	if keys["max"].isPresent() {
		l.maximum = r.readMaximum(keys["max"], l.Unit)
	} else if !l.HasPlans() {
		r.reportError(l.Line, "limit %s has no `max` or `plans`: add one, or `max: unlimited` to count only", quoteText(l.Name))
	}
	l.burst = r.readAmount(keys["burst"], l.Unit, 1, maxAmount)
}

func (r *reader) readWeights(f field, minimum, maximum int64) wildcard.NameTable[int64] {
	weights := map[string]int64{}
	for _, entry := range r.readEntries(f, r.readExactName) {
		weights[entry.key] = r.readAmount(entry, Requests, minimum, maximum)
	}
	return wildcard.NewNameTable(weights)
}

func (r *reader) readPercents(f field) []int {
	var percents []int
	for _, item := range listItems(f) {
		// Without the percent sign, 80 could mean 80 dollars.
		number, hasSign := strings.CutSuffix(r.readScalar(item), "%")
		if !hasSign {
			r.reportError(item.line, "`alert_at` takes percents, and %s has no sign: write it like [80%%, 100%%]", quoteText(number))
		}
		percent, err := Requests.parseInRange(number, 1, 100)
		r.checkNumber(item, err)
		percents = append(percents, int(percent))
	}
	slices.Sort(percents)
	return slices.Compact(percents)
}

func (r *reader) readShare(f field, l *Limit) *Share {
	if !f.isPresent() {
		return nil
	}
	keys := r.readFields(f, "by", "weights")
	items := listItems(keys["by"])
	if len(items) == 0 {
		r.reportError(f.line, "`share` has no `by`: name the label to share among, like `by: tenant`")
		return nil
	}
	s := &Share{weights: r.readWeights(keys["weights"], 1, maxShareWeight)}
	for i, item := range items {
		label := r.readLabel(item)
		switch {
		case label == "": // readLabel has reported it.
			return nil
		case label == s.By || label == s.GroupBy:
			r.reportError(item.line, "`by` names %s twice: keep one", quoteText(label))
		case i == maxShareLabels:
			r.reportError(item.line, "`by` takes at most two labels, and %s is the third: remove one", quoteText(label))
			return nil
		case slices.Contains(l.Per, label):
			r.reportError(item.line, "each %s has a counter of its own, so there is nothing to share: remove it from `per`", quoteText(label))
		}
		s.GroupBy, s.By = s.By, label
	}
	return s
}

func (r *reader) readAdaptive(f field, l *Limit) *Adaptive {
	if !f.isPresent() {
		return nil
	}
	keys := r.readFields(f, "min", "target_latency")
	if l.HasPlans() || l.maximum == 0 || l.maximum == Unlimited {
		r.reportError(f.line, "`adaptive` needs one number to start from: give the limit a `max` above 0, and no `plans`")
	}
	a := &Adaptive{Min: max(r.readAmount(keys["min"], l.Unit, 1, l.maximum), 1), TargetLatency: NoTargetLatency}
	if target := keys["target_latency"]; target.isPresent() {
		var err error
		a.TargetLatency, err = parseDuration(r.readScalar(target), time.Millisecond)
		r.checkValue(target, err)
	}
	return a
}
