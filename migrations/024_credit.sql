-- Credit, the allocations that spend it, and what else a call or an operator stores with an event.

CREATE TABLE ration.credit_balances (
    granted_at timestamptz      NOT NULL,
    amount     bigint           NOT NULL,
    allocated  bigint           NOT NULL DEFAULT 0,
    ends_at    timestamptz      NOT NULL,
    limit_id   integer          NOT NULL,
    subject    text COLLATE "C" NOT NULL,
    id         text             NOT NULL,
    until      timestamptz,
    revoked_at timestamptz,
    PRIMARY KEY (limit_id, subject, granted_at)
) WITH (fillfactor = 50);
CREATE INDEX credit_balances_ends_at ON ration.credit_balances (subject, limit_id, ends_at);
COMMENT ON TABLE ration.credit_balances IS 'Internal: one row for each credit that was ever granted. Read them in ration.credits.';
COMMENT ON COLUMN ration.credit_balances.granted_at IS 'It identifies the credit in allocations, as Unix microseconds.';
COMMENT ON COLUMN ration.credit_balances.allocated IS 'By all windows together. The rest is the balance, until the credit expires or is revoked.';
COMMENT ON COLUMN ration.credit_balances.ends_at IS
    'When it expires, or when it was revoked or used up. A window that began later does not read it.';
COMMENT ON COLUMN ration.settings.overrides_revision IS
    'Raised by each change to an override, and when an operator or an ended window changes a credit, so that replicas check what they assume.';

ALTER TABLE ration.counters ADD COLUMN account text COLLATE "C", ADD COLUMN allocations bigint[];
CREATE INDEX counters_account ON ration.counters (account, limit_id, period) WHERE account IS NOT NULL;
COMMENT ON COLUMN ration.counters.account IS 'Set if the limit counts per account.';
COMMENT ON COLUMN ration.counters.allocations IS
    'Pairs of a source and the used + reserved from which it pays, up to the next pair. Below the first is allowance. '
    'A source is 0 for allowance, 1 for overage, or the granted_at of a credit.';

ALTER TABLE ration.history ADD COLUMN metadata text, ADD COLUMN allocations text;
COMMENT ON COLUMN ration.history.metadata IS 'A JSON object: the call''s metadata, or the reason of an operator''s event.';
COMMENT ON COLUMN ration.history.allocations IS
    'A JSON array of what the event took from credit and overage, or released: [limit_id, period in Unix microseconds, subject, source, amount].';
COMMENT ON COLUMN ration.pruned_totals.slot IS
    'When the amounts expire from a rolling or first-use window. Otherwise 1970, or the source whose allocations the row sums.';
