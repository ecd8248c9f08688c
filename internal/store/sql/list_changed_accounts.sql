-- Returns the accounts' revision, and up to $2 of the accounts that changed after revision $1.
SELECT accounts_revision, ARRAY(SELECT id FROM ration.account_records WHERE revision > $1 ORDER BY revision LIMIT $2)
FROM ration.settings
