package quota

import "maps"

// A call belongs to the account that its user or one of its labels names. The caller of a batch
// sets [Call.AccountID] and [Call.Account], which then supplies the call's default plan, its seats, its own maximums
// and its billing windows.

// GetAccountID returns the account of a call, or "" if it has none. existing is the reservation
// that has the call's ID, or nil.
func (r *Rules) GetAccountID(call *Call, existing *Reservation) string {
	if r.Policy == nil || r.Policy.Account == "" {
		return ""
	}
	user, labels, actor := call.getCaller(existing)
	if r.Policy.Account == LabelCaller {
		labels = AddDefaultCaller(labels, actor)
	}
	return r.Policy.GetAccountID(user, labels)
}

// addAccountPlan returns labels with the plan that the call's account has now, unless the caller
// sent a plan. hadAccountPlan says that the plan in labels is an earlier result of this method.
func (c *Call) addAccountPlan(labels map[string]string, hadAccountPlan bool) (_ map[string]string, hasAccountPlan bool) {
	plan := c.Account.GetPlan()
	switch current, hasPlan := labels[LabelPlan]; {
	case hasPlan && !hadAccountPlan:
		return labels, false
	case current == plan:
		return labels, plan != ""
	}
	resolved := make(map[string]string, len(labels)+1)
	maps.Copy(resolved, labels)
	if resolved[LabelPlan] = plan; plan == "" {
		delete(resolved, LabelPlan)
	}
	return resolved, plan != ""
}

// wasSentWith reports whether labels are those that the reservation's first call sent.
func (r *Reservation) wasSentWith(labels map[string]string) bool {
	return maps.Equal(r.GetSentLabels(), labels)
}

// GetSentLabels returns the labels without the plan, if that came from the account.
func (r *Reservation) GetSentLabels() map[string]string {
	if !r.PricesAndHolds.HasAccountPlan {
		return r.Labels
	}
	sent := maps.Clone(r.Labels)
	delete(sent, LabelPlan)
	return sent
}
